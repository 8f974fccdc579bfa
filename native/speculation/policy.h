// What `auto` drafts and verifies: whatever brings more tokens than its time would bring at the present pace.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "llama/cost_model.h"
#include "speculation/costs.h"

namespace pydflash {

// The tokens a round that a drafter adds to what the other sources bring, net of the rows that they take.
struct Payoff {
    double tokens = 0;
    int samples = 0;

    void record(double sample);
};

class Policy {
public:
    // One lane's tree.
    struct Bid {
        int lane;
        std::span<const float> logprobs;  // of its nodes, the anchor's first; they fall unless it is fixed
        int widest;                       // the most nodes that the lane may have
        bool fixed;                       // the request chose its own mode, so the tree is verified whole
    };

    struct Allocation {
        std::vector<int> sizes;  // nodes of each bid to verify
        double value;            // the tokens that they promise, less those that their time is worth
    };

    Policy(Pricing pricing, int lanes, int drafters);

    void start_request(int lane) { paces_[lane] = {}; }
    void start_round(std::span<const int> lanes, int most_rows);

    // A node less probable than this cannot pay for its row.
    float threshold() const { return threshold_; }

    double tokens_per_second() const { return tokens_per_second_; }

    // Whether a drafter should run for the lanes that have these payoffs. One that does not pay gets a small
    // share of the time, which shows when it would again.
    bool wants(int drafter, std::span<Payoff* const> payoffs);
    bool paid(int drafter) const { return drafters_[drafter].pays; }  // when `wants` was last asked
    bool wants_payoff(int drafter) const { return drafters_[drafter].probing || round_ % 4 == 0; }

    Allocation allocate(std::span<const Bid> bids) const;

    // The same, as the round's choice. Also gives the width that a stock pass pads these lanes to.
    std::pair<Allocation, int> choose(std::span<const Bid> bids);

    void record_draft(int drafter, int lanes, double seconds);
    void record_round(int rows, std::optional<double> seconds);  // none if they say nothing about its rows

    Costs verifying;

private:
    // A request's recent tokens, and their time in plain passes.
    struct Pace {
        double tokens = 1, passes = 1;
    };

    struct DrafterCosts {
        Costs costs;
        double probes;  // that it may still make while it does not pay
        bool pays = false, probing = false;
        int64_t last_round = -2;
    };

    int steady_width(std::span<const Bid> bids);

    const bool fixed_shapes_;
    std::vector<Pace> paces_;
    std::vector<DrafterCosts> drafters_;
    int64_t round_ = 0;

    // Of this round.
    int lanes_ = 1;
    double plain_seconds_ = 0, draft_seconds_ = 0, tokens_per_second_ = 0;
    float threshold_ = 0;

    // Where shapes are fixed.
    std::vector<double> mean_gains_;  // of each node of a tree
    int width_ = 1, last_rows_ = 0, repeats_ = 0;
};

}  // namespace pydflash
