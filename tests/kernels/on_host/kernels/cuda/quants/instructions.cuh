// Stands in for the file of the same name in native/, with the little of CUDA that the decoders use.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/kernels.h"

#define GGML_COMMON_DECL_CPP
#define GGML_COMMON_IMPL_SYCL  // plain C++ arrays, but the GPU's IQ1 grid
#include <ggml-common.h>

#define __device__
#define __host__
#define __forceinline__ inline

namespace pydflash::cuda {

using std::min;

alignas(16) inline uint8_t shared_memory[1 << 16];

inline size_t __cvta_generic_to_shared(const uint8_t* p) {
    return p - shared_memory;
}
inline void* __cvta_shared_to_generic(size_t address) {
    return shared_memory + address;
}

struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct float2 {
    float x, y;
};
using half = _Float16;
struct half2 {
    half x, y;
};

template <class To, class From>
To bits_as(From from) {
    return __builtin_bit_cast(To, from);
}

inline float __half2float(half a) {
    return a;
}
inline float2 __half22float2(half2 a) {
    return {a.x, a.y};
}
inline half2 __floats2half2_rn(double x, double y) {
    return {static_cast<half>(x), static_cast<half>(y)};
}
inline half2 __float2half2_rn(float a) {
    return __floats2half2_rn(a, a);
}
inline half2 __half2half2(half a) {
    return {a, a};
}
inline half __low2half(half2 a) {
    return a.x;
}
inline half2 __low2half2(half2 a) {
    return {a.x, a.x};
}
inline half2 __high2half2(half2 a) {
    return {a.y, a.y};
}
inline half2 __hfma2(half2 a, half2 b, half2 c) {
    return __floats2half2_rn(double{a.x} * b.x + c.x, double{a.y} * b.y + c.y);
}
inline half2 __hmul2(half2 a, half2 b) {
    return __hfma2(a, b, {});
}
inline half2 __hneg2(half2 a) {
    return __hmul2(a, __float2half2_rn(-1));
}
inline half2 __hsub2(half2 a, half2 b) {
    return __hfma2(b, __float2half2_rn(-1), a);
}
inline float quick_inverse(float x) {
    return 1 / x;
}

inline uint32_t and_or(uint32_t a, uint32_t mask, uint32_t b) {
    return (a & mask) | b;
}
inline uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
    return (a & mask) | (b & ~mask);
}
inline uint32_t in_register(uint32_t constant) {
    return constant;
}
inline int __popc(uint32_t a) {
    return __builtin_popcount(a);
}

inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
    return (uint64_t{high} << 32 | low) >> shift % 32;
}

inline uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t out = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        const uint32_t byte = (uint64_t{high} << 32 | low) >> 8 * (selector & 7) & 255;
        out |= (selector & 8 ? byte / 128 * 255 : byte) << 8 * i;
    }
    return out;
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    return prmt(low, high, selector & 0x7777);
}

inline uint32_t __dp4a(uint32_t a, uint32_t b, uint32_t sum) {
    for (int i = 0; i < 32; i += 8) sum += (a >> i & 255) * (b >> i & 255);
    return sum;
}
inline uint32_t __dp2a_lo(uint32_t a, uint32_t b, uint32_t sum) {
    return sum + (a & 0xffff) * (b & 255) + (a >> 16) * (b >> 8 & 255);
}

}  // namespace pydflash::cuda
