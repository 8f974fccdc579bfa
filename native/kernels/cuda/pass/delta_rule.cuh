// The arithmetic of the gated delta rule, which the kernels for rounds and for prompts share so that they
// give the same bits. A value's row of a head's state depends on no other, and lies in the registers of 8
// lanes.
#pragma once

#include "kernels/cuda/pass/launches.cuh"
#include "kernels/functions.h"

namespace pydflash::cuda {

constexpr int kDeltaValues = 32;  // that a block takes of a head

// One token's inputs to a block's recurrence.
template <int kWidth>
struct alignas(16) DeltaInputs {
    float query[kWidth], key[kWidth], value[kDeltaValues];
    float decay, beta;
    Visit visit;
};

// A channel after the convolution and SiLU. Both functions take how far back a tap looks.
template <class Weight, class Input>
__device__ __forceinline__ float convolved(Weight weight, Input input) {
    float sum = 0;
#pragma unroll
    for (int back = kMaxConvTaps - 1; back >= 0; back--) sum = fmaf(weight(back), input(back), sum);
    return sum * logistic(sum);
}

// What a query or a key is multiplied by. A lane holds every 32nd of its channels.
template <int kWidth>
__device__ __forceinline__ float norm_factor(const float* own, float epsilon, bool query) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kWidth / 32; i++) squares = fmaf(own[i], own[i], squares);
    return rsqrtf((warp_sum(squares) + epsilon) * (query ? kWidth : 1));
}

__device__ __forceinline__ float decay_of(float log_decay) {
    return power_of_two(kLog2E * log_decay);
}

// Adds each value up over 8 lanes. Several at once take little longer than one.
template <int N>
__device__ __forceinline__ void add_shares(float (&values)[N]) {
#pragma unroll
    for (int step = 1; step < 8; step *= 2) {
#pragma unroll
        for (float& value : values) value += __shfl_xor_sync(kAllLanes, value, step);
    }
}

// A lane's share of a vector: four columns of every 32.
template <int kWidth>
struct Share {
    float4 parts[kWidth / 32];

    __device__ __forceinline__ static Share of(const float* vector) {
        Share share;
#pragma unroll
        for (int i = 0; i < kWidth / 32; i++)
            share.parts[i] = reinterpret_cast<const float4*>(vector)[8 * i + lane_id() % 8];
        return share;
    }

    __device__ __forceinline__ void store(float* vector) const {
#pragma unroll
        for (int i = 0; i < kWidth / 32; i++)
            reinterpret_cast<float4*>(vector)[8 * i + lane_id() % 8] = parts[i];
    }

    // This lane's part of a dot product, which add_shares() completes.
    __device__ __forceinline__ float times(const Share& other) const {
        float4 sums{};
#pragma unroll
        for (int i = 0; i < kWidth / 32; i++) {
            const float4 a = parts[i], b = other.parts[i];
            sums = {fmaf(a.x, b.x, sums.x), fmaf(a.y, b.y, sums.y), fmaf(a.z, b.z, sums.z),
                    fmaf(a.w, b.w, sums.w)};
        }
        return (sums.x + sums.y) + (sums.z + sums.w);
    }

    __device__ __forceinline__ float dot(const Share& other) const {
        float sum[1] = {times(other)};
        add_shares(sum);
        return sum[0];
    }

    // Takes one token into a row of the state, whose dot product with the key is `recalled`.
    __device__ __forceinline__ void update(const Share& key, float recalled, float value, float decay,
                                           float beta) {
        const float change = fmaf(-decay, recalled, value) * beta;
        const auto next = [&](float state, float k) { return fmaf(k, change, state * decay); };
#pragma unroll
        for (int i = 0; i < kWidth / 32; i++) {
            const float4 s = parts[i], k = key.parts[i];
            parts[i] = {next(s.x, k.x), next(s.y, k.y), next(s.z, k.z), next(s.w, k.w)};
        }
    }
};

// Where a block's queries, keys and values start among the convolution's channels.
struct DeltaChannels {
    int head, first_value;
    int firsts[3];

    template <int kWidth>
    __device__ __forceinline__ static DeltaChannels of_block(const DeltaLaunch& layer) {
        const int head = blockIdx.x / (kWidth / kDeltaValues);
        const int first_value = blockIdx.x % (kWidth / kDeltaValues) * kDeltaValues;
        return {head,
                first_value,
                {layer.key_head(head) * kWidth, (layer.key_heads + layer.key_head(head)) * kWidth,
                 (2 * layer.key_heads + head) * kWidth + first_value}};
    }
};

}  // namespace pydflash::cuda
