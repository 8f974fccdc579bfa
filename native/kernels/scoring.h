// How logits are ranked, capped, summed and sampled. Every device compiles these same lines.
#pragma once

#include <cmath>
#include <cstring>

#include "kernels/views.h"

namespace pydflash {

// A value and its id in one integer. The larger key wins, so ties go to the lower id. NaN ranks as -infinity,
// and 0 is below every key.
using Key = unsigned long long;

PYDFLASH_INLINE Key make_key(float value, int id) {
    value = value != value ? -INFINITY : value + 0.0f;  // the sum turns -0 into +0
    uint32_t bits;
    memcpy(&bits, &value, 4);
    bits ^= bits >> 31 ? 0xffffffffu : 0x80000000u;
    return static_cast<Key>(bits) << 32 | ~static_cast<uint32_t>(id);
}

PYDFLASH_INLINE int key_id(Key key) {
    return static_cast<int>(~static_cast<uint32_t>(key));
}

PYDFLASH_INLINE float key_value(Key key) {
    uint32_t bits = static_cast<uint32_t>(key >> 32);
    bits ^= bits >> 31 ? 0x80000000u : 0xffffffffu;
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

struct Transform {
    float multiplier = 1;
    float cap = 0;  // 0: none

    PYDFLASH_INLINE float capped(float x) const { return cap > 0 ? cap * tanhf(x / cap) : x; }
};

// Keeps infinities and NaN out of sums of exponentials.
constexpr float kHuge = 1e30f;

PYDFLASH_INLINE float bounded(float x) {
    return x > -kHuge ? (x < kHuge ? x : kHuge) : -kHuge;
}

// A sum of exponentials, held as sum * exp(max).
struct ExpSum {
    float max = -kHuge;
    float sum = 0;

    PYDFLASH_INLINE void add(ExpSum other) {
        const float top = fmaxf(max, other.max);
        sum = sum * expf(max - top) + other.sum * expf(other.max - top);
        max = top;
    }

    PYDFLASH_INLINE void add(float x) { add({bounded(x), 1}); }

    PYDFLASH_INLINE void remove(float x) { sum = fmaxf(0, sum - expf(fminf(0, bounded(x) - max))); }

    PYDFLASH_INLINE float log() const { return max + logf(sum); }
};

// MurmurHash3_x86_32 of (seed, position, token), turned into Gumbel noise.
PYDFLASH_INLINE float gumbel(uint64_t seed, uint32_t position, uint32_t token) {
    const uint32_t words[4] = {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32), position,
                               token};
    uint32_t h = 0;
    for (uint32_t word : words) {
        word *= 0xcc9e2d51u;
        h ^= (word << 15 | word >> 17) * 0x1b873593u;
        h = (h << 13 | h >> 19) * 5 + 0xe6546b64u;
    }
    h ^= sizeof(words);
    h = (h ^ h >> 16) * 0x85ebca6bu;
    h = (h ^ h >> 13) * 0xc2b2ae35u;
    h ^= h >> 16;
    return -logf(-logf((static_cast<float>(h >> 9) + 0.5f) * 0x1p-23f));
}

// One pick: the token with the largest rank() is a sample at this temperature, or the best at 0.
struct Draw {
    uint64_t seed = 0;
    float temperature = 0;
    uint32_t position = 0;

    PYDFLASH_INLINE float rank(float logit, int token) const {
        return temperature > 0 ? logit / temperature + gumbel(seed, position, token) : logit;
    }
};

// Where each row finds its draw.
struct Sampling {
    const float* temperatures = nullptr;  // by slot; none: greedy
    Ints seeds;                           // by slot
    Ints positions;                       // by row
    Ints slots;                           // by row; none: each slot has the next rows_per_slot rows
    int rows_per_slot = 1;
    int slot_count = INT32_MAX;  // a slot outside 0..slot_count marks padding
    bool anchored = false;       // positions are by slot instead, and its rows follow that position

    PYDFLASH_INLINE int slot(int row) const {
        const int64_t slot = slots ? slots[row] : row / rows_per_slot;
        return slot >= 0 && slot < slot_count ? static_cast<int>(slot) : -1;
    }

    PYDFLASH_INLINE Draw draw(int row) const {
        const int s = slot(row);
        if (!temperatures || s < 0) return {};
        const uint32_t position = anchored ? static_cast<uint32_t>(positions[s]) + 1 + row % rows_per_slot
                                           : static_cast<uint32_t>(positions[row]);
        return {static_cast<uint64_t>(seeds[s]), temperatures[s], position};
    }
};

// From a head's row number to a token id: through a table, or by a shard's offset.
struct IdMap {
    const int32_t* table = nullptr;
    int offset = 0;

    PYDFLASH_INLINE int operator()(int row) const { return table ? table[row] : row + offset; }
};

}  // namespace pydflash
