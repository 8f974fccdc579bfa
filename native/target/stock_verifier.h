// Verifies drafts with llama.cpp's own pass, for targets and devices that our kernels do not take.
#pragma once

#include "target/branches.h"
#include "target/llama_context.h"

namespace pydflash {

class StockVerifier final : public Verifier {
public:
    // With `fixed_shapes`, passes are padded to a few shapes, so that ggml's CUDA graph of each replays.
    StockVerifier(const TargetModel& model, LlamaContext& context, int lanes, bool fixed_shapes);

    std::vector<int> plan(std::vector<LaneDraft>& drafts) override;
    int max_leaves() const override { return branches_.possible() ? branches_.max_leaves() : 1; }
    int padded_lanes(int lanes) const override;
    Pricing pricing() const override { return fixed_shapes_ ? Pricing::kFixedShapes : Pricing::kByRow; }

    void verify(std::span<const LaneDraft> drafts, int best) override;
    Logits logits(int draft, int node) override;
    FeatureRows features(int draft, std::span<const int> nodes) override;
    void commit(std::span<const LaneDraft> drafts, const std::vector<std::vector<int>>& paths) override;

    void prefill(int lane, int length, std::span<const int32_t> tokens, const Observe& observe) override {
        context_.prefill(lane, length, tokens, observe);
    }
    void before_cache_use(int lane, bool replaced) override {
        if (replaced) branches_.release(lane);
    }
    void after_cache_use(int lane, bool) override { branches_.refresh(lane); }

private:
    // A draft as it ran.
    struct Padded {
        Tree tree;
        int first_row;
        bool labelled;                                // with leaf ids
        std::vector<std::vector<int32_t>> sequences;  // of each node
    };

    int widest(const LaneDraft& draft, int wanted) const;

    const TargetModel& model_;
    LlamaContext& context_;
    Branches branches_;
    const int lanes_;
    const bool fixed_shapes_;
    std::vector<Padded> padded_;
};

}  // namespace pydflash
