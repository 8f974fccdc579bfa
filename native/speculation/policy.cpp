#include "speculation/policy.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace pydflash {
namespace {

// The threshold is this share of a row's cost in tokens, so that `allocate` has some nodes to spare.
constexpr double kThresholdShare = 0.5;
constexpr float kLeastProbability = 0.003, kMostProbability = 0.5;

constexpr double kThroughputFade = 0.9;  // a round
constexpr double kProbeShare = 0.01;     // of the time, for a drafter that does not pay
constexpr double kSavedProbes = 5;       // so that a short run of bad luck does not stop a good drafter
constexpr double kFirstProbes = 2;
constexpr double kProbesPerPayingRound = 0.2;
constexpr int kGainSamples = 12;  // that a drafter's mean gain remembers
constexpr double kShortestTime = 1e-9;
constexpr double kSteadyMargin = 1.08;  // by which another fixed shape must be better

}  // namespace

void DrafterGain::record(double sample) {
    samples = std::min(samples + 1, kGainSamples);
    tokens += (sample - tokens) / samples;
}

Policy::Policy(CostModel cost_model, int slots, int drafters)
    : verifying(cost_model != CostModel::kByRow),
      fixed_shapes_(cost_model == CostModel::kFixedShapes),
      throughputs_(slots),
      drafters_(drafters, {verifying, kFirstProbes}) {}

void Policy::start_round(std::span<const int> slots, int most_rows) {
    slots_ = slots.size(), draft_seconds_ = 0;
    plain_seconds_ = std::max(verifying.seconds(slots_), kShortestTime);
    tokens_per_second_ = 0;
    for (int slot : slots)
        tokens_per_second_ +=
            std::max(1.0, throughputs_[slot].tokens / throughputs_[slot].passes) / plain_seconds_;

    // A row costs no less than it does on average in the step where that is least.
    double row_seconds = fixed_shapes_ ? 0 : INFINITY;  // padding takes the rows that a tree leaves
    for (int rows = slots_; rows < most_rows;) {
        rows = verifying.next_step(rows);
        row_seconds = std::min(row_seconds, (verifying.seconds(rows) - plain_seconds_) / (rows - slots_));
    }
    threshold_ = std::clamp<float>(kThresholdShare * row_seconds * tokens_per_second_, kLeastProbability,
                                   kMostProbability);
}

bool Policy::wants(int drafter, std::span<DrafterGain* const> gains) {
    DrafterCosts& own = drafters_[drafter];
    const double seconds = own.costs.seconds(gains.size());
    double tokens = 0;
    for (const DrafterGain* gain : gains) tokens += gain->samples ? gain->tokens : INFINITY;
    own.pays = tokens > seconds * tokens_per_second_;
    const double earned =
        own.pays ? kProbesPerPayingRound : kProbeShare * plain_seconds_ / std::max(seconds, kShortestTime);
    own.probes = std::min(own.probes + earned, kSavedProbes);
    own.probing = !own.pays && own.probes >= 1;
    own.probes -= own.probing;
    return own.pays || own.probing;
}

Policy::Allocation Policy::allocate(std::span<const SlotDraft> drafts) const {
    // The slots share a pass, so their nodes compete for its rows.
    Allocation best;
    std::vector<std::pair<float, int>> nodes;
    for (int draft = 0; draft < std::ssize(drafts); draft++) {
        best.sizes.push_back(drafts[draft].fixed ? drafts[draft].tree.logprobs.size() : 1);
        for (float logprob : std::span(drafts[draft].tree.logprobs).subspan(best.sizes.back()))
            nodes.emplace_back(logprob, draft);
    }
    if (drafts.size() > 1) std::ranges::sort(nodes, std::greater<>());

    const int least = std::accumulate(best.sizes.begin(), best.sizes.end(), 0);
    best.value = -tokens_per_second_ * verifying.seconds(least);
    int taken = 0;
    double tokens = 0;
    for (int count = 0; count < std::ssize(nodes);) {
        const int end = std::min<int>(verifying.next_step(least + count) - least, nodes.size());
        for (; count < end; count++) tokens += std::exp(nodes[count].first);
        const double value = tokens - tokens_per_second_ * verifying.seconds(least + count);
        if (value > best.value) best.value = value, taken = count;
    }
    for (int i = 0; i < taken; i++) best.sizes[nodes[i].second]++;
    return best;
}

// A change of shape costs several slow rounds, so the width goes by the trees of late, and not by this one.
int Policy::steady_width(std::span<const SlotDraft> drafts) {
    const int slots = std::ranges::count(drafts, false, &SlotDraft::fixed);
    if (!slots) return width_;
    int widest = 1;
    for (double& gain : mean_gains_) gain *= kThroughputFade;
    for (const SlotDraft& draft : drafts) {
        if (draft.fixed) continue;
        widest = std::max(widest, draft.width);
        mean_gains_.resize(std::max<size_t>(mean_gains_.size(), widest));
        for (size_t node = 1; node < draft.tree.logprobs.size(); node++)
            mean_gains_[node] += (1 - kThroughputFade) * std::exp(draft.tree.logprobs[node]) / slots;
    }
    // One node more than a power of two is not worth a shape of its own.
    if (widest > 16 && std::has_single_bit<unsigned>(widest - 1)) widest--;
    int best = 1;
    double best_rate = 0;
    for (int step = 1; step < 2 * widest; step *= 2) {
        const int width = std::min(step, widest);
        const double tokens = std::accumulate(mean_gains_.begin(), mean_gains_.begin() + width, 1.0);
        const double rate = tokens * (width == width_ ? kSteadyMargin : 1) /
                            (draft_seconds_ + verifying.seconds(slots_ * width));
        if (rate > best_rate) best = width, best_rate = rate;
    }
    return width_ = best;
}

std::pair<Policy::Allocation, int> Policy::choose(std::span<const SlotDraft> drafts) {
    Allocation chosen = allocate(drafts);
    int width = fixed_shapes_ ? steady_width(drafts) : 1;
    for (size_t i = 0; i < drafts.size(); i++) {
        if (drafts[i].fixed) continue;
        if (fixed_shapes_) chosen.sizes[i] = std::min<int>(width, drafts[i].tree.logprobs.size());
        width = std::max(width, chosen.sizes[i]);
    }

    const int rows =
        fixed_shapes_ ? slots_ * width : std::accumulate(chosen.sizes.begin(), chosen.sizes.end(), 0);
    const double passes = std::max(1.0, (draft_seconds_ + verifying.seconds(rows)) / plain_seconds_);
    for (size_t i = 0; i < drafts.size(); i++) {
        Throughput& throughput = throughputs_[drafts[i].slot];
        throughput = {throughput.tokens * kThroughputFade, throughput.passes * kThroughputFade + passes};
        for (float logprob : std::span(drafts[i].tree.logprobs).first(chosen.sizes[i]))
            throughput.tokens += std::exp(logprob);
    }
    return {chosen, width};
}

void Policy::record_draft(int drafter, int slots, double seconds) {
    DrafterCosts& own = drafters_[drafter];
    // After a rest, a drafter first catches up with the text, which a steady one need not.
    const double usual = own.costs.seconds(slots);
    if (own.last_round == round_ - 1 || usual == 0 || seconds < usual) own.costs.record(slots, seconds);
    own.last_round = round_;
    draft_seconds_ += own.costs.seconds(slots);
}

// ggml captures a CUDA graph on a shape's second run, so only the third is at full speed.
void Policy::record_round(int rows, std::optional<double> seconds) {
    repeats_ = rows == last_rows_ ? std::min(repeats_ + 1, 2) : 0;
    last_rows_ = rows;
    const bool was_busy = seconds && (!fixed_shapes_ || repeats_ == 2) && verifying.record(rows, *seconds);
    if (was_busy) {  // The drafters' timings are then too slow as well, and only a probe corrects them.
        for (DrafterCosts& own : drafters_) own.probes = std::max(own.probes, kFirstProbes);
    }
    round_++;
}

}  // namespace pydflash
