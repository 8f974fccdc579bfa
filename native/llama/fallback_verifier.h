// Verifies chains with llama.cpp's own pass, for targets and devices that our kernels do not take.
#pragma once

#include <set>

#include "llama/llama_context.h"

namespace pydflash {

class FallbackVerifier final : public Verifier {
public:
    // With `fixed_shapes`, passes are padded to a few shapes, so that ggml's CUDA graph of each replays.
    FallbackVerifier(const TargetModel& model, LlamaContext& context, bool fixed_shapes);

    std::vector<int> plan(std::vector<SlotDraft>& drafts) override;
    CostModel cost_model() const override {
        return fixed_shapes_ ? CostModel::kFixedShapes : CostModel::kByRow;
    }

    void verify(std::span<const SlotDraft> drafts, int best, std::span<const PromptChunk>) override;
    Logits logits(int draft, int node) override;
    FeatureRows features(int draft, std::span<const int> nodes) override;
    void commit(std::span<const SlotDraft> drafts, const std::vector<std::vector<int>>& paths) override;

    int prompt_rows() const override;
    void prefill(std::span<const PromptChunk> chunks, const Observe& observe) override;

    int oldest(int slot) const override {
        return context_.images[slot].position_from(llama_memory_seq_pos_min(context_.memory(), slot));
    }
    void rewind(int slot, int kept) override;
    size_t state_bytes(int slot) override { return llama_state_seq_get_size_ext(context_.get(), slot, 0); }
    SlotState save(int slot, int length, SlotState::Extent extent) override;
    void restore(int slot, const SlotState& state, const RestoredPart& = {}) override;
    void store(const SlotState& state, StoredState& stored) override {
        stored.add(Blob::of(state.data, state.bytes));
    }
    void load(StateReader& reader, SlotState& state) override {
        const Blob& blob = reader.blob();
        state.bytes = blob.size();
        state.data = blob.joined();
    }

private:
    // A draft of the last pass.
    struct Ran {
        int slot, first_row;
        int rows;                             // with the padding
        std::optional<SlotState> checkpoint;  // from before the pass, if the model cannot roll back
    };

    int widest(const SlotDraft& draft, int wanted) const;
    void refuse_shared_nan();
    void zero_cache_of(int slot);
    bool drop_from(int slot, int position);

    const TargetModel& model_;
    LlamaContext& context_;
    const bool fixed_shapes_;
    std::vector<Ran> ran_;
    std::set<int> poisoned_;  // slots whose logits were NaN
};

}  // namespace pydflash
