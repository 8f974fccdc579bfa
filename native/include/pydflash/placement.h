// Where work runs: the device, the path, the threads, the shard and the stream.
#pragma once

#include <functional>

#include "pydflash/array.h"
#include "pydflash/device.h"

namespace pydflash {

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

}  // namespace pydflash
