// Encodes the slots' images just before their rows are read, and keeps the newest embeddings for later
// prompts.
#pragma once

#include <list>

#include "engine/job.h"
#include "llama/context.h"
#include "llama/projector.h"

namespace pydflash {

class ImageEncoder {
public:
    // `jobs` holds each slot's job, or null.
    ImageEncoder(const TargetModel& model, const TargetContext& target,
                 const std::vector<std::unique_ptr<Job>>& jobs);

    // Whether a slot's next chunk may reach a tile that has not been encoded.
    bool holds_up(int slot) const { return next_tile(slot); }

    // The slot whose tiles should be encoded next, if any needs that.
    std::optional<int> next_slot() const;

    // Encodes some of that slot's tiles, or finds them in the cache.
    void advance(int slot);

    // Gives a chunk the embeddings of its rows. They last until the next call of release().
    void attach(PromptChunk& chunk) const;

    // Lets go of the images that their slots have read, or whose jobs have ended.
    void release();

private:
    struct Entry {
        std::string salt, hash;
        bool shared;  // its request allows the cache
        Projector::Encoding encoding;

        size_t bytes() const;
    };

    struct Slot {
        uint64_t job = 0;
        std::map<int, std::shared_ptr<Entry>> images;  // by their places in the request
    };

    const std::vector<float>* embeddings(int slot, const ImageTile& tile) const;
    const ImageTile* next_tile(int slot) const;
    std::shared_ptr<Entry> find(const Request& request, const Image& image) const;
    void keep(const std::shared_ptr<Entry>& entry);

    const Projector* const projector_;
    const TargetContext& target_;
    const std::vector<std::unique_ptr<Job>>& jobs_;
    std::vector<Slot> slots_;
    std::list<std::shared_ptr<Entry>> kept_;  // the most recently used first
};

}  // namespace pydflash
