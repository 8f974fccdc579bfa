// A cache on the GPU for experts that lie in host memory. Before a layer's first expert matmul, the experts
// that its rows have chosen are given places, and the missing ones are fetched. So the matmuls run as for a
// model that fits, with the same bits, whatever the cache holds.
//
// While a layer runs, the experts that the next one will probably choose are prefetched. The books are on the
// device, so a round stays one CUDA graph.
#pragma once

#include "kernels/ops.h"

namespace pydflash {

// The places for experts of one shape, which several layers share. There are at least as many as one layer
// has experts. An entry is an expert of one of those layers: layer * experts + expert.
struct ExpertPool {
    int size;
    int32_t* places;   // of each entry, or -1
    uint32_t* usage;   // of each entry: how often rounds have chosen it of late
    int32_t* entries;  // of each place, or -1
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

    // Who wants the experts. A prompt chooses nearly all of them, which says little about the next rounds.
    // So it adds no usage, and its misses replace each other.
    enum Demand { kRound, kPrompt, kPrefetch };

    // The experts that are to be copied, the likeliest first, and their places.
    struct Misses {
        int32_t *count, *experts, *places;
    };

    // One of an expert's matrices.
    struct Part {
        const uint8_t* all;  // the first expert's, in host memory that the device can read
        uint8_t* cached;     // the first place's
        size_t bytes;        // a multiple of 16
    };

    ExpertPool pool;
    int experts = 0, first_entry = 0;
    Misses of_choices, of_guesses;
    int part_count = 0;
    Part parts[kMaxMatrices];

    PYDFLASH_INLINE int32_t* places() const { return pool.places + first_entry; }

    PYDFLASH_INLINE const Misses& misses(Demand demand) const {
        return demand == kPrefetch ? of_guesses : of_choices;
    }

    // Comes first, for each of the guesses. A wrong one gives its place back, and a prefetch that is still
    // under way then skips it. So it has cost only time in which PCIe had nothing else to do.
    PYDFLASH_INLINE void check_guess(int guess, const int32_t* chosen) const {
        const int expert = of_guesses.experts[guess], place = of_guesses.places[guess];
        if (chosen[expert] || place < 0 || places()[expert] != place) return;
        of_guesses.places[guess] = places()[expert] = pool.entries[place] = -1;
    }

    // Comes next, for each expert in any order, and says whether to fetch it.
    PYDFLASH_INLINE bool is_missed(int expert, bool chosen, Demand demand) const {
        uint32_t& usage = pool.usage[first_entry + expert];
        if (demand == kRound) usage += (chosen ? 1 << 20 : 0) - usage / kFadingRounds;
        return chosen && places()[expert] < 0;
    }

    // Lower offers are better, and no two are equal. A prefetch takes nothing from its own layer or from the
    // one before, which may be running. So only a prefetch can run out of offers.
    PYDFLASH_INLINE uint64_t offer(int stripe, const int32_t* chosen, Demand demand) const {
        uint64_t best = kNoOffer;
        for (int place = stripe; place < pool.size; place += kStripes) {
            const int entry = pool.entries[place], expert = entry - first_entry;
            const bool spared = demand == kPrefetch ? entry >= 0 && expert >= -experts && expert < experts
                                                    : expert >= 0 && expert < experts && chosen[expert];
            if (spared) continue;
            const uint64_t own = uint64_t{entry < 0 ? 0 : pool.usage[entry] + 1} << 32 | place;
            if (own < best) best = own;
        }
        return best;
    }

    // Gives an offered place to a missing expert. If there are fewer offers than misses, the stripes offer
    // again.
    PYDFLASH_INLINE void accept(uint64_t offer, const Misses& misses, int miss) const {
        const int place = static_cast<uint32_t>(offer), expert = misses.experts[miss];
        if (pool.entries[place] >= 0) pool.places[pool.entries[place]] = -1;
        pool.entries[place] = first_entry + expert;
        places()[expert] = misses.places[miss] = place;
    }
};

// The next layer's fetch, for the `guessed` experts that `ids` names in each row.
struct ExpertPrefetch {
    ExpertFetch fetch;
    View ids;
    int guessed;
};

}  // namespace pydflash
