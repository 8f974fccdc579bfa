// The parser and the grammar of the assistant's next turn, which llama.cpp derives from a chat template.
#pragma once

#include "llama/chat/special_text.h"

struct common_chat_params;

namespace pydflash {

// Threads may share it.
class ChatTurn {
public:
    ChatTurn(common_chat_params params, std::shared_ptr<const Placeholders> placeholders);

    // As JSON: the generation prompt, the format's tags, and the parser's nodes that `grammar` can replace.
    std::string description() const;

    // GBNF for the generation prompt and the reply, with the given GBNF in place of some nodes. A lazy one
    // covers only tool calls. Unless the description has triggers, it scans the text for them itself.
    std::string grammar(bool lazy, const std::map<size_t, std::string>& replacements) const;

    // As JSON: the message so far, whether the reply has `failed` to follow the format, and its unread
    // `rest`.
    std::string parse(const std::string& reply, bool partial) const;

private:
    std::shared_ptr<const common_chat_params> params_;
    std::shared_ptr<const Placeholders> placeholders_;
};

}  // namespace pydflash
