// From the evidence for each candidate token to the chance that it comes next.
//
// This is a multinomial logistic regression that learns online. Each piece of evidence is a feature with a
// factor, a candidate's odds are the product of its factors, and "none of them" has odds of 1. So evidence
// adds up, in log-odds, where sources agree.
#pragma once

#include <string>

#include "speculation/lookup/recycler.h"

namespace pydflash {

constexpr int kMaxDrafters = 2;  // beside the lookup
constexpr int kLookupSource = kMaxDrafters;

using Feature = uint16_t;

struct Candidate {
    int32_t token;
    float odds = 1;
    uint8_t sources = 0;  // a bit for each that proposes it
    uint8_t count = 0;
    std::array<Feature, 8 + 3 * kMaxDrafters> features;
};

// A streak counts the tokens in a row that a source had among its guesses, or below 0 those that it missed.
using Streak = int;

inline Streak extended(Streak streak, bool hit) {
    return hit ? std::max(streak, 0) + 1 : std::min(streak, 0) - 1;
}

// The lookup's evidence means less beside a drafter's, so it has a second set of features for that.
class LookupFeatures {
public:
    explicit LookupFeatures(bool beside_drafter);

    Feature streak(Streak streak) const;
    Feature recycled(int order, const Recycler::Entry& entry, int slot) const;
    Feature common(int rank) const;
    Feature match(const Match& longest, bool in_prompt) const;
    Feature votes(int matches, bool has_longest) const;
    Feature noise(float gumbel) const;

private:
    int first_;
};

class DrafterFeatures {
public:
    explicit DrafterFeatures(int drafter);

    Feature bias() const;
    Feature streak(Streak streak) const;
    Feature guess(float probability, int depth) const;

private:
    int first_;
};

class Calibration {
public:
    Calibration();

    void add(Candidate& candidate, Feature feature) const {
        candidate.odds *= factors_[feature];
        candidate.features[candidate.count++] = feature;
    }

    // One step of gradient descent, on the token that did come next.
    void learn(std::span<const Candidate> candidates, int32_t token);

    // The log-odds that it has now, with a line for each table of the priors.
    std::string describe() const;

private:
    std::vector<float> factors_, rates_;
};

float total_odds(std::span<const Candidate> candidates);

}  // namespace pydflash
