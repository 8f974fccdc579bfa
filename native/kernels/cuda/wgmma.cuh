// Hopper's warpgroup product, as functions.
#pragma once

#include "kernels/cuda/copy.cuh"

namespace pydflash::cuda {

// clang-format off
#define PYDFLASH_SUMS_4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define PYDFLASH_SUMS_16(i) PYDFLASH_SUMS_4(i), PYDFLASH_SUMS_4(i + 4), PYDFLASH_SUMS_4(i + 8), PYDFLASH_SUMS_4(i + 12)
#define PYDFLASH_SUMS_64 PYDFLASH_SUMS_16(0), PYDFLASH_SUMS_16(16)
#define PYDFLASH_SUMS_112 PYDFLASH_SUMS_64, PYDFLASH_SUMS_16(32), PYDFLASH_SUMS_4(48), PYDFLASH_SUMS_4(52)
#define PYDFLASH_SUMS_128 PYDFLASH_SUMS_112, PYDFLASH_SUMS_4(56), PYDFLASH_SUMS_4(60)
#define PYDFLASH_NAMES_64 \
    "%5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20" \
    ", %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36"
#define PYDFLASH_NAMES_112 PYDFLASH_NAMES_64 \
    ", %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52" \
    ", %53, %54, %55, %56, %57, %58, %59, %60"
#define PYDFLASH_NAMES_128 PYDFLASH_NAMES_112 ", %61, %62, %63, %64, %65, %66, %67, %68"

// The inputs are listed as outputs too, which gives them the same numbers at every width.
#define PYDFLASH_WGMMA(width, type) PYDFLASH_WGMMA_ADDING(width, type, "1")
#define PYDFLASH_WGMMA_ADDING(width, type, adds)                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type         \
                 " {" PYDFLASH_NAMES_##width "}, {%0, %1, %2, %3}, %4, " adds ", 1, 1, 0;"   \
                 : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), PYDFLASH_SUMS_##width)
// clang-format on

// c[64 x kWidth] += a[64 x 16] * the given quarter of `slab`, which holds 8 x 8 pieces, 128 bytes apart along
// k and 1024 along n.
template <int kWidth, bool kBfloat>
__device__ __forceinline__ void wgmma(float* c, uint32_t (&a)[4], const uint8_t* slab, int quarter) {
    const uint32_t first = (shared_address(slab) & 0x3ffff) >> 4 | (128 >> 4) << 16;
    uint64_t b = (first + (256 >> 4) * quarter) | (1024ull >> 4) << 32;
    if constexpr (kWidth == 64 && kBfloat) PYDFLASH_WGMMA(64, "bf16");
    if constexpr (kWidth == 64 && !kBfloat) PYDFLASH_WGMMA(64, "f16");
    if constexpr (kWidth == 128 && kBfloat) PYDFLASH_WGMMA(128, "bf16");
    if constexpr (kWidth == 128 && !kBfloat) PYDFLASH_WGMMA(128, "f16");
    if constexpr (kWidth == 224) {  // one instruction may not name more registers than a thread starts with
#pragma unroll
        for (int half = 0; half < 2; half++, c += 56, b += 14 * (1024 >> 4)) {
            if constexpr (kBfloat) PYDFLASH_WGMMA(112, "bf16");
            if constexpr (!kBfloat) PYDFLASH_WGMMA(112, "f16");
        }
    }
}

// The empty statements keep the compiler from moving work on a register across a fence or a wait.
template <int N>
__device__ __forceinline__ void keep_in_place(float (&c)[N]) {
#pragma unroll
    for (float& sum : c) asm volatile("" : "+f"(sum));
}

__device__ __forceinline__ void begin_products(uint32_t (&a)[4][4]) {
#define PYDFLASH_FRAGMENT(i) "+r"(a[i][0]), "+r"(a[i][1]), "+r"(a[i][2]), "+r"(a[i][3])
    asm volatile("wgmma.fence.sync.aligned;"
                 : PYDFLASH_FRAGMENT(0), PYDFLASH_FRAGMENT(1), PYDFLASH_FRAGMENT(2),
                   PYDFLASH_FRAGMENT(3)::"memory");
}

template <int N>
__device__ __forceinline__ void begin_products(float (&c)[N], uint32_t (&a)[4][4]) {
    keep_in_place(c);
    begin_products(a);
}

__device__ __forceinline__ void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kGroups of the committed groups are under way.
template <int kGroups>
__device__ __forceinline__ void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroups) : "memory");
}

template <int N>
__device__ __forceinline__ void finish_products(float (&c)[N]) {
    commit_products();
    wait_for_products<0>();
    keep_in_place(c);
}

// Starts c[64 x kWidth] = all[64 x 64] * slab in float16, or with `add` adds that to c, as one group. The
// slab has 128 swizzled bytes for each column of c.
template <int kWidth>
__device__ __forceinline__ void start_swizzled_slab(float* c, uint32_t (&all)[4][4], const uint8_t* slab,
                                                    bool add) {
    constexpr uint64_t kSwizzled128 = 1ull << 62 | (1024ull >> 4) << 32;
    const uint32_t first = (shared_address(slab) & 0x3ffff) >> 4 | 1 << 16;
    begin_products(all);
#pragma unroll
    for (int quarter = 0; quarter < 4; quarter++) {
        uint32_t (&a)[4] = all[quarter];
        uint64_t b = kSwizzled128 | (first + (32 >> 4) * quarter);
        if (add || quarter > 0) {
            if constexpr (kWidth == 64) PYDFLASH_WGMMA(64, "f16");
            if constexpr (kWidth == 128) PYDFLASH_WGMMA(128, "f16");
        } else {
            if constexpr (kWidth == 64) PYDFLASH_WGMMA_ADDING(64, "f16", "0");
            if constexpr (kWidth == 128) PYDFLASH_WGMMA_ADDING(128, "f16", "0");
        }
    }
    commit_products();
}

}  // namespace pydflash::cuda
