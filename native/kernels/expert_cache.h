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
    struct Counters {
        int32_t filled;  // the places after these have never been used
        int32_t hand;    // the next place that may be given up
        int32_t misses;  // of the present layer
    };

    int size;
    int32_t* places;   // of each entry, or -1
    int32_t* entries;  // of each place
    int32_t* credits;  // of each place: how often the hand will pass it by
    int32_t* missing;  // the present layer's experts that are to be fetched
    Counters* counters;
};

struct ExpertFetch {
    static constexpr int kMaxMatrices = 4;

    // An expert that is chosen gains a credit. With more, the cache would be slow to follow a new text.
    static constexpr int kMaxCredits = 7;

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

    // Comes once for each chosen expert, in any order. False if it is missing.
    PYDFLASH_INLINE bool note_choice(int expert, bool for_prompt) const {
        const int place = places()[expert];
        if (place >= 0 && !for_prompt && pool.credits[place] < kMaxCredits) pool.credits[place]++;
        return place >= 0;
    }

    // Then one thread gives the missing ones places, by the CLOCK algorithm with counts. A prompt chooses
    // nearly all experts, which says little about the next rounds. So its misses take turns in the pool's
    // first places.
    PYDFLASH_INLINE void place_misses(const uint8_t* chosen, bool for_prompt) const {
        ExpertPool::Counters counters = *pool.counters;
        const auto is_needed = [&](int place) {
            const unsigned expert = pool.entries[place] - first_entry;
            return expert < static_cast<unsigned>(experts) && chosen[expert];
        };
        counters.misses = 0;
        for (int expert = 0, next_for_prompt = 0; expert < experts; expert++) {
            if (chosen[expert] != kMissing) continue;
            int place = counters.filled;
            if (place < pool.size) {
                counters.filled++;
            } else {
                do {
                    place = for_prompt ? next_for_prompt++ : counters.hand;
                    if (!for_prompt) counters.hand = place + 1 < pool.size ? place + 1 : 0;
                } while (is_needed(place) || (!for_prompt && pool.credits[place]-- > 0));
                pool.places[pool.entries[place]] = -1;
            }
            pool.entries[place] = first_entry + expert;
            pool.credits[place] = 0;
            places()[expert] = place;
            pool.missing[counters.misses++] = expert;
        }
        *pool.counters = counters;
    }

    // The values of `chosen`.
    enum : uint8_t { kNotChosen, kCached, kMissing };
};

}  // namespace pydflash
