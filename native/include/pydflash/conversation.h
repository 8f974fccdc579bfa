// A conversation that outlives its process: its tokens, and the caches of the target and the drafter.
#pragma once

#include <memory>

#include "pydflash/generator.h"

namespace pydflash {

// It comes from a request with `save_conversation`, or from a file. It never changes, and threads may share
// it.
class Conversation {
public:
    struct Content;
    explicit Conversation(std::shared_ptr<const Content> content) : content_(std::move(content)) {}

    // Throws std::invalid_argument if the file is damaged, of another kind, or from a newer version.
    static Conversation read(const std::string& path);

    // Writes into an existing, empty file. It holds the text, so only its owner should be able to read it.
    void write(const std::string& path) const;

    // A request for no tokens, which leaves the conversation in the generator's prompt cache. A generator
    // with other models or another arithmetic reads the tokens again, as far as the first image.
    Request request() const;

    const Content& content() const { return *content_; }

private:
    std::shared_ptr<const Content> content_;
};

}  // namespace pydflash
