// What dense and sparse attention share: tiles of keys, and an online softmax over them.
#pragma once

#include "kernels/cpu/isa/vectors.h"
#include "kernels/functions.h"

namespace pydflash::PYDFLASH_ISA {

// A tile's keys or values as floats, each padded with zeros to whole vectors.
struct Side {
    const Matrix& cache;
    int padded;
    size_t head_offset;
    float* floats;

    Side(const Matrix& cache, int head, float* scratch)
        : cache(cache),
          padded(GGML_PAD(cache.cols, kLanes)),
          head_offset(head * ggml_row_size(cache.type, cache.cols)),
          floats(scratch) {
        __builtin_memset(floats, 0, kKeyTile * padded * sizeof(float));
    }

    void read(int place, int cell) const {
        widen(cache.row(cell) + head_offset, cache.type, cache.cols, floats + place * padded);
    }

    void prefetch(int cell, size_t bytes) const {
        for (size_t line = 0; line < bytes; line += 64)
            __builtin_prefetch(cache.row(cell) + head_offset + line);
    }
};

PYDFLASH_INLINE Floats scores_of(const float* query, const float* keys, int width) {
    Floats sums[kLanes] = {};
    for (int at = 0; at < width; at += kLanes) {
#pragma GCC unroll 16
        for (int key = 0; key < kLanes; key++)
            sums[key] = fma(load(query + at), load(keys + key * width + at), sums[key]);
    }
    return totals(sums);
}

// sum = sum * fade + the weighted values begin..end, for kCount vectors from column `at` on.
template <int kCount>
PYDFLASH_INLINE void add_values(float* sum, int at, float fade, const float* weights, const Side& values,
                                int begin, int end) {
    Floats sums[kCount];
#pragma GCC unroll 4
    for (int i = 0; i < kCount; i++) sums[i] = load(sum + at + i * kLanes) * fade;
    for (int key = begin; key < end; key++) {
#pragma GCC unroll 4
        for (int i = 0; i < kCount; i++)
            sums[i] = fma(splat(weights[key]), load(values.floats + key * values.padded + at + i * kLanes),
                          sums[i]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < kCount; i++) store(sum + at + i * kLanes, sums[i]);
}

// One query's running softmax. Scores are in log2 units.
struct Softmax {
    float top = -1e30f;
    Floats weight_sums{};

    // The query lies `distance` positions after the tile's first key.
    PYDFLASH_INLINE void add_tile(const float* query, const Side& keys, const Side& values, int begin,
                                  int end, float soft_cap, float slope, int distance, float* sum) {
        float weights[kKeyTile];
        for (int i = 0; i < kKeyTile; i += kLanes)
            store(weights + i, scores_of(query, keys.floats + i * keys.padded, keys.padded));
        for (int i = 0; i < kKeyTile && soft_cap; i++)
            weights[i] = kLog2E * soft_cap * hyperbolic_tangent(weights[i]);
        for (int i = 0; i < kKeyTile && slope; i++) weights[i] -= kLog2E * slope * (distance - i);
        Floats tops = splat(top);
        for (int i = 0; i < kKeyTile; i += kLanes) {
            const Floats seen =
                counting(i) >= begin && counting(i) < end ? load(weights + i) : splat(-INFINITY);
            store(weights + i, seen);
            tops = max(tops, seen);
        }
        const float new_top = largest(tops), fade = new_top == top ? 1 : power_of_two(top - new_top);
        top = new_top;
#pragma omp simd
        for (int i = 0; i < kKeyTile; i++) weights[i] = power_of_two(weights[i] - new_top);
        weight_sums *= fade;
        for (int i = 0; i < kKeyTile; i += kLanes) weight_sums += load(weights + i);

        int at = 0;
        for (; at + 4 * kLanes <= values.padded; at += 4 * kLanes)
            add_values<4>(sum, at, fade, weights, values, begin, end);
        for (; at < values.padded; at += kLanes) add_values<1>(sum, at, fade, weights, values, begin, end);
    }
};

}  // namespace pydflash::PYDFLASH_ISA
