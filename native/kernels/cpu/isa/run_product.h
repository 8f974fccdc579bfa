// The arithmetic of every quantised matmul: 32 decoded columns times 32 activations that are rounded to
// bytes.
//
// The products of a group are summed as integers, which is exact. An output then takes its runs in order,
// each with the float operations in add_runs(). So its bits do not depend on how many rows or tiles are
// multiplied at once.
#pragma once

#include "kernels/cpu/quants/decoder.h"

namespace pydflash::PYDFLASH_ISA {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

// The sums of neighbouring products of unsigned codes and signed bytes.
PYDFLASH_INLINE Shorts pair_products(Bits codes, Words bytes) {
#if defined(__AVX512F__)
    return Shorts(_mm512_maddubs_epi16(__m512i(codes), __m512i(bytes)));
#elif defined(__AVX2__)
    return Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(bytes)));
#else
    return Shorts(codes & 0x00ff00ff) * (Shorts(bytes) << 8 >> 8) +
           Shorts(codes >> 8 & 0x00ff00ff) * (Shorts(bytes) >> 8);
#endif
}

// The same for signed codes, whose signs move to the bytes.
PYDFLASH_INLINE Shorts signed_pair_products(Bits codes, Words bytes) {
#if defined(__AVX512F__)
    const __m512i all = __m512i(bytes);
    return pair_products(
        Bits(_mm512_abs_epi8(__m512i(codes))),
        Words(_mm512_mask_sub_epi8(all, _mm512_movepi8_mask(__m512i(codes)), __m512i{}, all)));
#elif defined(__AVX2__)
    return pair_products(Bits(_mm256_abs_epi8(__m256i(codes))),
                         Words(_mm256_sign_epi8(__m256i(bytes), __m256i(codes))));
#else
    return (Shorts(codes) << 8 >> 8) * (Shorts(bytes) << 8 >> 8) +
           (Shorts(codes) >> 8) * (Shorts(bytes) >> 8);
#endif
}

PYDFLASH_INLINE Words pair_sums(Shorts pairs) {
#if defined(__AVX512F__)
    return Words(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
    return Words(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
#else
    return (Words(pairs) << 16 >> 16) + (Words(pairs) >> 16);
#endif
}

// Keeps the compiler from regrouping a chain of additions, for which it would run out of registers.
template <class Vector>
PYDFLASH_INLINE void pin([[maybe_unused]] Vector& sum) {
#ifdef __x86_64__
    asm("" : "+v"(sum));
#endif
}

// The integer sum of one group's products, for each row of a tile.
template <Coding kCoding>
struct GroupSum {
    Words sum;
    Shorts pairs{};

    // Adds word j of the group.
    PYDFLASH_INLINE void add([[maybe_unused]] int j, Bits codes, Words bytes) {
#if defined(__AVX512VNNI__)
        sum = Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(bytes)));
#elif defined(__AVXVNNI__)
        sum = Words(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes), __m256i(bytes)));
#else
        // Sums stay in 16 bits for as long as they cannot overflow.
        constexpr int kFit = kCoding.is_signed() ? 1 : 128 / (kCoding.largest + 1);
        const Shorts more =
            kCoding.is_signed() ? signed_pair_products(codes, bytes) : pair_products(codes, bytes);
        pairs = j % kFit ? pairs + more : more;
        pin(pairs);
        if ((j + 1) % kFit && j + 1 < kCoding.group / 4) return;
        sum += pair_sums(pairs);
        pin(sum);
#endif
    }
};

// Adds the product of runs[t] and x[i] to totals[i][t].
template <Coding kCoding, int kTiles, int kInputs>
PYDFLASH_INLINE void add_runs(const Run* runs, const ByteRun* const* x, Floats (*totals)[kTiles]) {
    constexpr int kGroups = 32 / kCoding.group, kWords = kCoding.group / 4;
    constexpr bool kMinimum = kCoding.zero == Coding::kHasMinimum;
    Floats scaled[kInputs][kTiles];
#pragma GCC unroll 2
    for (int group = 0; group < kGroups; group++) {
        GroupSum<kCoding> sums[kInputs][kTiles];
#pragma GCC unroll 8
        for (int i = 0; i < kInputs; i++) {
            const Words negated =
                (kGroups == 1 ? x[i]->negated_sum : x[i]->negated_half_sums[group]) + Words{};
#pragma GCC unroll 4
            for (int t = 0; t < kTiles; t++)
                sums[i][t].sum = kMinimum || kCoding.is_signed() ? Words{} : negated * kCoding.zero;
        }
#pragma GCC unroll 8
        for (int j = 0; j < kWords; j++) {
            const int word = group * kWords + j;
#pragma GCC unroll 8
            for (int i = 0; i < kInputs; i++) {
                const Words bytes = load<int32_t>(x[i]->values + 4 * word) + Words{};
#pragma GCC unroll 4
                for (int t = 0; t < kTiles; t++) sums[i][t].add(j, runs[t].codes[word], bytes);
            }
        }
#pragma GCC unroll 8
        for (int i = 0; i < kInputs; i++) {
#pragma GCC unroll 4
            for (int t = 0; t < kTiles; t++) {
                const Floats sum = to_floats(sums[i][t].sum), scale = runs[t].scales[group];
                Floats& value = scaled[i][t];
                value = group ? fma(sum, scale, value) : sum * scale;
                if constexpr (kMinimum) {
                    const float inputs = kGroups == 1 ? x[i]->sum : x[i]->half_sums[group];
                    totals[i][t] = fma(runs[t].minimums[group], splat(inputs), totals[i][t]);
                }
                if (group == kGroups - 1) totals[i][t] = fma(value, splat(x[i]->scale), totals[i][t]);
            }
        }
    }
}

}  // namespace pydflash::PYDFLASH_ISA
