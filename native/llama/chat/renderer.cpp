#include "llama/chat/renderer.h"

#include "core/checks.h"
#include "llama/chat/format.h"
#include "llama/chat/interrupts.h"
#include "llama/chat/messages.h"
#include "llama/chat/tools.h"

namespace pydflash {
namespace {

Json read_variables(const std::string& text, Placeholders& placeholders) {
    Json variables = read_json(text, "chat_template_kwargs", placeholders);
    require<TypeError>(variables.is_object(), "chat_template_kwargs must be an object");
    for (const char* name : {"messages", "self", "tools"})
        require(!variables.contains(name), "chat_template_kwargs cannot set ", name);
    if (variables.value("enable_thinking", Json()).is_null()) variables.erase("enable_thinking");
    require<TypeError>(variables.value("enable_thinking", Json(true)).is_boolean(),
                       "enable_thinking must be true or false");
    if (!variables.contains("preserve_reasoning")) variables["preserve_reasoning"] = true;
    return variables;
}

void choose_continuation(const Chat& chat, FormatInputs& inputs) {
    inputs.add_generation_prompt = chat.add_generation_prompt;
    const Json& last = inputs.messages.back();
    const bool can = role_of(last) == "assistant" && !last.contains("tool_calls");
    if (chat.continuation == Continuation::kNone || (chat.continuation == Continuation::kAuto && !can))
        return;
    require(can, "continue_final_message: the last message must be the assistant's, with no calls");
    if (text_of(last).empty() && last.value("reasoning_content", "").empty()) {
        // llama.cpp would drop the message and open no turn.
        require(inputs.messages.size() > 1, "the chat has only an empty message of the assistant's");
        inputs.messages.erase(inputs.messages.size() - 1);
        inputs.add_generation_prompt = true;
        return;
    }
    inputs.add_generation_prompt = false;
    inputs.continuation = chat.continuation == Continuation::kContent     ? COMMON_CHAT_CONTINUATION_CONTENT
                          : chat.continuation == Continuation::kReasoning ? COMMON_CHAT_CONTINUATION_REASONING
                                                                          : COMMON_CHAT_CONTINUATION_AUTO;
}

// Changes what the template would reject or leave out, and nothing else.
void adapt_messages(FormatInputs& inputs, const ChatFormat& format, Placeholders& placeholders) {
    Json& messages = inputs.messages;
    const Json& tools = inputs.tools;
    const bool continues = inputs.continuation != COMMON_CHAT_CONTINUATION_NONE;
    bool has_calls = false, has_late_system = false;
    for (size_t place = 0; place < messages.size(); place++) {
        has_calls |= messages[place].contains("tool_calls");
        has_late_system |= place > 0 && role_of(messages[place]) == "system";
    }
    const bool generic = (has_calls || !tools.empty()) && !format.parses_calls();
    if (generic || format.capabilities().at("supports_object_arguments") == true)
        parse_arguments(messages, placeholders);
    if (generic) messages = with_calls_as_text(messages);
    if (!tools.empty() && (generic || !format.shows_tools()))
        messages = with_instruction(messages, tool_listing(tools, generic));
    if (has_late_system && !format.takes_late_system()) messages = with_system_first(messages);
    if (has_calls && !generic && format.needs_short_ids()) shorten_call_ids(messages);
    for (size_t place = 0; place + continues < messages.size();
         place++) {  // llama.cpp joins a continued one.
        Json& message = messages[place];
        if (message.at("content").is_array() && !format.takes_parts(role_of(message)))
            message["content"] = text_of(message);
    }
}

// llama.cpp cannot convert every schema. It then gets outlines, and the template still gets the whole tools.
common_chat_params apply_with_any_tools(const ChatFormat& format, const FormatInputs& inputs) {
    try {
        if (!references_multiply(inputs.tools)) return format.apply(inputs);
    } catch (const std::invalid_argument&) {
        if (inputs.tools.empty()) throw;
    }
    FormatInputs outlined = inputs;
    outlined.variables["tools"] = with_explicit_parameters(inputs.tools);
    outlined.tools = tool_outlines(outlined.variables["tools"]);
    return format.apply(outlined);
}

// Some templates take lists of parts only in some messages. The lists are then joined, in `inputs` too.
common_chat_params apply_with_any_parts(const ChatFormat& format, FormatInputs& inputs) {
    try {
        return apply_with_any_tools(format, inputs);
    } catch (const std::invalid_argument&) {
        bool had_parts = false;
        for (Json& message : inputs.messages) {
            had_parts |= message.at("content").is_array();
            message["content"] = text_of(message);
        }
        if (!had_parts) throw;
    }
    return apply_with_any_tools(format, inputs);
}

// The opening system message, the user's last message, and the last call with its results.
Json last_turn(const Json& messages) {
    size_t question = 0, call = 0;
    for (size_t place = 0; place < messages.size(); place++) {
        if (role_of(messages[place]) == "user") question = call = place;
        if (messages[place].contains("tool_calls")) call = place;
    }
    Json kept = Json::array();
    for (size_t place = 0; place < messages.size(); place++) {
        if ((place == 0 && role_of(messages[0]) == "system") || place == question || place >= call)
            kept.push_back(messages[place]);
    }
    return kept;
}

// An error may quote the chat, whose special-token text is hidden.
void run_restoring_errors(const Placeholders& placeholders, const InterruptCheck& check,
                          const std::function<void()>& render) {
    run_interruptibly(check, [&] {
        try {
            render();
        } catch (const ModelError& error) {
            throw ModelError(placeholders.restore(error.what()));
        } catch (const std::invalid_argument& error) {
            throw std::invalid_argument(placeholders.restore(error.what()));
        }
    });
}

std::string token_text(const Tokenizer& tokenizer, int32_t token) {
    return token < 0 ? "" : tokenizer.piece(token, true);
}

std::shared_ptr<const SpecialText> special_text_for(const ChatFormat& format,
                                                    std::vector<std::string> tokens) {
    if (format.is_builtin()) tokens.emplace_back(1, '\0');  // It would end the message's C string.
    return std::make_shared<SpecialText>(tokens);
}

}  // namespace

struct RenderedChat::State {
    std::shared_ptr<const ChatFormat> format;
    std::shared_ptr<const Placeholders> placeholders;
    std::string added_bos;
    FormatInputs inputs;
    ReplyShape shape;
    bool has_generic_calls = false;
    common_chat_params params;
};

std::string RenderedChat::text() const {
    std::string text = state_->params.prompt.str();
    if (text.starts_with(state_->added_bos)) text.erase(0, state_->added_bos.size());
    return state_->placeholders->restore(text);
}

std::vector<PromptSegment> RenderedChat::segments() const {
    return state_->placeholders->segments(state_->params.prompt.str());
}

std::vector<int32_t> RenderedChat::tokens(const Tokenizer& tokenizer) const {
    std::vector<int32_t> tokens;
    for (const PromptSegment& segment : segments())
        std::ranges::copy(tokenizer.tokenize(segment.text, false, segment.parse_special),
                          std::back_inserter(tokens));
    if (tokenizer.adds_bos() && tokenizer.bos() >= 0 && (tokens.empty() || tokens[0] != tokenizer.bos()))
        tokens.insert(tokens.begin(), tokenizer.bos());
    return tokens;
}

bool RenderedChat::continues() const {
    return state_->inputs.continuation != COMMON_CHAT_CONTINUATION_NONE;
}

bool RenderedChat::parallel_calls() const {
    return state_->inputs.parallel_calls;
}

bool RenderedChat::has_generic_calls() const {
    return state_->has_generic_calls;
}

ChatTurn RenderedChat::turn(const ReplyShape& shape, const InterruptCheck& check) const {
    const State& state = *state_;
    if (shape == state.shape) return ChatTurn(state.params, state.placeholders);

    FormatInputs inputs = state.inputs;
    if (shape.tools && !state.has_generic_calls) {
        inputs.tools = Json::array();
        for (int place : *shape.tools)
            inputs.tools.push_back(
                state.inputs.tools[in_range("a tool's place", place, 0, state.inputs.tools.size() - 1)]);
    }
    inputs.must_call = shape.must_call && !inputs.tools.empty();
    inputs.parallel_calls = shape.parallel_calls.value_or(inputs.parallel_calls);
    inputs.extract_reasoning = shape.extract_reasoning;

    // The messages bear on the parser only through the generation prompt, so a long chat is seldom rendered
    // again.
    std::optional<common_chat_params> params;
    run_restoring_errors(*state.placeholders, check, [&] {
        try {
            inputs.messages = last_turn(state.inputs.messages);
            params = apply_with_any_tools(*state.format, inputs);
            if (params->generation_prompt == state.params.generation_prompt) return;
        } catch (const std::invalid_argument&) {  // The template may need the messages that were left out.
        }
        inputs.messages = state.inputs.messages;
        params = apply_with_any_tools(*state.format, inputs);
    });
    return ChatTurn(std::move(*params), state.placeholders);
}

ChatRenderer::ChatRenderer(const Tokenizer& tokenizer, const std::string& source, bool jinja) {
    const std::string bos = token_text(tokenizer, tokenizer.bos()),
                      eos = token_text(tokenizer, tokenizer.eos());
    const std::string tool_source = source.empty() && jinja ? tokenizer.chat_template("tool_use") : "";
    std::string usual_source = source.empty() ? tokenizer.chat_template() : source;
    if (usual_source.empty()) usual_source = tool_source.empty() ? "chatml" : tool_source;
    require(
        source.empty() || source.find("{{") != source.npos || source.find("{%") != source.npos ||
            std::ranges::count(builtin_chat_templates(), source),
        "the chat template is neither Jinja text nor a built-in template's name, such as chatml or llama3");

    usual_ = for_tools_ = std::make_shared<ChatFormat>(usual_source, bos, eos, jinja);
    try {
        if (!tool_source.empty()) for_tools_ = std::make_shared<ChatFormat>(tool_source, bos, eos, jinja);
    } catch (const ModelError&) {
        tool_template_error_ = std::current_exception();
    }
    std::vector<std::string> special_tokens;
    for (int32_t token : tokenizer.special_tokens()) special_tokens.push_back(token_text(tokenizer, token));
    special_text_ = special_text_for(*usual_, std::move(special_tokens));
    if (tokenizer.adds_bos()) added_bos_ = bos;
}

ChatRenderer::ChatRenderer(const std::string& source, const std::vector<std::string>& special_tokens,
                           const std::string& bos, const std::string& eos)
    : usual_(std::make_shared<ChatFormat>(source.empty() ? "chatml" : source, bos, eos, true)),
      for_tools_(usual_),
      special_text_(special_text_for(*usual_, special_tokens)) {}

const std::string& ChatRenderer::source(bool with_tools) const {
    return format(with_tools)->source();
}

std::string ChatRenderer::capabilities(bool with_tools) const {
    return format(with_tools)->capabilities().dump_safe();
}

const std::shared_ptr<const ChatFormat>& ChatRenderer::format(bool with_tools) const {
    if (with_tools && tool_template_error_) std::rethrow_exception(tool_template_error_);
    return with_tools ? for_tools_ : usual_;
}

RenderedChat ChatRenderer::render(const Chat& chat, const ReplyShape& shape,
                                  const InterruptCheck& check) const {
    const auto placeholders = std::make_shared<Placeholders>(special_text_);
    const auto state = std::make_shared<RenderedChat::State>();
    FormatInputs& inputs = state->inputs;
    inputs.messages = read_messages(chat.messages, *placeholders);
    inputs.tools = read_tools(chat.tools, *placeholders);
    inputs.variables = read_variables(chat.template_kwargs, *placeholders);
    choose_continuation(chat, inputs);

    state->format = format(!inputs.tools.empty());
    state->placeholders = placeholders;
    state->added_bos = added_bos_;
    state->shape = shape;
    state->shape.tools.reset();
    run_restoring_errors(*placeholders, check, [&] {
        const ChatFormat& format = *state->format;
        adapt_messages(inputs, format, *placeholders);
        state->has_generic_calls = !inputs.tools.empty() && !format.parses_calls();
        if (state->has_generic_calls) inputs.tools = Json::array();
        inputs.must_call = shape.must_call && !inputs.tools.empty();
        inputs.parallel_calls = shape.parallel_calls.value_or(
            state->has_generic_calls || format.capabilities().at("supports_parallel_tool_calls") == true);
        inputs.extract_reasoning = shape.extract_reasoning;
        inputs.enable_thinking = inputs.variables.value("enable_thinking", usual_->thinks());
        state->params = apply_with_any_parts(format, inputs);
    });
    RenderedChat rendered;
    rendered.state_ = state;
    return rendered;
}

std::string chat_messages(const std::vector<ChatMessage>& messages) {
    Json list = Json::array();
    for (const ChatMessage& message : messages)
        list.push_back(Json{{"role", message.role}, {"content", message.content}});
    return list.dump_safe();
}

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer, const std::string& source, bool jinja)
    : tokenizer_(tokenizer), renderer_(std::make_shared<ChatRenderer>(tokenizer, source, jinja)) {}

ChatPrompt ChatTemplate::render(const Chat& chat, const InterruptCheck& check) const {
    const RenderedChat rendered = renderer_->render(chat, {}, check);
    return {rendered.text(), rendered.tokens(tokenizer_)};
}

}  // namespace pydflash
