// A thread's 8 values of a row, and the arithmetic that both kernels for pipelines share. They must give the
// same bits, so they are compiled without contraction: a fused multiply-add is written as fmaf. Partial sums
// and experts are added one after another, from the first.
#pragma once

#include "kernels/cuda/pass/launches.cuh"
#include "kernels/functions.h"

namespace pydflash::cuda {

#define PYDFLASH_EACH(i) _Pragma("unroll") for (int i = 0; i < 8; i++)

// Both take an address that is a multiple of 16 bytes.
__device__ __forceinline__ Eight load_eight(const float* at) {
    const float4 both[2] = {reinterpret_cast<const float4*>(at)[0], reinterpret_cast<const float4*>(at)[1]};
    Eight out;
    memcpy(out.v, both, sizeof(both));
    return out;
}

__device__ __forceinline__ void store_eight(float* to, const Eight& own) {
    reinterpret_cast<float4*>(to)[0] = {own.v[0], own.v[1], own.v[2], own.v[3]};
    reinterpret_cast<float4*>(to)[1] = {own.v[4], own.v[5], own.v[6], own.v[7]};
}

__device__ __forceinline__ void add_to(Eight& sum, const Eight& term) {
    PYDFLASH_EACH(i) sum.v[i] += term.v[i];
}

__device__ __forceinline__ void add_weighted(Eight& sum, float weight, const Eight& term) {
    PYDFLASH_EACH(i) sum.v[i] = fmaf(weight, term.v[i], sum.v[i]);
}

// Whether a vector lies in a few lanes of one warp, which then add their sums from near to far. Wider ones
// take warp_sum() of each warp, and then of the warps' sums.
__device__ __forceinline__ bool lies_in_warp(int width) {
    return width >= 8 && width <= kChunk && (width & (width - 1)) == 0;
}

__device__ __forceinline__ float sum_of_squares(const Eight& own, int count) {
    float sum = 0;
    PYDFLASH_EACH(i) sum = i < count ? fmaf(own.v[i], own.v[i], sum) : sum;
    return sum;
}

__device__ __forceinline__ void divide_by_rms(Eight& own, float squares, int width, float epsilon) {
    const float scale = rsqrtf(__fdividef(squares, width) + epsilon);
    PYDFLASH_EACH(i) own.v[i] *= scale;
}

// RoPE's result for the first or the second value of a pair.
__device__ __forceinline__ float rotated(float own, float other, bool second, float cos, float sin) {
    return fmaf(own, cos, (second ? other : -other) * sin);
}

// Over vectors of `width`. partner(own, distance) gives the values of the thread whose number differs by that
// bit.
template <class Partner>
__device__ __forceinline__ Eight hadamard_transform(int width, Eight own, Partner partner) {
#pragma unroll
    for (int half = 1; half < 8; half *= 2) {
        const Eight before = own;
        PYDFLASH_EACH(i) own.v[i] = before.v[i ^ half] + (i & half ? -before.v[i] : before.v[i]);
    }
#pragma unroll 1
    for (int distance = 1; distance < width / 8; distance *= 2) {
        const Eight theirs = partner(own, distance);
        PYDFLASH_EACH(i) own.v[i] = theirs.v[i] + (threadIdx.x & distance ? -own.v[i] : own.v[i]);
    }
    PYDFLASH_EACH(i) own.v[i] *= rsqrtf(width);
    return own;
}

}  // namespace pydflash::cuda
