// The pass of a Gemma 4 assistant: a few layers with queries of their own, which attend to the target's
// cache.
//
// It writes no cache. Every guess stands at the anchor's position and sees the text before that, so a row
// depends only on its token and on the hidden state that comes with it.
#pragma once

#include "llama/context.h"
#include "runtime/pass.h"

namespace pydflash {

class AssistantPass {
public:
    struct Row {
        int slot;
        int32_t token;
        const float* state;  // the target's for an anchor, and else the parent's own
    };

    // Throws ModelError unless the model's layers can read the target's.
    static void check_fit(const TargetModel& model, const TargetModel& target);

    // It runs on the same kernels as the target's pass, since that decides how the cache is kept.
    AssistantPass(const TargetModel& model, const TargetModel& target_model, const TargetContext& target,
                  int max_rows);

    // On ggml's kernels, a pass takes one row of each slot.
    bool fused() const { return target_.fallback_reason().empty(); }
    int max_rows() const { return max_rows_; }
    size_t scratch_bytes() const { return scratch_bytes_; }

    // The results last until the next pass of this model or of the target.
    void run(std::span<const Row> rows, int best);
    Logits logits(int row) const;
    std::span<const float> state(int row) const { return std::span(states_).subspan(row * width_, width_); }

private:
    void compile(const TargetModel& target_model, TargetOptions options);
    void run_fused(std::span<const Row> rows, int best);

    const TargetModel& model_;
    const TargetContext& target_;
    const std::shared_ptr<Executor> executor_;
    const size_t width_;
    const int max_rows_;
    size_t scratch_bytes_ = 0;

    std::optional<LlamaContext> context_;  // for ggml's kernels
    std::optional<Pass> pass_;
    Memory inputs_, outputs_, logits_;

    // Of the last pass.
    std::span<const Row> rows_;
    std::vector<float> states_;
    std::span<const Key> best_;
};

}  // namespace pydflash
