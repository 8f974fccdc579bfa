// How wide to draft: the width that gives the most tokens a second, by what this machine and drafter have
// shown.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "target/pricing.h"

namespace pydflash {

// Seconds for a pass, by its size.
class Costs {
public:
    // Sizes that have not run for long are forgotten, and so get measured again.
    void record(int size, double seconds, int64_t round);

    // Between two measured sizes the cost is interpolated, and outside them it is unknown.
    std::optional<double> known(int size) const;

    // A guess on the cheap side, which makes an unmeasured size worth a try.
    double hopeful(int size) const;

private:
    struct Entry {
        double seconds = 0;
        int samples = 0;
        int64_t round = 0;
    };

    std::map<int, Entry> entries_;
};

class Policy {
public:
    struct Choice {
        int width = 1;  // rows for each lane, the anchor's included
        bool draft =
            false;          // at width 1, a draft is a probe: it is scored against the text, but not verified
        float min_logprob;  // nodes less probable than this cost more than they bring
    };

    explicit Policy(Pricing pricing)
        : on_gpu_(pricing != Pricing::kByRow), fixed_shapes_(pricing == Pricing::kFixedShapes) {}

    Choice choose(int lanes, int max_width);

    void record_draft(int lanes, double seconds);
    void record_round(int rows, double seconds);

    // The nodes of a draft, in its builder's order, that the text went on to follow.
    void record_outcome(const std::vector<int>& followed);

private:
    double tokens_a_round(int width) const;
    bool settled(int& last_size, int& repeats, int size) const;

    const bool on_gpu_, fixed_shapes_;
    Costs verifying_, drafting_;
    int64_t round_ = 0, last_draft_ = 0, outcomes_ = 0;
    int width_ = 0;  // the last choice; 0 during the opening rounds
    int last_rows_ = 0, row_repeats_ = 0, last_lanes_ = 0, lane_repeats_ = 0;

    // How often the text followed each node, and how many drafts that is of. Both fade.
    std::vector<double> followed_;
    double drafts_ = 0;
};

}  // namespace pydflash
