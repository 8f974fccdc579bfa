// llama.cpp's chat formats: a template's prompt for a conversation, and the parser and grammar of the reply.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

struct common_chat_params;
struct common_chat_templates;

namespace pydflash {

// A conversation, rendered. Threads may share it.
class ChatTurn {
public:
    explicit ChatTurn(common_chat_params params);

    // As JSON: the prompt, the format's tags, and the parser's nodes that `grammar` can replace.
    std::string description() const;

    // GBNF for the generation prompt and the reply, with the given GBNF in place of some nodes. A lazy one
    // covers only tool calls. Unless the description has triggers, it scans the text for them itself.
    std::string grammar(bool lazy, const std::map<size_t, std::string>& replacements) const;

    // As JSON: the message so far, whether the reply has `failed` to follow the format, and its unread
    // `rest`.
    std::string parse(const std::string& reply, bool partial) const;

private:
    std::shared_ptr<const common_chat_params> params_;
};

// Threads may share it. Whatever llama.cpp cannot do with a template or a request is std::invalid_argument.
class ChatFormat {
public:
    ChatFormat(const std::string& source, const std::string& bos, const std::string& eos);

    std::string capabilities() const;  // as JSON

    // `request` is JSON, with the fields of llama.cpp's common_chat_templates_inputs.
    ChatTurn apply(const std::string& request) const;

private:
    std::shared_ptr<const common_chat_templates> templates_;
};

}  // namespace pydflash
