#include "llama/chat/tools.h"

#include <chat.h>

#include <algorithm>

#include "core/checks.h"

namespace pydflash {
namespace {

constexpr size_t kMaxReferenceSteps = 200'000;

constexpr std::string_view kPlainTypes[] = {"null",   "boolean", "integer", "number",
                                            "string", "array",   "object"};

constexpr const char* kHowToCall = R"(To call one, write its name and arguments as JSON between tags:
<tool_call>
{"name": "NAME", "arguments": {...}}
</tool_call>
If none is needed, just answer.)";

// The part of a schema that llama.cpp finds for a reference, or null.
const Json* referred_to(const Json& root, const std::string& reference) {
    const Json* node = &root;
    const std::vector<std::string> keys = string_split(reference, "/");
    for (size_t i = 1; node && i < keys.size(); i++) {
        const size_t index = std::strtoull(keys[i].c_str(), nullptr, 10);
        if (node->is_array())
            node = index < node->size() ? &node->at(index) : nullptr;
        else
            node = node->contains(keys[i]) ? &node->at(keys[i]) : nullptr;
    }
    return node;
}

}  // namespace

Json read_tools(const std::string& text, Placeholders& placeholders) {
    const Json given = read_json(text, "tools", placeholders);
    require<TypeError>(given.is_array(), "tools must be a list");
    Json tools = Json::array();
    for (const Json& tool : given) {
        const std::string where = concat("tool ", tools.size());
        require<TypeError>(tool.is_object(), where, " must be an object");
        require(tool.value("type", Json("function")) == "function", "the type of ", where,
                " must be function");
        const Json& wrapped = tool.contains("function") ? tool.at("function") : tool;
        require<TypeError>(wrapped.is_object(), "the function of ", where, " must be an object");
        const Json function = without_nulls(wrapped);
        const Json name = function.value("name", Json()),
                   description = function.value("description", Json(""));
        const Json parameters = function.value("parameters", Json::object());
        require(name.is_string() && name != "", where, " has no name");
        require<TypeError>(description.is_string(), "the description of ", where, " must be a string");
        require<TypeError>(parameters.is_object(), "the parameters of ", where, " must be an object");
        const Json shown = {{"name", name}, {"description", description}, {"parameters", parameters}};
        tools.push_back(Json{{"type", "function"}, {"function", shown}});
    }
    return tools;
}

std::string tool_listing(const Json& tools, bool teach) {
    std::string listing = "You may call these functions:";
    for (const Json& tool : with_explicit_parameters(tools))
        listing += "\n" + spaced_json(tool.at("function"));
    return teach ? listing + "\n" + kHowToCall : listing;
}

bool references_multiply(const Json& tools) {
    size_t steps = 0;
    for (const Json& tool : tools) {
        const Json& root = tool.at("function").at("parameters");
        // Each node waits with the references that led to it.
        std::vector<std::pair<const Json*, std::vector<const Json*>>> stack = {{&root, {}}};
        while (!stack.empty()) {
            auto [node, path] = std::move(stack.back());
            stack.pop_back();
            if (!node->is_array() && !node->is_object()) continue;
            steps += path.size() * node->size();
            if (steps > kMaxReferenceSteps) return true;
            for (const Json& child : *node) stack.emplace_back(&child, path);
            if (!node->contains("$ref") || !node->at("$ref").is_string()) continue;
            const Json* target = referred_to(root, node->at("$ref"));
            if (!target || std::ranges::count(path, target)) continue;
            path.push_back(target);
            stack.emplace_back(target, std::move(path));
        }
    }
    return false;
}

Json tool_outlines(const Json& tools) {
    Json outlines = tools;
    for (Json& tool : outlines) {
        Json& parameters = tool.at("function").at("parameters");
        Json outline = {{"type", "object"}};
        if (const Json properties = parameters.value("properties", Json()); properties.is_object()) {
            outline["properties"] = Json::object();
            for (const auto& [name, schema] : properties.items()) {
                const Json type = schema.value("type", Json());
                const bool is_plain =
                    type.is_string() && std::ranges::count(kPlainTypes, type.get<std::string>());
                outline["properties"][name] = is_plain ? Json{{"type", type}} : Json::object();
            }
            outline["required"] = parameters.value("required", Json());
        }
        parameters = std::move(outline);
    }
    return outlines;
}

Json with_explicit_parameters(Json tools) {
    for (Json& tool : tools)
        tool["function"]["parameters"] = common_chat_tool_parameters(tool.at("function"));
    return tools;
}

}  // namespace pydflash
