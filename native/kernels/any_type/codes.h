// What the general decoders share: ggml's block layouts, and eight small integers packed in one 64-bit word.
#pragma once

#include <ggml.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define PYDFLASH_DEVICE __device__ __forceinline__
#define GGML_COMMON_DECL_CUDA
#define GGML_COMMON_IMPL_CUDA
#else
#define PYDFLASH_DEVICE inline
#define GGML_COMMON_DECL_CPP
#define GGML_COMMON_IMPL_SYCL  // plain C++ arrays, but the GPU's IQ1 grid, so that the host tests that one
#endif
#include <ggml-common.h>

namespace pydflash::any_type {

// Eight weights of a quantised type. Weight i is scale * (signed byte i of codes) + shift.
struct Run {
    uint64_t codes;
    float scale;
    float shift = 0;
};

// Weights that are scale * (code - zero).
PYDFLASH_DEVICE Run centred(uint64_t codes, float scale, float zero) {
    return {codes, scale, -zero * scale};
}

constexpr uint64_t kEachByte = 0x0101010101010101;

// A little-endian integer from an address that is a multiple of kAlign, in loads of that size.
template <class T, int kAlign>
PYDFLASH_DEVICE T read(const void* p) {
    using Unit =
        std::conditional_t<kAlign == 4, uint32_t, std::conditional_t<kAlign == 2, uint16_t, uint8_t>>;
    T value = 0;
    for (int i = 0; i < static_cast<int>(sizeof(T)) / kAlign; i++)
        value |= static_cast<T>(static_cast<const Unit*>(p)[i]) << 8 * kAlign * i;
    return value;
}

// The `width` bits from bit `at` on, of each of eight bytes.
template <int kAlign>
PYDFLASH_DEVICE uint64_t fields(const uint8_t* p, int at, int width) {
    return read<uint64_t, kAlign>(p) >> at & kEachByte * ((1 << width) - 1);
}

// Bit i of the low byte becomes byte i, as 0 or 1.
PYDFLASH_DEVICE uint64_t bits_to_bytes(uint32_t bits) {
    const uint32_t low = (bits & 15) * 0x00204081u, high = (bits >> 4 & 15) * 0x00204081u;
    return (static_cast<uint64_t>(high) << 32 | low) & kEachByte;
}

PYDFLASH_DEVICE float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof(value));
    return value;
}

PYDFLASH_DEVICE float half_from_bits(uint16_t bits) {
#ifdef __CUDACC__
    return __half2float(__ushort_as_half(bits));
#else
    return ggml_fp16_to_fp32(bits);
#endif
}

PYDFLASH_DEVICE float read_half(const void* p) {
    return half_from_bits(read<uint16_t, 2>(p));
}

// The two halves that types with a minimum keep side by side.
struct ScaleAndMin {
    float scale, min;
};

PYDFLASH_DEVICE ScaleAndMin read_scale_and_min(const void* p) {
    const uint32_t both = read<uint32_t, 4>(p);
    return {half_from_bits(both & 0xffff), half_from_bits(both >> 16)};
}

// An 8-bit float with 4 exponent bits. Moved into a half's fields, it is 256 times too small.
PYDFLASH_DEVICE float e4m3_from_bits(uint32_t bits) {
    return (bits & 0x7f) == 0x7f ? NAN : 256 * half_from_bits((bits & 0x80) << 8 | (bits & 0x7f) << 7);
}

}  // namespace pydflash::any_type
