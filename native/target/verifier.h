// What runs the target's passes: our kernels, or else llama.cpp itself.
#pragma once

#include "pass/feature_rows.h"
#include "pydflash/tree.h"
#include "target/logits.h"
#include "target/pricing.h"

namespace pydflash {

// What a drafter wants of each committed token: the inputs of these layers, side by side. The number after
// the last layer stands for the hidden state after the final norm.
struct Features {
    static constexpr int kMtpState = -1;  // as the one layer: the hidden state that an MTP layer goes on from

    std::vector<int> layers;
    bool newest_only = false;
    int max_depth = 0;  // of a draft

    // Only for a model that is an MTP layer: the hidden state, on the host, that it reads with a token.
    // `node` is -1 in a prefill.
    std::function<const float*(int lane, int position, int node)> mtp_input;
};

// One lane's part in a pass.
struct LaneDraft {
    int lane;
    int length;  // of its committed text, after which the anchor stands
    Tree tree;
    int width;       // the most nodes that its drafts have for now, which a stock pass may be padded to
    bool branching;  // whether they may be more than chains
    int known = 0;   // its first nodes, which have run already; see Verifier::resumes()
};

class Verifier {
public:
    virtual ~Verifier() = default;

    // Cuts a round into passes, and may reorder and pad it. Gives the number of drafts in each.
    virtual std::vector<int> plan(std::vector<LaneDraft>& drafts) = 0;
    virtual int max_leaves() const = 0;

    // The number of lanes that a round of `lanes` costs as much as.
    virtual int padded_lanes(int lanes) const { return lanes; }

    virtual Pricing pricing() const = 0;

    // Whether a tree may stay uncommitted, and grow by children of its `known` nodes, which alone then run.
    // commit() can come at any later time, for any of the lanes.
    virtual bool resumes() const { return false; }

    // Forgets the last pass, in place of commit(). Recurrent layers on ggml's kernels cannot.
    virtual void discard(std::span<const LaneDraft> drafts) {
        commit(drafts, std::vector<std::vector<int>>(drafts.size()));
    }

    // Runs all nodes, and finds each one's `best` logits where that saves copying them. commit() then keeps a
    // path from each anchor, and no other node.
    virtual void verify(std::span<const LaneDraft> drafts, int best) = 0;
    virtual Logits logits(int draft, int node) = 0;
    virtual FeatureRows features(int draft, std::span<const int> nodes) = 0;
    virtual void commit(std::span<const LaneDraft> drafts, const std::vector<std::vector<int>>& paths) = 0;

    // Reads prompt tokens after a lane's `length`, and passes their features to `observe`.
    using Observe = std::function<void(const FeatureRows&)>;
    virtual void prefill(int lane, int length, std::span<const int32_t> tokens, const Observe& observe) = 0;

    // These go around any other use of a lane's cache.
    virtual void before_cache_use(int lane, bool replaced) = 0;
    virtual void after_cache_use(int lane, bool emptied) = 0;
};

}  // namespace pydflash
