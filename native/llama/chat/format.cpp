#include "llama/chat/format.h"

#include <algorithm>

#include "core/checks.h"
#include "llama/chat/messages.h"
#include "pydflash/chat.h"

namespace pydflash {
namespace {

constexpr const char* kProbeMark = "probe_mark";

Json probe_message(const char* role, const Json& content = "Hello") {
    return {{"role", role}, {"content", content}};
}

Json probe_tools(const char* name) {
    Json tools = Json::parse(R"([{"type": "function", "function": {"name": "", "description": "A probe.",
        "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "A."}},
                       "required": ["a"]}}}])");
    tools[0]["function"]["name"] = name;
    return tools;
}

// A question, a call and its result.
FormatInputs probe_call(const char* id, const Json& result) {
    const Json function = {{"name", "probe"}, {"arguments", Json::object()}};
    Json call = probe_message("assistant", ""), answer = probe_message("tool", result);
    call["tool_calls"] = Json::array({Json{{"id", id}, {"type", "function"}, {"function", function}}});
    answer["tool_call_id"] = id;
    return {.messages = Json::array({probe_message("user"), call, answer}), .tools = probe_tools("probe")};
}

// llama.cpp's message shows the place in the template first, and ends with the reason.
[[noreturn]] void throw_render_error(const std::string& message) {
    const auto after = [&](std::string_view label) {
        const size_t at = message.find(label);
        return at == message.npos ? message : message.substr(at + label.size());
    };
    if (const std::string reason = after("\nError: Jinja Exception: "); reason != message)
        throw std::invalid_argument("the model's chat template rejects this conversation: " + reason);
    throw ModelError("the model's chat template failed: " + after("\nError: "));
}

}  // namespace

std::vector<std::string> builtin_chat_templates() {
    std::vector<const char*> names(llama_chat_builtin_templates(nullptr, 0));
    llama_chat_builtin_templates(names.data(), names.size());
    return {names.begin(), names.end()};
}

ChatFormat::ChatFormat(const std::string& source, const std::string& bos, const std::string& eos, bool jinja)
    : source_(source),
      is_builtin_(!jinja || (source != "chatml" && std::ranges::count(builtin_chat_templates(), source))) {
    if (is_builtin_) {
        const llama_chat_message question = {"user", "Hello"};
        require<ModelError>(
            llama_chat_apply_template(source.c_str(), &question, 1, true, nullptr, 0) >= 0,
            "the chat template resembles none of llama.cpp's built-in ones, so it needs --jinja");
    }
    try {
        // The lexer and the parser say what is wrong, which common_chat_templates_init does not pass on.
        if (!is_builtin_) jinja::parse_from_tokens(jinja::lexer().tokenize(source));
        // A built-in template has ChatML's capabilities.
        templates_ = common_chat_templates_init(nullptr, is_builtin_ ? "chatml" : source, bos, eos);
    } catch (const std::bad_alloc&) {
        throw;
    } catch (const std::exception& error) {
        throw ModelError(concat("the model's chat template does not compile: ", error.what()));
    }
    if (source == "chatml") source_ = common_chat_templates_source(templates_.get());
    capabilities_ = common_chat_templates_get_caps(templates_.get());
}

common_chat_params ChatFormat::apply(const FormatInputs& inputs) const {
    try {
        return is_builtin_ ? apply_builtin(inputs) : apply_jinja(inputs);
    } catch (const std::bad_alloc&) {
        throw;
    } catch (const std::exception& error) {
        throw_render_error(error.what());
    }
}

common_chat_params ChatFormat::apply_jinja(const FormatInputs& given) const {
    common_chat_templates_inputs inputs;
    inputs.messages = common_chat_msgs_parse_oaicompat(given.messages);
    inputs.tools = common_chat_tools_parse_oaicompat(given.tools);
    inputs.tool_choice = given.must_call ? COMMON_CHAT_TOOL_CHOICE_REQUIRED : COMMON_CHAT_TOOL_CHOICE_AUTO;
    inputs.parallel_tool_calls = given.parallel_calls;
    inputs.add_generation_prompt = given.add_generation_prompt;
    inputs.continue_final_message = given.continuation;
    inputs.reasoning_format =
        given.extract_reasoning ? COMMON_REASONING_FORMAT_DEEPSEEK : COMMON_REASONING_FORMAT_NONE;
    inputs.enable_thinking = given.enable_thinking;
    for (const auto& [name, value] : given.variables.items())
        inputs.chat_template_kwargs[name] = value.dump();
    return common_chat_templates_apply(templates_.get(), inputs);
}

// common_chat_templates_apply could do this too, but it would close a message that is to be continued.
common_chat_params ChatFormat::apply_builtin(const FormatInputs& inputs) const {
    std::vector<ChatMessage> texts;
    for (const Json& message : inputs.messages) texts.push_back({role_of(message), text_of(message)});
    common_chat_params params;
    const bool continues = inputs.continuation != COMMON_CHAT_CONTINUATION_NONE;
    if (continues) {
        params.generation_prompt = texts.back().content;
        texts.pop_back();
    }
    std::vector<llama_chat_message> messages;
    for (const ChatMessage& text : texts) messages.push_back({text.role.c_str(), text.content.c_str()});
    const auto write = [&](char* buffer, int size) {
        return llama_chat_apply_template(source_.c_str(), messages.data(), messages.size(),
                                         continues || inputs.add_generation_prompt, buffer, size);
    };
    std::string prompt(write(nullptr, 0), '\0');
    write(prompt.data(), prompt.size());
    params.prompt = common_chat_prompt(prompt + params.generation_prompt);
    return params;
}

bool ChatFormat::thinks() const {
    return remembered("thinks", [&] {
        const auto params = try_apply({.messages = Json::array({probe_message("user")})});
        return params && params->supports_thinking;
    });
}

bool ChatFormat::parses_calls() const {
    return remembered("parses calls", [&] {
        const auto params = try_apply({.messages = Json::array({probe_message("user")}),
                                       .tools = probe_tools("probe"),
                                       .must_call = true});
        return params && !params->grammar.empty();
    });
}

bool ChatFormat::shows_tools() const {
    return remembered("shows tools", [&] {
        return count_marks(
                   {.messages = Json::array({probe_message("user")}), .tools = probe_tools(kProbeMark)}) > 0;
    });
}

bool ChatFormat::takes_late_system() const {
    return remembered("takes a late system message", [&] {
        const Json system = probe_message("system", kProbeMark), user = probe_message("user");
        return count_marks({Json::array({system, user, probe_message("assistant"), system, user})}) == 2;
    });
}

bool ChatFormat::takes_parts(const std::string& role) const {
    if (role != "system" && role != "user" && role != "assistant" && role != "tool") return true;
    return remembered("takes parts from " + role, [&] {
        const Json part = {{"type", "text"}, {"text", kProbeMark}}, parts = Json::array({part, part});
        if (role == "tool") return count_marks(probe_call("012345678", parts)) >= 2;
        Json messages = Json::array();
        if (role == "assistant") messages.push_back(probe_message("user"));
        messages.push_back(probe_message(role.c_str(), parts));
        if (role != "user") messages.push_back(probe_message("user"));
        return count_marks({messages}) >= 2;
    });
}

bool ChatFormat::needs_short_ids() const {
    return remembered("needs short ids", [&] {
        return !try_apply(probe_call("call_0123456789", "ok")) && try_apply(probe_call("012345678", "ok"));
    });
}

std::optional<common_chat_params> ChatFormat::try_apply(const FormatInputs& inputs) const {
    try {
        return apply(inputs);
    } catch (const std::invalid_argument&) {
        return {};
    }
}

int ChatFormat::count_marks(const FormatInputs& inputs) const {
    const auto params = try_apply(inputs);
    return params ? string_split(params->prompt.str(), kProbeMark).size() - 1 : 0;
}

bool ChatFormat::remembered(const std::string& question, const std::function<bool()>& find_out) const {
    std::unique_lock lock(mutex_);
    if (const auto known = answers_.find(question); known != answers_.end()) return known->second;
    lock.unlock();  // An interrupt check may wait for Python's lock.
    const bool answer = find_out();
    lock.lock();
    return answers_[question] = answer;
}

}  // namespace pydflash
