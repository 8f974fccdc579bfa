// A thread's 8 values of a row, and the steps that both kernels for pipelines share.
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

}  // namespace pydflash::cuda
