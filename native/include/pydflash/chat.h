// Chat messages to a prompt. llama.cpp renders the template, with llama-server's defaults.
#pragma once

#include "pydflash/generator.h"

namespace pydflash {

// Whether the reply goes on from the last message, which must then be the assistant's and have no calls.
enum class Continuation {
    kAuto,       // if it can
    kNone,       // the last message is a finished turn
    kMessage,    // from the content, or from the reasoning if there is no content
    kContent,    // from the content
    kReasoning,  // from the reasoning
};

// A conversation, as the JSON of OpenAI's chat completions.
struct Chat {
    std::string messages;
    std::string tools = "[]";
    std::string template_kwargs = "{}";  // the template's variables, such as enable_thinking
    bool add_generation_prompt = true;   // whether the prompt ends by opening the assistant's turn
    Continuation continuation = Continuation::kAuto;
};

struct ChatMessage {
    std::string role, content;
};

// The JSON for Chat::messages.
std::string chat_messages(const std::vector<ChatMessage>& messages);

struct ChatPrompt {
    std::string text;             // without the BOS token, if the tokenizer adds that itself
    std::vector<int32_t> tokens;  // for Request::prompt. Special-token text in the chat stays text
};

// Is called now and then while a long chat is rendered. An exception from it ends the rendering.
using InterruptCheck = std::function<void()>;

class ChatRenderer;

// Threads may share one. A template that does not compile or fails throws ModelError. A chat that is
// malformed, or that the template rejects, throws std::invalid_argument.
class ChatTemplate {
public:
    // `source` is Jinja text or one of builtin_chat_templates(). If it is empty, the model's own template is
    // used, or ChatML if the model has none. Without `jinja`, the built-in template that resembles the source
    // is used in its place. The tokenizer must outlive this object.
    explicit ChatTemplate(const Tokenizer& tokenizer, const std::string& source = "", bool jinja = true);

    ChatPrompt render(const Chat& chat, const InterruptCheck& check = {}) const;

private:
    const Tokenizer& tokenizer_;
    std::shared_ptr<const ChatRenderer> renderer_;
};

// The names of the templates that llama.cpp has as C++ code, such as "llama3".
std::vector<std::string> builtin_chat_templates();

}  // namespace pydflash
