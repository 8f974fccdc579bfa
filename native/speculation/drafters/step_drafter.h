// A drafter that writes a token at a time, as the target does. Each pass grows its tree at the best leaves.
#pragma once

#include "speculation/drafters/drafter.h"

namespace pydflash {

class StepDrafter : public Drafter {
public:
    StepDrafter(std::unique_ptr<TargetModel> model, const TargetModel& target, const TargetOptions& options);

    Features features() const override { return {.max_depth = max_depth_}; }
    std::vector<SlotDraft> draft(std::span<const DraftRequest> requests) override;

protected:
    static constexpr int kCandidates = 8;   // children of a guess
    static constexpr int kLeavesAPass = 4;  // of each slot

    // One request's draft while it grows.
    struct Growth {
        const DraftRequest& request;
        Tree guesses;                  // the anchor, and every candidate so far
        std::vector<int> fresh = {0};  // those that the next pass runs
        std::vector<int> grown;        // those that have run, in order
        bool finite = true;
    };

    // How far a draft can still grow.
    struct Reach {
        int depth = INT32_MAX;
        int guesses = INT32_MAX;  // that may yet run
        bool chain = false;  // ggml's kernels run only one path. Its nodes' siblings are drafted all the same
    };

    // Loads a model on the target's device, and refuses it unless it has the target's vocabulary.
    static std::unique_ptr<TargetModel> load_model(const TargetModel& target, const std::string& path,
                                                   const TargetOptions& options, TargetModel::Role role);

    // Comes before a draft's first pass. False gives the request no draft.
    virtual bool plant(const DraftRequest& request) = 0;

    virtual Reach reach(const Growth& growth) const = 0;

    // Runs the fresh guesses, and calls add_children() for each.
    virtual void run(std::span<Growth* const> growths) = 0;
    void add_children(Growth& growth, int guess, const Logits& logits) const;

    const std::unique_ptr<TargetModel> model_;
    const int target_vocab_, max_depth_;

private:
    std::vector<int> leaves_to_grow(const Growth& growth) const;

    double pass_seconds_ = 0;
};

}  // namespace pydflash
