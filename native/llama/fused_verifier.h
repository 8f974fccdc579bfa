// Verifies drafts and reads prompts with our own kernels, on llama.cpp's weights and cache.
#pragma once

#include "compile/offload.h"
#include "llama/image_rows.h"
#include "llama/kv_cache.h"
#include "llama/llama_context.h"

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
    int chunk_rows() const override { return std::min(prompt_rows_, memory_.room()); }
    void prefill(std::span<const PromptChunk> chunks, const Observe& observe) override;
    void begin_prefill(std::span<const PromptChunk> chunks) override;
    bool resume_prefill(const std::function<bool()>& pause) override { return pass_->resume(pause); }
    void observe_chunks(std::span<const PromptChunk> chunks, const Observe& observe) override;

    int oldest(int slot) const override { return memory_.oldest(slot); }
    void rewind(int slot, int kept) override { memory_.rewind(slot, kept); }
    size_t state_bytes(int slot) override { return memory_.state_bytes(slot); }
    SlotState save(int slot, int length, SlotState::Extent extent) override {
        return memory_.save(slot, length, extent);
    }
    void restore(int slot, const SlotState& state, const RestoredPart& part) override {
        memory_.restore(slot, state, part);
    }
    Blob to_blob(const SlotState& state) override { return memory_.to_blob(state); }
    void from_blob(StateReader& reader, SlotState& state) override { memory_.from_blob(reader, state); }
    void clone(int slot, int source, int) override { memory_.clone(slot, source); }

    const MemoryParts& memory() const { return memory_; }

    // What is kept of a pass so that the recurrent states can follow its accepted paths.
    size_t replay_bytes() const { return pass_ ? pass_->scheduled().replay_bytes : 0; }

    // All that it takes on the device besides weights and the cache. In a dry run it is not allocated.
    size_t scratch_bytes() const { return scratch_bytes_; }
    const OffloadBytes& offload_bytes() const { return offload_bytes_; }  // which come on top

private:
    // Where a draft's tokens are among the rows of the last pass.
    struct DraftRows {
        int first;   // of its run-up, and then of its tree
        int run_up;  // how many those are
        std::vector<int> nodes;
    };

    bool like_a_gpu() const;
    void add_subtree(const SlotDraft& draft, std::span<const int> nodes);
    void add_chunk(const PromptChunk& chunk);
    void add_row(int32_t token, int depth, int node);
    void copy_mtp_inputs();
    void lay_out(std::span<const SlotDraft> drafts, std::span<const PromptChunk> chunks);

    const TargetModel& model_;
    LlamaContext& context_;
    Executor& executor_;
    MemoryParts memory_;
    int prompt_rows_;
    size_t scratch_bytes_ = 0;
    OffloadBytes offload_bytes_;
    Memory logits_, features_, mtp_inputs_;
    std::optional<ImageRows> image_rows_;
    std::optional<Pass> pass_;

    // Of the last pass. The drafts' rows come first, and then the chunks'.
    std::vector<Pass::Sequence> sequences_;
    std::vector<DraftRows> rows_;
    std::vector<Features::MtpInput> inputs_;  // of each row of an MTP layer
    int row_count_ = 0, draft_rows_ = 0;
    std::span<const Key> best_;
    int best_count_ = 0;
};

}  // namespace pydflash
