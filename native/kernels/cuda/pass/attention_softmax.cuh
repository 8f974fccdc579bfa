// The arithmetic of attention. Every kernel follows this one order, so a query's result has the same bits in
// a prompt, in a tree and alone.
//
// 1. The query is multiplied by the scale and log2(e), and rounded to float16. Keys and values are float16.
// 2. Each span (kernels/partitions.h) starts an online softmax of its own, over tiles of 64 keys in order:
//    a. Tensor cores sum each score from 0, 16 columns at a time. The soft cap, ALiBi and the mask follow.
//    b. If the tile's largest score exceeds the query's reference by more than 8, it becomes the reference,
//       and the sums so far are multiplied by 2^(old - new).
//    c. A key's weight is 2^(score - reference). Lane t of four adds up the weights of the keys 2t and 2t + 1
//       of each 8, in order.
//    d. Tensor cores add the values times the weights, as float16, to the sums, 16 keys at a time.
// 3. The four lanes' weight sums are added in pairs. The span's sums over that total are rounded to float16.
// 4. The spans' means are merged one by one, in order (span_merger.cuh).
//
// A key that a query does not see has a weight of exactly 0, so a tile or a span of such keys changes
// nothing.
//
// A warp works on 16 queries. Lane (g, t) holds the queries g and g + 8, which `h` counts. Of each 8 keys or
// columns it holds 2t and 2t + 1. So element i of an array of scores or sums belongs to query i / 2 % 2.
#pragma once

#include "kernels/cuda/pass/attention_args.cuh"
#include "kernels/cuda/pass/cache_rows.cuh"
#include "kernels/cuda/pass/span_merger.cuh"
#include "kernels/partitions.h"

namespace pydflash::cuda::attention {

using Scores = float[kTile / 2];
using Weights = uint32_t[kTile / 16][4];  // as tensor-core fragments

__device__ __forceinline__ uint32_t saturated_halves(float low, float high) {
    return pack_halves(low, high, /*keep_nan=*/true);
}

// A lane's two queries. Where the task has too few, its last query stands in and nothing is written.
template <bool kPrompt>
struct Queries {
    int begins[2], ends[2];        // of the positions that they see
    int common_begin, common_end;  // of the positions that all of the warp's queries see
    const float* inputs[2];
    float* outputs[2];  // the final result for a prompt, and else the span's partial result; or null
    MergedSoftmax merged[2];

    // Of query h, in its task.
    __device__ __forceinline__ static int place(int h) { return 16 * warp_id() + lane_id() / 4 + 8 * h; }

    // Its row and its head.
    __device__ __forceinline__ static int2 locate(const AttentionLaunch& launch, const Item& item, int h) {
        const unsigned query = item.task.first_query + min(place(h), item.task.queries - 1),
                       group = launch.group;
        return make_int2(query / group, item.key_head * group + query % group);
    }

    // Reads nothing that the pass writes.
    __device__ __forceinline__ Queries(const Args& args, const Item& item) {
        const AttentionLaunch& launch = args.launch;
        const AttentionTask& task = item.task;
        PYDFLASH_UNROLLED(h, 2) {
            const auto [row, head] = locate(launch, item, h);
            const BatchRow::Visible& visible = args.batch->row(row).visible[launch.mask];
            begins[h] = visible.begin, ends[h] = visible.end;
            inputs[h] = launch.q.at(row, head * launch.keys.cols) + 2 * (lane_id() % 4);
            if constexpr (kPrompt) {
                outputs[h] = launch.merged.at(row, head * launch.values.cols);
                merged[h] = MergedSoftmax(launch.sinks, head);
            } else {
                outputs[h] =
                    launch.out.at(row, head * launch.out.width) + task.partition * launch.out.part_stride;
            }
            if (place(h) >= task.queries) outputs[h] = nullptr;
        }
        common_begin = warp_max(static_cast<uint32_t>(max(begins[0], begins[1])));
        common_end = ~warp_max(~static_cast<uint32_t>(min(ends[0], ends[1])));
    }

    // Step 1, as a tensor-core fragment for each 16 columns.
    template <int kFragments>
    __device__ __forceinline__ void read(const AttentionLaunch& launch,
                                         uint32_t (&fragments)[kFragments][4]) const {
        const float scale = launch.scale * kLog2E;
        PYDFLASH_UNROLLED(i, 4 * kFragments) {
            const int col = i / 2 * 8;
            const float2 pair =
                col < launch.keys.cols ? *reinterpret_cast<const float2*>(inputs[i % 2] + col) : float2{};
            fragments[i / 4][i % 4] = saturated_halves(pair.x * scale, pair.y * scale);
        }
    }

    // The end of step 2a.
    __device__ __forceinline__ void cap_and_mask(const AttentionLaunch& launch, const Item& item, int tile,
                                                 Scores& scores) const {
        if (launch.soft_cap) {
            const float inward = -2 * reciprocal(launch.soft_cap), cap = kLog2E * launch.soft_cap;
            PYDFLASH_UNROLLED(i, kTile / 2) {
                const float half_way = reciprocal(1 + power_of_two(scores[i] * inward));
                scores[i] = fmaf(2 * cap, half_way, -cap);
            }
        }
        if (launch.slopes) [[unlikely]] {
            PYDFLASH_UNROLLED(h, 2) {
                const float slope = __fmul_rn(kLog2E, launch.slopes[locate(launch, item, h).y]);
                const float first = tile + 2 * (lane_id() % 4) - (ends[h] - 1);  // less the query's position
                PYDFLASH_UNROLLED(i, kTile / 4) {
                    float& score = scores[i / 2 * 4 + 2 * h + i % 2];
                    score = fmaf(slope, first + (i / 2 * 8 + i % 2), score);
                }
            }
        }
        if (tile < common_begin || tile + kTile > common_end) {
            const int first = tile + 2 * (lane_id() % 4);
            PYDFLASH_UNROLLED(i, kTile / 2) {
                const int key = i / 4 * 8 + i % 2, h = i / 2 % 2;
                if (key < begins[h] - first || key >= ends[h] - first) scores[i] = -INFINITY;
            }
        }
    }
};

// What the sums must be multiplied by, after a tile has moved a reference.
struct Fades {
    bool needed;  // the same in the whole warp
    float factors[2];

    template <int kCount>
    __device__ __forceinline__ void apply(float (&sums)[kCount]) const {
        if (needed) PYDFLASH_UNROLLED(i, kCount) sums[i] = __fmul_rn(sums[i], factors[i / 2 % 2]);
    }
};

// The online softmax of one span.
struct SpanSoftmax {
    // A reference that lags behind the largest score seldom moves. Weights up to 2^8 fit float16 well.
    static constexpr float kSlack = 8;

    float references[2] = {-kHuge, -kHuge}, weight_sums[2] = {};

    // Steps 2b and 2c, which turn the scores into weights.
    __device__ __forceinline__ Fades weigh(Scores& scores) {
        float tops[2];
        PYDFLASH_UNROLLED(h, 2) {
            float pair[2] = {scores[2 * h], scores[2 * h + 1]};
            PYDFLASH_UNROLLED(i, kTile / 4 - 2) {
                pair[i % 2] = fmaxf(pair[i % 2], scores[4 + i / 2 * 4 + 2 * h + i % 2]);
            }
            tops[h] = fmaxf(pair[0], pair[1]);
        }
        const auto exceeds = [&](int h) { return __fsub_rn(tops[h], references[h]) > kSlack; };
        Fades fades{__any_sync(kAllLanes, exceeds(0) || exceeds(1)) != 0, {1, 1}};
        if (fades.needed) {
            PYDFLASH_UNROLLED(h, 2) {
                for (int step = 1; step < 4; step *= 2)
                    tops[h] = fmaxf(tops[h], __shfl_xor_sync(kAllLanes, tops[h], step));
                const float reference = exceeds(h) ? tops[h] : references[h];
                fades.factors[h] = power_of_two(references[h] - reference), references[h] = reference;
                weight_sums[h] = __fmul_rn(weight_sums[h], fades.factors[h]);
            }
        }
        PYDFLASH_UNROLLED(i, kTile / 2) {
            scores[i] = power_of_two(__fsub_rn(scores[i], references[i / 2 % 2]));
            weight_sums[i / 2 % 2] = __fadd_rn(weight_sums[i / 2 % 2], scores[i]);
        }
        return fades;
    }
};

__device__ __forceinline__ void round_weights(const Scores& exact, Weights& weights) {
    PYDFLASH_UNROLLED(i, kTile / 4) {
        weights[i / 4][i % 4] = bits_as<uint32_t>(__floats2half2_rn(exact[2 * i], exact[2 * i + 1]));
    }
}

// A prompt's kernel keeps the merged sums of the spans so far wherever it has room.
template <int kWidth>
struct TotalsInRegisters {
    float4 sums[2][kWidth / 16];

    __device__ __forceinline__ float4& at(float4*, int h, int i) { return sums[h][i]; }
};

template <int kThreads>
struct TotalsInSharedMemory {
    float4* sums;

    __device__ __forceinline__ float4& at(float4*, int h, int i) {
        return sums[(2 * i + h) * kThreads + threadIdx.x];
    }
};

struct TotalsInOutput {
    __device__ __forceinline__ float4& at(float4* output, int, int i) { return output[4 * i]; }
};

// Step 3. Neighbouring lanes trade columns, so that each holds four in a row out of every 16.
template <int kWidth>
struct SpanResult {
    float2 softmaxes[2];  // the reference and the sum of weights
    uint2 means[2][kWidth / 16];

    __device__ __forceinline__ SpanResult(const SpanSoftmax& softmax, const float (&sums)[kWidth / 2]) {
        const bool odd = lane_id() % 2;
        PYDFLASH_UNROLLED(h, 2) {
            float weight_sum = softmax.weight_sums[h];
            for (int step = 1; step < 4; step *= 2)
                weight_sum = __fadd_rn(weight_sum, __shfl_xor_sync(kAllLanes, weight_sum, step));
            softmaxes[h] = {softmax.references[h], weight_sum};
            const float inverse = weight_sum ? reciprocal(weight_sum) : 0;
            PYDFLASH_UNROLLED(i, kWidth / 16) {
                const float* own = sums + 8 * i + 2 * h;
                const uint32_t first = saturated_halves(inverse * own[0], inverse * own[1]),
                               second = saturated_halves(inverse * own[4], inverse * own[5]);
                const uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? first : second, 1);
                means[h][i] = {odd ? traded : first, odd ? second : traded};
            }
        }
    }

    __device__ __forceinline__ static int first_column(const Item& item) {
        return item.value_part * kWidth + lane_id() % 2 * 8 + lane_id() % 4 / 2 * 4;
    }

    // For a SpanMerger.
    __device__ __forceinline__ void store(const Args& args, const Item& item,
                                          const Queries<false>& queries) const {
        const int cols = args.launch.values.cols, first = first_column(item);
        PYDFLASH_UNROLLED(h, 2) {
            if (!queries.outputs[h]) continue;
            if (first == 0) *reinterpret_cast<float2*>(queries.outputs[h] + cols) = softmaxes[h];
            uint2* to = reinterpret_cast<uint2*>(queries.outputs[h] + first / 2);
            PYDFLASH_UNROLLED(i, kWidth / 16) {
                if (16 * i < cols - first) to[4 * i] = means[h][i];
            }
        }
    }

    // Step 4, inside a prompt's kernel. After the last span, it writes the final result.
    template <class Totals>
    __device__ __forceinline__ void merge(const Args& args, const Item& item, Queries<true>& queries,
                                          Totals& totals, bool is_first, bool is_last) const {
        const int first = first_column(item), cols = args.launch.values.cols - first;
        const auto is_kept = [&](int i) { return !std::is_same_v<Totals, TotalsInOutput> || 16 * i < cols; };
        PYDFLASH_UNROLLED(h, 2) {
            const MergedSoftmax::Shares shares = queries.merged[h].add(softmaxes[h]);
            if (!queries.outputs[h]) continue;
            float4* output = reinterpret_cast<float4*>(queries.outputs[h] + first);
            float4 sums[kWidth / 16];
            PYDFLASH_UNROLLED(i, kWidth / 16) {
                sums[i] = !is_first && is_kept(i) ? totals.at(output, h, i) : float4{};
            }
            PYDFLASH_UNROLLED(i, kWidth / 16) {
                shares.add(sums[i].x, sums[i].y, means[h][i].x);
                shares.add(sums[i].z, sums[i].w, means[h][i].y);
            }
            if (is_last) {
                const float inverse = queries.merged[h].inverse();
                PYDFLASH_UNROLLED(i, kWidth / 16) {
                    const float4& sum = sums[i];
                    if (16 * i < cols)
                        output[4 * i] = {inverse * sum.x, inverse * sum.y, inverse * sum.z, inverse * sum.w};
                }
            } else {
                PYDFLASH_UNROLLED(i, kWidth / 16) {
                    if (is_kept(i)) totals.at(output, h, i) = sums[i];
                }
            }
        }
    }
};

}  // namespace pydflash::cuda::attention
