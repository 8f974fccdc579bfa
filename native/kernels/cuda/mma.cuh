#pragma once

#include "kernels/cuda/copy.cuh"

namespace pydflash::cuda {

// c[16 x 8] += a[16 x 16] * b[16 x 8] on tensor cores, in the fragments of PTX's mma.m16n8k16.
template <bool kBfloat = false>
__device__ __forceinline__ void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define PYDFLASH_MMA(type)                                     \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, "       \
        "%9}, {%0, %1, %2, %3};"                               \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (kBfloat) {
        PYDFLASH_MMA("bf16");
    } else {
        PYDFLASH_MMA("f16");
    }
#else
#pragma unroll
    for (int i = 0; i < 2; i++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, "
            "%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
    }
#endif
}

// c[8 x 8] += a[8 x 16] * b[16 x 8] in signed bytes. Lane 4g + t has the word t of a's row g and of b's
// column g, and gets the columns 2t and 2t + 1 of c's row g.
__device__ __forceinline__ void mma_bytes(int& c0, int& c1, uint32_t a, uint32_t b) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(c0), "+r"(c1)
        : "r"(a), "r"(b));
}

// Four 8 x 8 matrices of float16 from shared memory. Each lane names one of their rows.
template <bool kTransposed>
__device__ __forceinline__ void load_fragments(const uint8_t* row, uint32_t (&out)[4]) {
#define PYDFLASH_LOAD_FRAGMENTS(mode)                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])                   \
                 : "r"(shared_address(row)))
    if constexpr (kTransposed) {
        PYDFLASH_LOAD_FRAGMENTS(".trans");
    } else {
        PYDFLASH_LOAD_FRAGMENTS("");
    }
}

}  // namespace pydflash::cuda
