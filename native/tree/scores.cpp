#include <algorithm>

#include "core/checks.h"
#include "kernels/scoring.h"
#include "pydflash/tree.h"

namespace pydflash {

TreeScores::TreeScores(int32_t anchor, int k, std::span<const int32_t> ids, std::span<const float> logits,
                       std::span<const float> pairs)
    : anchor(anchor), k(k), ids(ids.begin(), ids.end()) {
    require(k > 0 && ids.size() % k == 0 && logits.size() == ids.size() &&
                (pairs.empty() || pairs.size() == ids.size() * k),
            "ids and logits must be [positions, k], and pairs [positions, k, k]");
    positions = ids.size() / k;
    scores.resize(ids.size() * k);
    std::ranges::copy(pairs, scores.begin());
    for (size_t row = 0; row < ids.size(); row++) {
        const float* own = &logits[row / k * k];
        for (int candidate = 0; candidate < k; candidate++) scores[row * k + candidate] += own[candidate];
    }
}

void TreeScores::add_noise(uint64_t seed, float temperature, int64_t position) {
    if (!(temperature > 0)) return;
    normalized = false;
    for (int i = 0; i < positions * k; i++) {
        const int step = i / k, candidate = i % k;
        const float noise = gumbel(seed, position + 1 + step, ids[i]);
        for (int previous = 0; previous < k; previous++) {
            float& score = scores[(step * k + previous) * k + candidate];
            score = score / temperature + noise;
        }
    }
}

std::vector<TreeScores::Child> TreeScores::children(int position, int previous) const {
    const float* row = &scores[(position * k + previous) * k];
    ExpSum total;
    std::vector<Child> ranked(k);
    for (int c = 0; c < k; c++) {
        total.add(row[c]);
        ranked[c] = {bounded(row[c]), ids[position * k + c], c};
    }
    std::ranges::sort(ranked, [](const Child& a, const Child& b) {
        return a.logprob != b.logprob ? a.logprob > b.logprob : a.candidate < b.candidate;
    });
    if (!normalized) {
        const float log_sum = std::log(total.sum);
        for (Child& child : ranked) child.logprob = child.logprob - total.max - log_sum;
    }
    // A confidence head knows the best child's chance better than the softmax does. No other may outrank it.
    if (!confidence.empty()) {
        const float best = bounded(std::log(confidence[position * k + previous]));
        for (Child& child : ranked)
            child.logprob = &child == &ranked[0] ? best : std::min(child.logprob, best);
    }
    return ranked;
}

std::vector<TreeScores::Child> TreeScores::topk(std::span<const int32_t> prefix, int next_depth) const {
    const int position = in_range("next_depth", next_depth, 1, positions) - 1;
    require(std::ssize(prefix) == position, "at next_depth ", next_depth, " the prefix must have ", position,
            " tokens, not ", prefix.size());
    if (position == 0) return children(0, 0);
    const auto before = std::span(ids).subspan((position - 1) * k, k);
    const auto found = std::ranges::find(before, prefix.back());
    require(found != before.end(), "the prefix's last token ", prefix.back(), " is no candidate at depth ",
            position);
    return children(position, found - before.begin());
}

}  // namespace pydflash
