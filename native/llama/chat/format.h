// One chat template, run by llama.cpp. What it can and cannot take is found by rendering small chats.
#pragma once

#include <chat.h>

#include <mutex>
#include <optional>

#include "llama/chat/json.h"

namespace pydflash {

// llama.cpp's common_chat_templates_inputs, with the messages and the tools still as JSON.
struct FormatInputs {
    Json messages, tools = Json::array(), variables = Json::object();
    bool must_call = false, parallel_calls = true;
    bool add_generation_prompt = true;
    common_chat_continuation continuation = COMMON_CHAT_CONTINUATION_NONE;
    bool extract_reasoning = true, enable_thinking = true;
};

// Threads may share it.
class ChatFormat {
public:
    // `source` is Jinja text or a built-in template's name. Throws ModelError if it cannot be used.
    ChatFormat(const std::string& source, const std::string& bos, const std::string& eos, bool jinja);

    // Throws std::invalid_argument if the template rejects the chat, and ModelError if it fails.
    common_chat_params apply(const FormatInputs& inputs) const;

    const std::string& source() const { return source_; }
    const Json& capabilities() const { return capabilities_; }
    bool is_builtin() const { return is_builtin_; }

    bool thinks() const;  // llama-server's default for enable_thinking
    bool parses_calls() const;
    bool shows_tools() const;
    bool takes_late_system() const;  // Some reject a second system message, and some show only one.
    bool takes_parts(const std::string& role) const;
    bool needs_short_ids() const;

private:
    common_chat_params apply_jinja(const FormatInputs& inputs) const;
    common_chat_params apply_builtin(const FormatInputs& inputs) const;

    std::optional<common_chat_params> try_apply(const FormatInputs& inputs) const;
    int count_marks(const FormatInputs& inputs) const;
    bool remembered(const std::string& question, const std::function<bool()>& find_out) const;

    std::string source_;
    bool is_builtin_;
    common_chat_templates_ptr templates_;
    Json capabilities_;
    mutable std::mutex mutex_;
    mutable std::map<std::string, bool> answers_;
};

}  // namespace pydflash
