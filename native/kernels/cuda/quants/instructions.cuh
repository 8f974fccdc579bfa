// The instructions that decoders need and CUDA C++ has no plain name for. A test replaces this file, to run
// the decoders on the host.
#pragma once

#include "kernels/cuda/common.cuh"

#define GGML_COMMON_DECL_CUDA
#define GGML_COMMON_IMPL_CUDA
#include <ggml-common.h>

namespace pydflash::cuda {

// (a & mask) | b, as one instruction even where mask and b are both constants.
__device__ __forceinline__ uint32_t and_or(uint32_t a, uint32_t mask, uint32_t b) {
    uint32_t out;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(out) : "r"(a), "r"(mask), "r"(b));
    return out;
}

// __byte_perm without its mask on the selector. A nibble with its top bit set gives 0x00 or 0xff, by the sign
// of the byte that it picks.
__device__ __forceinline__ uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t out;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(low), "r"(high), "r"(selector));
    return out;
}

// The bits of `a` where the mask is set, and those of `b` elsewhere.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
    uint32_t out;
    asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(out) : "r"(a), "r"(mask), "r"(b));
    return out;
}

// A constant that stays in a register. Where prmt has two constants, the compiler would load one of them
// again for every use. No kernel has a third axis of threads.
__device__ __forceinline__ uint32_t in_register(uint32_t constant) {
    return constant + threadIdx.z;
}

__device__ __forceinline__ float quick_inverse(float x) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    return inverse;
}

}  // namespace pydflash::cuda
