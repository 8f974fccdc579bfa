// A cache on the GPU for experts that lie in host memory. Before a layer's first expert matmul, the experts
// that its rows have chosen are given places, and the missing ones are fetched. So the matmuls run as for a
// model that fits, with the same bits, whatever the cache holds.
//
// The books are on the device, so a round stays one CUDA graph.
#pragma once

#include "kernels/views.h"

namespace pydflash {

// The places for experts of one shape, which several layers share. There are at least as many as one layer
// has experts. An entry is an expert of one of those layers: layer * experts + expert.
struct ExpertPool {
    int size;
    int32_t* places;   // of each entry, or -1
    uint32_t* usage;   // of each entry: how often rounds have chosen it of late
    int32_t* entries;  // of each place, or -1
    int32_t* missing;  // the present layer's experts that are to be fetched
    int32_t* misses;   // their number
};

// The experts that are used least give up their places. Their age would be a poor guide: the layers take
// turns, so the oldest expert is often the next one that is needed.
struct ExpertFetch {
    static constexpr int kMaxMatrices = 4;

    // A layer's usage falls by one part in so many with each round, so the cache follows a new text.
    static constexpr int kFadingRounds = 32;

    // So many threads look for places. Each has a stripe of the pool, and offers the best place in that.
    static constexpr int kStripes = 256;
    static constexpr uint64_t kNoOffer = UINT64_MAX;

    // One of an expert's matrices.
    struct Part {
        const uint8_t* all;  // the first expert's, in host memory that the device can read
        uint8_t* cached;     // the first place's
        size_t bytes;        // a multiple of 16
    };

    ExpertPool pool;
    int experts = 0, first_entry = 0;
    int part_count = 0;
    Part parts[kMaxMatrices];

    PYDFLASH_INLINE int32_t* places() const { return pool.places + first_entry; }

    // Comes first, for each expert in any order, and says whether to fetch it. A prompt chooses nearly all
    // experts, which says little about the next rounds. So it adds no usage, and its misses replace each
    // other.
    PYDFLASH_INLINE bool is_missed(int expert, bool chosen, bool for_prompt) const {
        uint32_t& usage = pool.usage[first_entry + expert];
        if (!for_prompt) usage += (chosen ? 1 << 20 : 0) - usage / kFadingRounds;
        return chosen && places()[expert] < 0;
    }

    // Lower offers are better, and no two are equal.
    PYDFLASH_INLINE uint64_t offer(int stripe, const uint8_t* chosen) const {
        uint64_t best = kNoOffer;
        for (int place = stripe; place < pool.size; place += kStripes) {
            const int entry = pool.entries[place], expert = entry - first_entry;
            if (expert >= 0 && expert < experts && chosen[expert]) continue;
            const uint64_t own = uint64_t{entry < 0 ? 0 : pool.usage[entry] + 1} << 32 | place;
            if (own < best) best = own;
        }
        return best;
    }

    // Gives an offered place to a missing expert. If there are fewer offers than misses, the stripes offer
    // again.
    PYDFLASH_INLINE void accept(uint64_t offer, int expert) const {
        const int place = static_cast<uint32_t>(offer);
        if (pool.entries[place] >= 0) pool.places[pool.entries[place]] = -1;
        pool.entries[place] = first_entry + expert;
        places()[expert] = place;
    }
};

}  // namespace pydflash
