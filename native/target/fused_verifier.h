// Verifies drafts with our own kernels, on llama.cpp's weights and cache.
#pragma once

#include "target/llama_context.h"
#include "target/memory.h"

namespace pydflash {

class FusedVerifier final : public Verifier {
public:
    // Throws Unsupported if the target has an op, a type or a placement that our kernels lack.
    FusedVerifier(const TargetModel& model, LlamaContext& context, int lanes);

    std::vector<int> plan(std::vector<LaneDraft>& drafts) override;
    int max_leaves() const override { return kMaxPassRows; }
    Pricing pricing() const override;

    bool resumes() const override { return !model_.recurrent(); }
    void discard(std::span<const LaneDraft>) override {}

    void verify(std::span<const LaneDraft> drafts, int best) override;
    Logits logits(int draft, int node) override;
    FeatureRows features(int draft, std::span<const int> nodes) override;
    void commit(std::span<const LaneDraft> drafts, const std::vector<std::vector<int>>& paths) override;

    void prefill(int lane, int length, std::span<const int32_t> tokens, const Observe& observe) override;
    void before_cache_use(int, bool) override { executor_.wait(); }
    void after_cache_use(int lane, bool emptied) override;

    // What is kept of a pass so that the recurrent states can follow its accepted paths.
    size_t replay_bytes() const { return pass_ ? pass_->scheduled().replay_bytes : 0; }

private:
    void add_lane(const LaneDraft& draft, std::span<const int> nodes, bool prefill);
    void run(std::span<const LaneDraft> drafts, bool prefill);

    const TargetModel& model_;
    LlamaContext& context_;
    Executor& executor_;
    MemoryParts memory_;
    Memory logits_, features_, mtp_inputs_;
    std::optional<Pass> pass_;

    // Of the last pass.
    std::vector<Pass::Lane> lanes_;
    std::vector<std::vector<int>> rows_;  // of each draft's nodes
    std::vector<float> staged_inputs_;
    int row_count_ = 0;
    std::span<const Key> best_;
    int best_count_ = 0;
};

}  // namespace pydflash
