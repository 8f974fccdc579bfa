// The base class of the heads. A head turns hidden states into drafted tokens.
#pragma once

#include <algorithm>

#include "pydflash/placement.h"
#include "pydflash/tree.h"

namespace pydflash {

class Runtime;
struct Matrix;

// logits = soft_cap * tanh(output_multiplier * x / soft_cap)
struct LogitScale {
    float output_multiplier = 1;
    std::optional<float> soft_cap;
};

// What the generator asks of a head each round.
struct DraftBatch {
    Array hidden;  // [sequences, positions, H], or [sequences, 1, H] for a head that steps on its own
    int positions = 0;
    std::vector<int32_t> anchors;
    std::vector<float> temperatures;
    std::vector<int64_t> seeds;
    std::vector<int64_t> anchor_positions;
    bool branching = false;  // whether anything but the best chain will be read
    Stream stream;

    bool sampled() const {
        return std::ranges::any_of(temperatures, [](float t) { return t > 0; });
    }
};

// A head owns its weights and everything that points into them. Threads may share one; calls take turns.
class Head {
public:
    virtual ~Head();

    const Device& device() const;
    bool fused() const;
    size_t weight_bytes() const;  // of the copies that this head made
    size_t screen_bytes() const;
    size_t scratch_bytes() const;
    size_t cached_graphs() const;

    // Rises whenever graphs and scratch are dropped. A CUDA graph captured before that must not be replayed.
    uint64_t generation() const;
    void invalidate();

    // Moves the head's own weights to the host, and frees all its device memory.
    void park();
    void unpark();
    bool parked() const;

    virtual std::vector<TreeScores> draft(const DraftBatch& batch) = 0;

protected:
    explicit Head(const Placement& placement);

    std::unique_ptr<Runtime> runtime_;
};

}  // namespace pydflash
