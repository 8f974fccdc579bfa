// What all heads share. A head turns hidden states into drafted tokens.
#pragma once

#include <algorithm>
#include <functional>

#include "pydflash/array.h"
#include "pydflash/device.h"
#include "pydflash/tree.h"

namespace pydflash {

class Runtime;
struct Matrix;

constexpr size_t kMaxCachedGraphs = 16;

// This process holds the head's rows for the token ids start..stop.
struct Shard {
    int start = 0;
    int stop = 0;

    // Replaces this slice's best ids and values [rows, k], and its log-sum-exps [rows] if given, by those of
    // all.
    std::function<void(const Array& ids, const Array& values, const Array& log_sums)> exchange;
};

struct Placement {
    enum Path { kAuto, kFused, kGgml };

    std::string device = "auto";
    Path path = kAuto;
    int n_threads = 0;  // 0: one for each core
    std::optional<Shard> shard;
};

// Where and when a call's work runs on a GPU.
struct Stream {
    void* handle = nullptr;  // a cudaStream_t; without one the head uses its own, and waits for the results
    void* after = nullptr;   // a cudaEvent_t to wait for first
    bool check_ids = true;   // checking token ids that lie on the GPU costs a wait
};

// logits = soft_cap * tanh(output_multiplier * x / soft_cap)
struct LogitScale {
    float output_multiplier = 1;
    std::optional<float> soft_cap;
};

// What the generator asks of a head each round.
struct DraftBatch {
    Array hidden;  // [lanes, positions, H], or [lanes, 1, H] for a head that steps on its own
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
    // `scanned` is the type of the largest matrix, which decides the path.
    Head(const Placement& placement, ggml_type scanned);

    std::unique_ptr<Runtime> runtime_;
};

}  // namespace pydflash
