// The backbone for a caller who runs a target of their own, and has its features in arrays.
#pragma once

#include "core/forks.h"
#include "core/watched_files.h"
#include "speculation/backbone/backbone.h"

namespace pydflash {

// Arrays are on the host or on the backbone's GPU. No stream may still be using one when a call starts, and
// the call is done with it when it returns. Threads may share a backbone; calls take turns.
class ArrayBackbone {
public:
    // How far a slot can go back from the longest it has been, if a sliding window makes it forget.
    static constexpr int kRewindable = 64;

    // `model` may read the file at `path` in place.
    ArrayBackbone(const BackboneModel& model, const std::string& path, const Array& embedding,
                  const Device& device, int n_ctx, int slots);

    const BackboneModel& model() const { return backbone_.model(); }
    const Device& device() const { return device_; }
    size_t cache_bytes() const { return backbone_.cache_bytes(); }

    int length(int slot);
    void append(int slot, const Array& features);  // float32 [tokens, features]
    void rewind(int slot, int length);

    // Writes float32 [slots, block, H]. The slots may come in any order.
    void blocks(const std::vector<int>& slots, const std::vector<int32_t>& anchors, const Array& out);

private:
    std::unique_lock<ForkSafeMutex> take_turn();
    void check(const Array& array, std::string_view name, const std::vector<int64_t>& shape) const;

    const Device& device_;
    const int started_at_ = fork_depth();
    const std::shared_ptr<Executor> gpu_;  // null unless the device is CUDA's
    const bool shares_stream_;             // whether the backbone was given `gpu_`
    const WatchedFiles file_;
    Backbone backbone_;
    ForkSafeMutex mutex_;
};

}  // namespace pydflash
