// A drafter that writes a token at a time, as the target does. Each pass grows its tree at the best leaves.
#pragma once

#include "speculation/drafters/drafter.h"

namespace pydflash {

class StepDrafter : public Drafter {
public:
    StepDrafter(std::unique_ptr<TargetModel> model, const TargetModel& target, const TargetOptions& options);

    Features features() const override { return {.max_depth = max_depth_}; }
    void describe(GeneratorInfo& info) const override;
    void start(int n_ctx, int slots) override;
    void rewind(int slot, int kept, int length) override;
    void begin_prompt(int slot, std::span<const int32_t> prompt, std::span<const int> checkpoints) override;
    SavedDrafter save(int slot) override;
    void restore(int slot, const SavedDrafter& saved) override;
    std::vector<Drafted> draft(std::span<const DraftRequest> requests) override;

protected:
    // Loads a model on the target's device, and refuses it unless it has the target's vocabulary.
    static std::unique_ptr<TargetModel> load(const TargetModel& target, const std::string& path,
                                             const TargetOptions& options, TargetModel::Role role);

    // What the drafter's own passes must give and take.
    virtual Features own_features() { return {}; }

    // Comes for each node that has just run. `draft` is its tree's place in the pass.
    virtual void ran(int /*slot*/, int /*draft*/, int /*node*/) {}

    // The tokens in a slot's cache, and its last tree: a chain from there to the anchor, and then guesses.
    int length(int slot) const { return context_->tokens(slot).size(); }
    const SlotDraft& last_tree(int slot) const { return slots_[slot].tree; }
    int last_anchor(int slot) const { return slots_[slot].anchor; }

    // Takes as much of the last tree into the cache as `tokens` have gone through, but for the last of them.
    void settle(int slot, std::span<const int32_t> tokens);

    // Likewise, and prefills the rest.
    void catch_up(int slot, std::span<const int32_t> tokens);

    const std::unique_ptr<TargetModel> model_;
    std::optional<TargetContext> context_;
    const bool own_executor_;  // the target's work does not wait for that one's, nor the other way round

private:
    struct Slot {
        SlotDraft tree;
        int anchor = 0;  // the node
        bool unsettled = false;
    };

    struct Growth;

    int32_t own_token(int32_t token) const { return token < model_->vocab_size() ? token : 0; }
    void plant(const DraftRequest& request);
    void run(std::span<Growth* const> growths);
    void add_children(Growth& growth, int guess, const Logits& logits) const;
    std::vector<int> leaves_to_grow(const Growth& growth) const;

    TargetOptions options_;
    const int target_vocab_, max_depth_;
    std::vector<Slot> slots_;
    double pass_seconds_ = 0;
};

}  // namespace pydflash
