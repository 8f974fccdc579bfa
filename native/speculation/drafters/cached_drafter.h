// A step drafter that reads the whole text into a cache of its own: a small model, or an MTP layer.
#pragma once

#include "speculation/drafters/step_drafter.h"

namespace pydflash {

class CachedDrafter : public StepDrafter {
public:
    CachedDrafter(std::unique_ptr<TargetModel> model, const TargetModel& target,
                  const TargetOptions& options);

    void describe(GeneratorInfo& info) const override;
    void start(const TargetContext& target, int slots) override;
    void rewind(int slot, int kept, int length) override;
    void begin_prompt(int slot, std::span<const int32_t> prompt, std::span<const int> checkpoints) override;
    SavedDrafter save(int slot) override;
    void restore(int slot, const SavedDrafter& saved, const RestoredPart& part) override;
    void store(int slot, StoredState& state) override;
    SavedDrafter load(StateReader& reader, std::span<const int32_t> tokens) override;
    void clone(int slot, int source) override;
    bool has_room(const Demand& demand) const override;

protected:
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

    std::optional<TargetContext> context_;
    const bool own_executor_;  // the target's work does not wait for that one's, nor the other way round

private:
    struct Slot {
        SlotDraft tree;
        int anchor = 0;  // the node
        bool unsettled = false;
        std::map<int, int> nodes;  // of the guesses that have run
    };

    int32_t own_token(int32_t token) const { return token < model_->vocab_size() ? token : 0; }
    bool plant(const DraftRequest& request) override;
    Reach reach(const Growth& growth) const override;
    void run(std::span<Growth* const> growths) override;

    TargetOptions options_;
    std::vector<Slot> slots_;
};

}  // namespace pydflash
