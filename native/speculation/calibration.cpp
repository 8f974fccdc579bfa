#include "speculation/calibration.h"

#include <algorithm>
#include <bit>

#include "core/checks.h"

namespace pydflash {
namespace {

// Each feature is a bucket of some quantity. These are the buckets' lower bounds, after the first's.
constexpr int kStreakBounds[] = {-11, -5, -3, -2, -1, 1, 4, 8, 16, 32};
constexpr int kLengthBounds[] = {1, 2, 3, 4, 6, 8, 12, 20, 40, 80};
constexpr float kNoiseBounds[] = {-0.7, 0, 0.7, 1.4, 2.2, 3.2};
constexpr float kGuessBounds[] = {0.01, 0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98};
constexpr int kLeastShare = 512, kLargeShareBounds[] = {44001, 55001};  // of 65,535
constexpr int kSettledMatch = 20;  // after so many tokens, it no longer matters that a match resumed

template <class T, size_t N>
int bucket(const T (&bounds)[N], T value) {
    return std::ranges::count_if(bounds, [&](T bound) { return value >= bound; });
}

// The log-odds that learning starts from. They are smoothed from where it settles on greedy answers of
// SmolLM2-135M, which benchmarks/priors.py prints. Those for noise, common tokens and long runs of misses are
// guesses.
struct LookupPrior {
    float streak[11];
    float recycled[Recycler::kOrders][2][10];  // by context, by whether it has several rows, and by share
    float match[3][11];                        // in the answer, in the prompt, or resuming; by length
    float votes[2][4];                         // by whether the longest match is among them, and by number
    float noise[7];
    float common[CommonTokens::kTokens];  // by rank
};

struct DrafterPrior {
    float bias;
    float streak[11];
    float guess[3][9];  // at depth 1, 2 or 3, and deeper; by probability
};

constexpr LookupPrior kLookupAlone = {
    .streak = {-4.8, -3.6, -3.2, -3.0, -3.0, -2.7, -2.6, -2.2, -2.2, -2.1, -1.7},
    .recycled = {{{-1.4, -1.2, -0.7, -0.3, 0.1, 0.5, 0.7, 0.9, 1.1, 1.5},
                  {-0.7, -0.2, 0.1, 0.2, 0.5, 1.1, 1.6, 2.0, 2.3, 2.6}},
                 {{0.1, 0.2, 0.5, 0.8, 0.9, 1.1, 1.1, 1.1, 1.2, 1.8},
                  {-0.2, -0.1, 0.3, 0.7, 0.8, 1.1, 1.2, 1.3, 1.8, 2.5}},
                 {{-0.2, 0.4, 0.6, 1.0, 1.0, 1.1, 1.1, 1.3, 1.3, 1.3},
                  {-0.3, 0.3, 0.7, 0.8, 1.0, 1.1, 1.1, 1.2, 2.0, 2.2}}},
    .match = {{0.0, 0.1, 0.1, 0.1, 0.1, 0.8, 2.2, 2.6, 3.2, 4.1, 4.5},
              {0.0, 0.4, 1.6, 1.9, 2.7, 3.1, 3.8, 4.2, 4.9, 5.1, 5.1},
              {-0.8, 0.6, 1.6, 1.9, 2.5, 2.9, 3.4, 3.6, 3.6, 3.6, 3.6}},
    .votes = {{0.2, 0.2, 0.2, 0.4}, {0.5, 0.5, 0.5, 0.6}},
    .noise = {-1.2, -0.7, -0.3, 0.1, 0.6, 1.1, 1.7},
    .common = {0.3, 0.0, -0.2, -0.4, -0.5, -0.6, -0.6, -0.6}};

constexpr LookupPrior kLookupBesideDrafter = {
    .streak = {0.0, 0.0, 0.2, 0.2, 0.4, 0.7, 0.9, 0.9, 0.9, 0.9, 0.9},
    .recycled = {{{0.0, 0.0, 0.0, 0.0, 0.2, 0.2, 0.3, 0.5, 0.5, 0.8},
                  {-0.2, 0.0, 0.1, 0.2, 0.6, 0.8, 1.2, 1.2, 1.2, 1.2}},
                 {{0.0, 0.0, 0.0, 0.0, 0.1, 0.1, 0.4, 0.9, 1.0, 1.0},
                  {-0.1, -0.1, 0.1, 0.1, 0.2, 0.6, 0.6, 0.6, 0.8, 1.1}},
                 {{0.0, 0.1, 0.1, 0.1, 0.2, 0.3, 0.3, 0.4, 0.4, 0.4},
                  {-0.1, 0.0, 0.2, 0.2, 0.2, 0.2, 0.2, 0.4, 0.4, 0.6}}},
    .match = {{0.0, -0.1, 0.0, 0.0, 0.1, 1.0, 1.4, 1.7, 2.0, 2.5, 3.0},
              {0.0, 0.3, 0.5, 0.9, 1.0, 1.3, 1.7, 2.1, 2.7, 3.0, 3.2},
              {-0.1, 0.2, 0.5, 0.8, 0.9, 1.1, 1.6, 1.9, 1.9, 1.9, 1.9}},
    .votes = {{0.0, 0.0, 0.0, 0.0}, {0.2, 0.2, 0.2, 0.2}},
    .noise = {}};  // the drafter's probabilities have the noise in them

constexpr DrafterPrior kDrafter = {.bias = -0.7,
                                   .streak = {-5.2, -4.4, -2.8, -1.5, -0.5, 0.0, 0.0, 0.0, 0.2, 0.8, 1.9},
                                   .guess = {{0.0, 0.0, 0.2, 0.2, 0.1, 0.1, 0.1, 0.3, 0.8},
                                             {0.0, 0.0, 0.0, -0.2, -0.5, -0.6, -0.3, -0.1, 0.5},
                                             {0.0, 0.0, 0.0, -0.4, -0.6, -0.5, -0.4, -0.2, 0.5}}};

constexpr int kLookupFeatures = sizeof(LookupPrior) / sizeof(float);
constexpr int kDrafterFeatures = sizeof(DrafterPrior) / sizeof(float);
#define PLACE(Prior, member) (first_ + offsetof(Prior, member) / sizeof(float))

constexpr float kRate = 0.03;
constexpr float kBiasRate = 0.1;  // a drafter may be far better or worse than it claims
constexpr float kMaxFactor = 1e3;

}  // namespace

LookupFeatures::LookupFeatures(bool beside_drafter) : first_(beside_drafter * kLookupFeatures) {}

Feature LookupFeatures::streak(Streak streak) const {
    return PLACE(LookupPrior, streak) + bucket(kStreakBounds, streak);
}

// Shares go by powers of two, and more finely above one half.
Feature LookupFeatures::recycled(int order, const Recycler::Entry& entry, int slot) const {
    const uint16_t share = entry.shares[slot];
    const int size = std::bit_width<unsigned>(share / kLeastShare) + bucket(kLargeShareBounds, int{share});
    return PLACE(LookupPrior, recycled) + (order * 2 + (entry.rows > 1)) * 10 + size;
}

Feature LookupFeatures::common(int rank) const {
    return PLACE(LookupPrior, common) + rank;
}

Feature LookupFeatures::match(const Match& longest, bool in_prompt) const {
    const int kind = longest.resumes && longest.length < kSettledMatch ? 2 : in_prompt;
    return PLACE(LookupPrior, match) + kind * 11 + bucket(kLengthBounds, longest.length);
}

Feature LookupFeatures::votes(int matches, bool has_longest) const {
    return PLACE(LookupPrior, votes) + has_longest * 4 + std::min(matches, 4) - 1;
}

Feature LookupFeatures::noise(float gumbel) const {
    return PLACE(LookupPrior, noise) + bucket(kNoiseBounds, gumbel);
}

DrafterFeatures::DrafterFeatures(int drafter) : first_(2 * kLookupFeatures + drafter * kDrafterFeatures) {}

Feature DrafterFeatures::bias() const {
    return PLACE(DrafterPrior, bias);
}

Feature DrafterFeatures::streak(Streak streak) const {
    return PLACE(DrafterPrior, streak) + bucket(kStreakBounds, streak);
}

Feature DrafterFeatures::guess(float probability, int depth) const {
    return PLACE(DrafterPrior, guess) + ((depth > 1) + (depth > 3)) * 9 + bucket(kGuessBounds, probability);
}

Calibration::Calibration() {
    const auto append = [&]<class Prior>(const Prior& prior) {
        for (float weight : std::bit_cast<std::array<float, sizeof(Prior) / sizeof(float)>>(prior))
            factors_.push_back(std::exp(weight));
    };
    append(kLookupAlone), append(kLookupBesideDrafter);
    for (int drafter = 0; drafter < kMaxDrafters; drafter++) append(kDrafter);
    rates_.assign(factors_.size(), kRate);
    for (int drafter = 0; drafter < kMaxDrafters; drafter++)
        rates_[DrafterFeatures(drafter).bias()] = kBiasRate;
}

void Calibration::learn(std::span<const Candidate> candidates, int32_t token) {
    const float total = total_odds(candidates);
    for (const Candidate& candidate : candidates) {
        const float error = (candidate.token == token) - candidate.odds / total;
        for (Feature feature : std::span(candidate.features).first(candidate.count)) {
            const float step = rates_[feature] * error;  // small enough for two terms of exp()
            factors_[feature] =
                std::clamp(factors_[feature] * (1 + step + step * step / 2), 1 / kMaxFactor, kMaxFactor);
        }
    }
}

std::string Calibration::describe() const {
    std::string text;
    const auto add_line = [&](const char* prior, const char* member, int first, size_t bytes) {
        text += concat(prior, ".", member);
        for (float factor : std::span(factors_).subspan(first, bytes / sizeof(float)))
            text += concat(" ", std::log(factor));
        text += "\n";
    };
#define LINE(Prior, member) add_line(name, #member, PLACE(Prior, member), sizeof(Prior::member))
    int first_ = 0;
    for (const char* name : {"kLookupAlone", "kLookupBesideDrafter"}) {
        LINE(LookupPrior, streak);
        LINE(LookupPrior, recycled);
        LINE(LookupPrior, match);
        LINE(LookupPrior, votes);
        LINE(LookupPrior, noise);
        LINE(LookupPrior, common);
        first_ += kLookupFeatures;
    }
    const char* name = "kDrafter";
    LINE(DrafterPrior, bias);
    LINE(DrafterPrior, streak);
    LINE(DrafterPrior, guess);
#undef LINE
    return text;
}

float total_odds(std::span<const Candidate> candidates) {
    float total = 1;
    for (const Candidate& candidate : candidates) total += candidate.odds;
    return total;
}

}  // namespace pydflash
