// A block's pass over a row of logits that are already in memory.
#pragma once

#include "kernels/cuda/block_best.cuh"
#include "kernels/cuda/rank.cuh"

namespace pydflash::cuda {

constexpr int kRun = 16;  // logits that a thread takes at once

// The block's share of a row, in runs: thread t takes run first + t * spread, and then every `step`-th.
struct Share {
    int first, spread, step;
};

// Offers logits[token] * scale + bias. If sums are wanted, every thread gets the block's.
__device__ __forceinline__ ExpSum scan_row(BlockBest& best, const Pass& pass, int row, const uint8_t* logits,
                                           ggml_type type, Share share, float scale = 1, float bias = 0) {
    const int vocab = pass.args.vocab;
    ExpSum sum;
#pragma unroll 1
    for (int run = share.first; run * kRun < vocab; run += share.step) {
        const LaneTokens tokens{(run + static_cast<int>(threadIdx.x) * share.spread) * kRun, 1};
        if (const int next = tokens.first + share.step * kRun; next < vocab)
            prefetch(logits + next * (type == GGML_TYPE_F32 ? 4 : 2));
        float values[kRun] = {}, ranks[kRun];
        if (tokens.first < vocab) load_run<kRun>(logits, type, tokens.first, vocab, values);
#pragma unroll
        for (float& value : values) value = fmaf(value, scale, bias);
        if (pass.args.nan_ranks_first) {
#pragma unroll
            for (float& value : values) value = isnan(value) ? INFINITY : value;
        }
        const float top = rank(pass, row, values, tokens, sum, ranks);
        best.offer(tokens.first < vocab ? make_key(top, 0) : 0, [&](Key bar, auto take) {
            const float least = key_value(bar);
            if (top < least) return;
            const auto passes = [&](int i) { return !(ranks[i] < least); };
            for_each_where(ranks, passes, [&](int i, float value) {
                if (const Key key = make_key(value, tokens[i]); tokens[i] < vocab && key >= bar) take(key);
            });
        });
    }
    if (!pass.args.log_sums) return sum;
    __shared__ ExpSum sums[BlockBest::kThreads / 32];
    if (lane_id() == 0) sums[warp_id()] = sum;
    __syncthreads();
    return warp_sum(lane_id() < std::size(sums) ? sums[lane_id()] : ExpSum{});
}

}  // namespace pydflash::cuda
