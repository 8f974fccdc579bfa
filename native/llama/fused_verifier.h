// Verifies drafts and reads prompts with our own kernels, on llama.cpp's weights and cache.
#pragma once

#include <deque>

#include "llama/stage.h"

namespace pydflash {

class FusedVerifier final : public Verifier {
public:
    // Throws Unsupported if the target has an op, a type or a placement that our kernels lack.
    FusedVerifier(const TargetModel& model, LlamaContext& context, const TargetOptions& options);

    std::vector<int> plan(std::vector<SlotDraft>& drafts) override;
    // With weights in host memory, each row costs the CPU's arithmetic or brings misses of its own.
    CostModel cost_model() const override {
        return like_a_gpu() && !model_.host_weights() ? CostModel::kByTile : CostModel::kByRow;
    }
    bool asynchronous() const override { return like_a_gpu(); }

    bool resumes() const override { return !model_.recurrent(); }
    void discard(std::span<const SlotDraft>) override {}

    void verify(std::span<const SlotDraft> drafts, int best, std::span<const PromptChunk> chunks) override;
    Logits logits(int draft, int node) override;
    FeatureRows features(int draft, std::span<const int> nodes) override;
    void commit(std::span<const SlotDraft> drafts, const std::vector<std::vector<int>>& paths) override;

    bool mixes_prompts() const override { return true; }
    int prompt_rows() const override { return prompt_rows_; }
    int chunk_rows() const override { return std::min(prompt_rows_, memory().room()); }
    void prefill(std::span<const PromptChunk> chunks, const Observe& observe) override;
    void begin_prefill(std::span<const PromptChunk> chunks) override;
    bool resume_prefill(const std::function<bool()>& pause) override;
    void observe_chunks(std::span<const PromptChunk> chunks, const Observe& observe) override;

    int oldest(int slot) const override { return memory().oldest(slot); }
    void rewind(int slot, int kept) override;
    size_t state_bytes(int slot) override;
    SlotState save(int slot, int length, SlotState::Extent extent) override;
    void restore(int slot, const SlotState& state, const RestoredPart& part) override;
    void store(const SlotState& state, StoredState& stored) override;
    void load(StateReader& reader, SlotState& state) override;
    void clone(int slot, int source, int) override;

    const std::deque<Stage>& stages() const { return stages_; }

    // The last stage's. All stages keep the same books, each for its own layers' tensors.
    const MemoryParts& memory() const { return stages_.back().memory; }

private:
    // Where a draft's tokens are among the rows of the last pass.
    struct DraftRows {
        int first;   // of its run-up, and then of its tree
        int run_up;  // how many those are
        std::vector<int> nodes;
    };

    bool like_a_gpu() const;
    Pass::Sequence place_chunk(const PromptChunk& chunk);
    void add_subtree(const SlotDraft& draft, std::span<const int> nodes, const Pass::Sequence* chunk);
    void add_chunk(const PromptChunk& chunk, Pass::Sequence placed);
    void add_row(int32_t token, int depth, int node);
    void add_images(std::span<const float* const> embeddings);
    void copy_mtp_inputs();
    void run_stages();
    void lay_out(std::span<const SlotDraft> drafts, std::span<const PromptChunk> chunks);

    const TargetModel& model_;
    LlamaContext& context_;
    Executor& executor_;  // the last stage's
    std::deque<Stage> stages_;
    int prompt_rows_;

    // Of the last pass. The drafts' rows come first, and then the chunks'.
    std::vector<Pass::Sequence> sequences_;
    std::vector<DraftRows> rows_;
    std::vector<Features::MtpInput> inputs_;  // of each row of an MTP layer
    int row_count_ = 0, draft_rows_ = 0;
    std::span<const Key> best_;
    int best_count_ = 0;
};

}  // namespace pydflash
