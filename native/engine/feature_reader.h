// A target's features for whole texts, from its prompt pass. A drafter is trained on them.
#pragma once

#include "core/watched_files.h"
#include "llama/context.h"

namespace pydflash {

// One thread may use it at a time.
class FeatureReader {
public:
    // `layers` are as in Features. A dry run reads no weights and allocates nothing, so it only gives sizes.
    FeatureReader(const std::string& path, const TargetOptions& options, const std::vector<int>& layers,
                  bool dry_run);

    const TargetModel& model() const { return model_; }
    int n_ctx() const { return context_->n_ctx(); }

    // The weights, the cache and the scratch on the model's output device.
    size_t device_bytes() const { return context_->device_bytes()[model_.output_device().name]; }

    // Whether read() writes to host memory, and not to the model's GPU. ggml's kernels always do.
    bool on_host() const { return !context_->fallback_reason().empty() || model_.executor()->on_host(); }

    // Fills float32 `out` [all tokens, layers * hidden] with a row for each token, a text after another, and
    // waits for that. No text sees another. The caller's own work on `out` must have ended.
    void read(const std::vector<std::vector<int32_t>>& texts, const Array& out);

    // The logits after a text of one token.
    std::vector<float> logits_after(int32_t token);

private:
    void check(const std::vector<int32_t>& text) const;
    void read_in_chunks(const std::vector<std::vector<int32_t>>& texts, float* out);
    void copy(const FeatureRows& features, float* to) const;

    WatchedFiles files_;
    TargetModel model_;
    std::optional<TargetContext> context_;
    const int slots_, width_;
};

}  // namespace pydflash
