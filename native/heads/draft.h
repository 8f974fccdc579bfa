// From a head's results for a whole batch to each sequence's TreeScores.
#pragma once

#include "pydflash/head.h"

namespace pydflash {

constexpr int kDraftCandidates = 16;  // at each position, for heads that bring no K of their own

// The top K of each sequence and position, copied to the host: ids, logits, and the scores of pairs of them.
struct HostCandidates {
    int sequences, positions, k;
    std::vector<int32_t> ids;
    std::vector<float> logits, pairs;

    HostCandidates(int sequences, int positions, int k, bool with_pairs)
        : sequences(sequences),
          positions(positions),
          k(k),
          ids(sequences * positions * k),
          logits(ids.size()),
          pairs(with_pairs ? ids.size() * k : 0) {}

    Array id_array() const { return Array::of(ids.data(), {sequences, positions, k}); }
    Array logit_array() const { return Array::of(logits.data(), {sequences, positions, k}); }
    Array pair_array() const { return Array::of(pairs.data(), {sequences, positions, k, k}); }

    template <class Token>
    std::vector<TreeScores> scores(const std::vector<Token>& anchors) const {
        std::vector<TreeScores> all;
        for (int sequence = 0; sequence < sequences; sequence++)
            all.emplace_back(anchors[sequence], k, part(ids, sequence), part(logits, sequence),
                             part(pairs, sequence));
        return all;
    }

private:
    template <class T>
    std::span<const T> part(const std::vector<T>& values, int sequence) const {
        return std::span(values).subspan(sequence * (values.size() / sequences), values.size() / sequences);
    }
};

// Adds the Gumbel noise that the target's sampler will use, so that a sampled draft makes the same picks.
inline std::vector<TreeScores> with_noise(std::vector<TreeScores> all, const DraftBatch& batch) {
    for (size_t i = 0; i < all.size(); i++)
        all[i].add_noise(batch.seeds[i], batch.temperatures[i], batch.anchor_positions[i]);
    return all;
}

// The position in the text of each drafted token, [sequences, positions].
inline std::vector<int64_t> drafted_positions(const DraftBatch& batch) {
    std::vector<int64_t> positions;
    for (int64_t anchor : batch.anchor_positions) {
        for (int i = 1; i <= batch.positions; i++) positions.push_back(anchor + i);
    }
    return positions;
}

template <class T>
Array array_of(const std::vector<T>& values) {
    return Array::of(values.data(), {static_cast<int64_t>(values.size())});
}

}  // namespace pydflash
