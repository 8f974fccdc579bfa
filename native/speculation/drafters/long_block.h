// Decides when `auto` runs a DFlash2 drafter at twice the block that it was trained for.
//
// The longer block costs time, and makes the first guesses a little worse. Its later ones count only where
// all before them are right, and such rounds come in runs. So it follows a draft that was right to its
// trained depth.
#pragma once

#include "speculation/drafters/drafter.h"

namespace pydflash {

class LongBlockPolicy {
public:
    explicit LongBlockPolicy(int trained_depth) : trained_depth_(trained_depth) {}

    // What was learned from a slot's last text does not count for its next.
    void forget(int slot);

    // These two come before and after each draft of a request that drafts alone.
    bool wants_long_block(const DraftRequest& request);
    void record(const DraftRequest& request, const Tree& tree, int depth, double seconds);

private:
    static constexpr double kFirstGain = 2;
    static constexpr double kLoss = 0.2;  // tokens that the worse first guesses cost

    const int trained_depth_;
    double gain_ = kFirstGain;  // tokens past the trained depth that a long block has lately brought
    double trained_seconds_ = 0, long_seconds_ = 0;

    struct LastDraft {
        int slot, length, depth;
        Tree tree;
    };
    std::optional<LastDraft> last_;
};

}  // namespace pydflash
