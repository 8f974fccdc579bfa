// The one way from a chat to its prompt. ChatTemplate is its public face, and Python also asks it for the
// parser and the grammar of the reply.
#pragma once

#include "llama/chat/turn.h"
#include "pydflash/chat.h"

namespace pydflash {

class ChatFormat;

// What a reply may hold.
struct ReplyShape {
    std::optional<std::vector<int>> tools;  // the places of the chat's tools that may be called; unset: all
    bool must_call = false;
    std::optional<bool> parallel_calls;  // unset: if the template can write several
    bool extract_reasoning = true;       // False leaves it in the content.

    bool operator==(const ReplyShape&) const = default;
};

// Threads may share it.
class RenderedChat {
public:
    std::string text() const;  // as ChatPrompt::text
    std::vector<PromptSegment> segments() const;
    std::vector<int32_t> tokens(const Tokenizer& tokenizer) const;

    bool continues() const;       // whether the reply goes on from the last message
    bool parallel_calls() const;  // as given, or by the template
    // Whether the template has no calls of its own, so that the prompt asks for Hermes's in the content.
    bool has_generic_calls() const;

    // The prompt stays as it is, whatever the shape.
    ChatTurn turn(const ReplyShape& shape, const InterruptCheck& check) const;

private:
    friend class ChatRenderer;
    struct State;
    std::shared_ptr<const State> state_;
};

// Threads may share it.
class ChatRenderer {
public:
    // As ChatTemplate's. It keeps no reference to the tokenizer.
    ChatRenderer(const Tokenizer& tokenizer, const std::string& source, bool jinja);

    // With no model.
    ChatRenderer(const std::string& source, const std::vector<std::string>& special_tokens,
                 const std::string& bos, const std::string& eos);

    // A model may have another template for chats with tools.
    const std::string& source(bool with_tools) const;
    std::string capabilities(bool with_tools) const;  // as JSON

    RenderedChat render(const Chat& chat, const ReplyShape& shape, const InterruptCheck& check) const;

private:
    const std::shared_ptr<const ChatFormat>& format(bool with_tools) const;

    std::shared_ptr<const ChatFormat> usual_, for_tools_;
    std::exception_ptr tool_template_error_;  // only chats with tools fail by it
    std::shared_ptr<const SpecialText> special_text_;
    std::string added_bos_;  // the text of the BOS token, if the tokenizer adds that
};

}  // namespace pydflash
