// The interface to the backbone's passes, on our kernels, or else ggml's.
#pragma once

#include "kernels/executor.h"
#include "runtime/feature_rows.h"
#include "speculation/backbone/anchor.h"
#include "speculation/backbone/network.h"

namespace pydflash {

// The most features that wait, and then go into the caches in one pass. They must not meet in a cache's ring.
inline int most_waiting(const Network& network, const Executor* executor) {
    constexpr int kMost = 512;  // more would cost memory, and be no faster
    int rows = executor ? std::min(kMost, executor->prompt_rows()) : 128;
    for (const auto& cache : network.caches) rows = std::min(rows, cache->most_new_rows());
    return rows;
}

class BackboneRunner {
public:
    struct Parts {
        Network& network;
        const Embeddings& embeddings;
        std::vector<int>& lengths;           // of each slot, with the rows that wait
        std::shared_ptr<Executor> executor;  // null if we have no kernels for the device
    };

    // Hidden states [blocks, block, H], which last until the next call.
    struct Block {
        Array hidden;
        std::vector<int> places;  // each anchor's among the blocks
        Stream stream;            // on which they can be read
    };

    explicit BackboneRunner(const Parts& parts)
        : network_(parts.network),
          embeddings_(parts.embeddings),
          lengths_(parts.lengths),
          executor_(parts.executor),
          most_waiting_(most_waiting(network_, executor_.get())) {}
    virtual ~BackboneRunner() = default;

    virtual const char* kernels() const = 0;

    // Features wait until a block needs them, or enough have gathered. Then they become keys and values.
    virtual void append(int slot, const FeatureRows& features) = 0;
    virtual int waiting_rows(int slot) const = 0;
    virtual void flush(int slot) = 0;
    virtual void discard(int slot) = 0;

    // Anchors come in the order of their slots.
    virtual Block run(std::span<const Anchor> anchors) = 0;

    // One block of BackboneModel::long_block rows. Empty on ggml's kernels, whose graphs have one shape.
    virtual std::optional<Block> run_long(const Anchor&) { return {}; }

    // Whether a block outlasts other slots' append() and flush(). ggml's graphs may reuse its memory.
    virtual bool keeps_block() const = 0;

    virtual std::vector<float> read_last_block() = 0;
    virtual void wait() = 0;

protected:
    Network& network_;
    const Embeddings& embeddings_;
    std::vector<int>& lengths_;
    const std::shared_ptr<Executor> executor_;
    const int most_waiting_;
};

// Throws Unsupported if the file has a type or a shape that our kernels lack.
std::unique_ptr<BackboneRunner> fused_runner(const BackboneRunner::Parts& parts, const Device& device,
                                             int n_ctx);
size_t fused_scratch_bytes(const Network& network, Executor& executor, int slots, int n_ctx);

std::unique_ptr<BackboneRunner> ggml_runner(const BackboneRunner::Parts& parts, const Device& device,
                                            int n_threads);

}  // namespace pydflash
