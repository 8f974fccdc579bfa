// The policy of `auto`: it drafts and verifies whatever brings more tokens than its time would bring at the
// present throughput.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "llama/cost_model.h"
#include "llama/draft.h"
#include "speculation/costs.h"

namespace pydflash {

// The tokens a round that a drafter adds to what the other sources bring, net of the rows that they take.
struct DrafterGain {
    double tokens = 0;
    int samples = 0;

    void record(double sample);
};

class Policy {
public:
    struct Allocation {
        std::vector<int> sizes;  // nodes of each draft to verify
        double value;            // the tokens that they promise, less those that their time is worth
    };

    Policy(CostModel cost_model, int slots, int drafters);

    void start_request(int slot) { throughputs_[slot] = {}; }
    void start_round(std::span<const int> slots, int most_rows);

    // A node less probable than this cannot pay for its row.
    float threshold() const { return threshold_; }

    double tokens_per_second() const { return tokens_per_second_; }

    // Whether a drafter should run for the slots that have these gains. One that does not pay gets a small
    // share of the time, which shows when it would again.
    bool wants(int drafter, std::span<DrafterGain* const> gains);
    bool paid(int drafter) const { return drafters_[drafter].pays; }  // when `wants` was last asked
    bool wants_gain(int drafter) const { return drafters_[drafter].probing || round_ % kRoundsPerGain == 0; }

    // Unless a draft is fixed, its nodes come from the most to the least probable.
    Allocation allocate(std::span<const SlotDraft> drafts) const;

    // The same, as the round's choice. Also gives the width that a pass of the fallback pads these slots to.
    std::pair<Allocation, int> choose(std::span<const SlotDraft> drafts);

    void record_draft(int drafter, int slots, double seconds);
    void record_round(int rows, std::optional<double> seconds);  // none if they say nothing about its rows

    Costs verifying;

private:
    static constexpr int kRoundsPerGain = 4;  // measuring one costs a second merge

    // A request's recent tokens, and their time in plain passes.
    struct Throughput {
        double tokens = 1, passes = 1;
    };

    struct DrafterCosts {
        Costs costs;
        double probes;  // that it may still make while it does not pay
        bool pays = false, probing = false;
        int64_t last_round = -2;
    };

    int steady_width(std::span<const SlotDraft> drafts);

    const bool fixed_shapes_;
    std::vector<Throughput> throughputs_;
    std::vector<DrafterCosts> drafters_;
    int64_t round_ = 0;

    // Of this round.
    int slots_ = 1;
    double plain_seconds_ = 0, draft_seconds_ = 0, tokens_per_second_ = 0;
    float threshold_ = 0;

    // Where shapes are fixed.
    std::vector<double> mean_gains_;  // of each node of a tree
    int width_ = 1, last_rows_ = 0, repeats_ = 0;
};

}  // namespace pydflash
