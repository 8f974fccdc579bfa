// From raw logits to what they are ranked by, with all else that a top-k asks of them on the way.
#pragma once

#include <bit>

#include "kernels/cuda/launchers.cuh"

namespace pydflash::cuda {

// The tokens first, first + step, ... that one lane holds logits for.
struct LaneTokens {
    int first, step;

    __device__ int operator[](int i) const { return first + i * step; }
};

// Takes N logits from each lane of a warp, and returns the highest of this lane's ranks.
template <int N>
__device__ __forceinline__ float rank(const Pass& pass, int row, float (&logits)[N], LaneTokens tokens,
                                      ExpSum& sum, float (&ranks)[N]) {
    const TopK& args = pass.args;
    const auto valid = [&](int i) { return tokens[i] < args.vocab; };
#pragma unroll
    for (int i = 0; i < N; i++) ranks[i] = logits[i] *= args.transform.multiplier;

    if (args.log_sums || args.cache.data || args.sampling.temperatures) {
        if (args.transform.cap > 0) {
#pragma unroll
            for (int i = 0; i < N; i++) logits[i] = args.transform.capped(logits[i]);
        }
        if (args.cache.data && pass.info[row].slot >= 0) {
            uint8_t* cached = args.cache.row(pass.info[row].slot);
#pragma unroll
            for (int i = 0; i < N; i++) {
                if (valid(i)) store_float(cached, args.cache.type, tokens[i], logits[i]);
            }
        }
        if (args.sampling.temperatures) {
            const Draw draw = pass.info[row].draw;
#pragma unroll
            for (int i = 0; i < N; i++) {
                if (valid(i)) ranks[i] = draw.rank(logits[i], args.id_map(tokens[i]));
            }
        }
        if (args.log_sums) {
            const float inverse = 1 / args.temperature;
            ExpSum mine;
#pragma unroll
            for (int i = 0; i < N; i++) {
                if (valid(i)) mine.max = fmaxf(mine.max, bounded(logits[i] * inverse));
            }
#pragma unroll
            for (int i = 0; i < N; i++)
                mine.sum += valid(i) ? __expf(bounded(logits[i] * inverse) - mine.max) : 0;
            sum.add(warp_sum(mine));
        }
    }

    float top = -INFINITY;
#pragma unroll
    for (int i = 0; i < N; i++) top = valid(i) ? fmaxf(top, ranks[i]) : top;
    return top;
}

// values[i] for an i that only the running thread knows. An index would move the array out of its registers.
template <int kFirst, int kCount, int N>
__device__ __forceinline__ float pick(const float (&values)[N], int i) {
    if constexpr (kCount == 1) {
        return values[kFirst];
    } else {
        constexpr int kHalf = std::bit_ceil<unsigned>(kCount) / 2;
        const float low = pick<kFirst, kHalf>(values, i),
                    high = pick<kFirst + kHalf, kCount - kHalf>(values, i);
        return i & kHalf ? high : low;
    }
}

// Calls visit(i, values[i]) where test(i) holds. That is rare, so the tests take no branch, and lanes visit
// together even where their i differ.
template <int N, class Test, class Visit>
__device__ __forceinline__ void for_each_where(const float (&values)[N], Test test, Visit visit) {
    constexpr int kWords = ceil_div(N, 32);
    uint32_t words[kWords] = {};
#pragma unroll
    for (int i = 0; i < N; i++) words[i / 32] |= test(i) ? 1u << i % 32 : 0;
    while (true) {
        int i = -1;
#pragma unroll
        for (int w = 0; w < kWords; w++) {
            if (i < 0 && words[w]) i = 32 * w + __ffs(words[w]) - 1, words[w] &= words[w] - 1;
        }
        if (i < 0) return;
        visit(i, pick<0, N>(values, i));
    }
}

}  // namespace pydflash::cuda
