#include "llama/chat/messages.h"

#include <algorithm>

#include "core/checks.h"

namespace pydflash {
namespace {

void append_with(std::string& text, const char* separator, const std::string& more) {
    if (!text.empty()) text += separator;
    text += more;
}

Json read_content(const Json& content, const std::string& where, Placeholders& placeholders) {
    if (content.is_string()) return placeholders.hide_unfinished_token(content.get<std::string>());
    require<TypeError>(content.is_array(), "the content of ", where, " must be a string or a list");
    Json parts = Json::array();
    for (const Json& part : content) {
        const std::string name = concat("part ", parts.size(), " of ", where);
        require<TypeError>(part.is_object(), name, " must be an object with a type and text");
        const Json type = part.value("type", Json());
        if (type != "text") {
            const std::string shown = type.is_string() ? type.get<std::string>() : type.dump();
            throw std::invalid_argument(
                concat(name, " has the type '", placeholders.restore(shown), "'; only 'text' is supported"));
        }
        require<TypeError>(part.contains("text") && part.at("text").is_string(), "the text of ", name,
                           " must be a string");
        const std::string text = placeholders.hide_unfinished_token(part.at("text").get<std::string>());
        parts.push_back(Json{{"type", "text"}, {"text", text}});
    }
    return parts;
}

Json read_calls(const Json& given, const std::string& where) {
    require<TypeError>(given.is_array(), "the tool_calls of ", where, " must be a list");
    Json calls = Json::array();
    for (const Json& item : given) {
        const std::string name = concat("call ", calls.size(), " of ", where);
        require<TypeError>(item.is_object(), name, " must be an object");
        Json call = without_nulls(item.contains("function") ? item : Json{{"function", item}});
        const Json function = call.value("function", Json());
        require(function.is_object() && function.value("name", Json()).is_string(), name,
                " has no function with a name");
        require<TypeError>(call.value("id", Json("")).is_string(), "the id of ", name, " must be a string");
        const Json arguments = function.value("arguments", Json());
        require<TypeError>(arguments.is_null() || arguments.is_string() || arguments.is_object(),
                           "the arguments of ", name, " must be a string or an object");
        if (arguments.is_null() || arguments == "") call["function"]["arguments"] = Json::object();
        call["type"] = "function";
        calls.push_back(std::move(call));
    }
    return calls;
}

Json read_message(const Json& given, const std::string& where, Placeholders& placeholders) {
    require<TypeError>(given.is_object(), where, " must be an object with a role and content");
    Json message = without_nulls(given);
    require(message.value("role", Json("")) != "", where, " has no role");
    for (const char* field : {"role", "name", "tool_call_id", "reasoning_content"}) {
        require<TypeError>(!message.contains(field) || message.at(field).is_string(), "the ", field, " of ",
                           where, " must be a string");
    }
    require(message.contains("content") || role_of(message) == "assistant" || role_of(message) == "tool",
            where, " has no content");
    message["content"] = read_content(message.value("content", Json("")), where, placeholders);
    if (Json calls = read_calls(message.value("tool_calls", Json::array()), where); calls.empty())
        message.erase("tool_calls");
    else
        message["tool_calls"] = std::move(calls);
    return message;
}

std::string short_id(const std::string& id) {
    constexpr size_t length = 9;
    if (id.size() == length && std::ranges::all_of(id, [](unsigned char c) { return std::isalnum(c); }))
        return id;
    return concat(std::hex, std::hash<std::string>()(id) | 1ull << 63).substr(16 - length);
}

}  // namespace

Json read_messages(const std::string& text, Placeholders& placeholders) {
    const Json given = read_json(text, "messages", placeholders);
    require<TypeError>(given.is_array(), "messages must be a list");
    require(!given.empty(), "messages must not be empty");
    Json messages = Json::array();
    for (const Json& message : given)
        messages.push_back(read_message(message, concat("message ", messages.size()), placeholders));
    return messages;
}

std::string role_of(const Json& message) {
    const std::string role = message.at("role");
    return role == "developer" ? "system" : role;
}

std::string text_of(const Json& message) {
    const Json& content = message.at("content");
    if (content.is_string()) return content;
    std::string text;
    for (const Json& part : content) append_with(text, "\n", part.at("text"));
    return text;
}

void parse_arguments(Json& messages, Placeholders& placeholders) {
    for (Json& message : messages) {
        if (!message.contains("tool_calls")) continue;
        for (Json& call : message.at("tool_calls")) {
            Json& arguments = call.at("function").at("arguments");
            if (!arguments.is_string()) continue;
            Json parsed = Json::parse_no_throw(arguments);
            hide_special_text(parsed, placeholders);  // Escapes may have spelled some.
            arguments = parsed.is_object() ? std::move(parsed) : Json{{"arguments", arguments}};
        }
    }
}

Json with_system_first(const Json& messages) {
    Json joined = Json::array();
    for (size_t first = 0, last; first < messages.size(); first = last) {
        const bool is_opening = first == 0 && role_of(messages[0]) == "system";
        const auto is_system = [&](size_t place) { return role_of(messages[place]) == "system"; };
        const auto role_at = [&](size_t place) {
            return !is_system(place) ? role_of(messages[place]) : is_opening ? "system" : "user";
        };
        Json message = messages[first];
        std::string text = text_of(message);
        for (last = first + 1; last < messages.size() && role_at(last) == role_at(first) &&
                               (is_system(last) || is_system(last - 1));
             last++)
            append_with(text, "\n\n", text_of(messages[last]));
        message["role"] = role_at(first);
        if (last > first + 1) message["content"] = text;
        joined.push_back(std::move(message));
    }
    return joined;
}

void shorten_call_ids(Json& messages) {
    for (Json& message : messages) {
        if (role_of(message) == "tool") message["tool_call_id"] = short_id(message.value("tool_call_id", ""));
        if (!message.contains("tool_calls")) continue;
        for (Json& call : message.at("tool_calls")) call["id"] = short_id(call.value("id", ""));
    }
}

Json with_calls_as_text(const Json& messages) {
    Json written = Json::array();
    std::string results;
    const auto write_results = [&] {
        if (!results.empty()) written.push_back(Json{{"role", "user"}, {"content", results}});
        results.clear();
    };
    for (Json message : messages) {
        if (role_of(message) == "tool") {
            append_with(results, "\n", "<tool_response>\n" + text_of(message) + "\n</tool_response>");
            continue;
        }
        write_results();
        if (message.contains("tool_calls")) {
            std::string text = text_of(message);
            for (const Json& call : message.at("tool_calls")) {
                const Json& function = call.at("function");
                const Json shown = {{"name", function.at("name")}, {"arguments", function.at("arguments")}};
                append_with(text, "\n", "<tool_call>\n" + spaced_json(shown) + "\n</tool_call>");
            }
            message.erase("tool_calls");
            message["content"] = text;
        }
        written.push_back(std::move(message));
    }
    write_results();
    return written;
}

Json with_instruction(const Json& messages, const std::string& instruction) {
    Json instructed = Json::array();
    if (role_of(messages[0]) != "system") instructed.push_back(Json{{"role", "system"}, {"content", ""}});
    instructed.insert(messages);
    std::string text = text_of(instructed[0]);
    append_with(text, "\n\n", instruction);
    instructed[0]["content"] = text;
    return instructed;
}

}  // namespace pydflash
