#include "speculation/drafters/long_block.h"

#include <cmath>

namespace pydflash {

void LongBlockPolicy::forget(int slot) {
    if (!last_ || last_->slot != slot) return;
    last_.reset();
    gain_ = kFirstGain;
}

bool LongBlockPolicy::wants_long_block(const DraftRequest& request) {
    if (last_ && last_->slot != request.slot) forget(last_->slot);
    if (!last_) return false;
    const auto since = request.tokens.subspan(last_->length);
    int right = 0;
    for (int node = 0; right < std::ssize(since) && (node = last_->tree.child(node, since[right])) >= 0;)
        right++;

    // The last of the new tokens is the target's own, which any draft would have got.
    const int accepted = std::min<int>(right, since.size() - 1);
    const bool was_long = last_->depth > trained_depth_;
    if (was_long) gain_ = std::lerp(gain_, std::max(0, accepted - trained_depth_), 0.25);

    // A text that has gone on past the draft's end was copied by the lookup, or the drafter has rested.
    if (right < trained_depth_ || std::ssize(since) > last_->depth + 1 ||
        request.long_depth <= trained_depth_)
        return false;
    if (!was_long) gain_ = std::lerp(gain_, kFirstGain, 0.05);  // so that bad luck does not last
    return gain_ * (1 - request.row_cost) - kLoss >
           (long_seconds_ - trained_seconds_) * request.tokens_per_second;
}

void LongBlockPolicy::record(const DraftRequest& request, const Tree& tree, int depth, double seconds) {
    last_ = {request.slot, static_cast<int>(request.tokens.size()), depth, tree};
    // Noise only ever adds time.
    double& usual = depth > trained_depth_ ? long_seconds_ : trained_seconds_;
    usual = usual == 0 || seconds < usual ? seconds : std::lerp(usual, std::min(seconds, 2 * usual), 0.2);
    // A block takes no longer than two of half its length, so a first slow run does not rule it out.
    long_seconds_ = std::min(long_seconds_, 2 * trained_seconds_);
}

}  // namespace pydflash
