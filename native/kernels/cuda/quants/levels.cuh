// The types whose 4-bit codes pick one of 16 uneven levels.
#pragma once

#include "kernels/cuda/quants/decoder.cuh"

namespace pydflash::cuda {

// What IQ4_NL and IQ4_XS share: a nibble is an index into eight negative levels, then eight positive ones.
struct NonLinear : Nibbles {
    static constexpr bool kSwapped = false;

    // The levels of pair i of both runs, each plus 128. Bytes 0 and 2 are those of run 0.
    __device__ static uint32_t levels(const uint32_t (&q)[2], int i) {
        // The tables hold magnitudes below 128, so each gives zero for an index that belongs to the other.
        const uint32_t indices = q[i / 2] >> 16 * (i % 2);
        const uint32_t negative = prmt(in_register(0x4153687fu), 0x0a162331u, indices);
        const uint32_t positive = prmt(in_register(0x26190d01u), 0x71594535u, indices ^ 0x8888);
        return 0x80808080u + positive - negative;
    }
};

struct IQ4_NL : NonLinear {
    static constexpr ggml_type kType = GGML_TYPE_IQ4_NL;
    static constexpr int kBlockSlabs = 1, kBlockBytes = 36, kAlign = 2;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + 18 * (t / 2);
        const half2 d = __half2half2(load<half>(p + kBlockBytes * slab));
        uint32_t q[2];
        load_words(p + 2 + 8 * (t % 2), kBlockBytes * slab, q);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const half2 biased =
                bits_as<half2>(prmt(levels(q, i % 4), in_register(kHalf1024), i / 4 ? 0x5351 : 0x5250));
            w[i] = scaled(__hsub2(biased, __float2half2_rn(1024 + 128)), d);
        }
    }
};

struct IQ4_XS : NonLinear {
    static constexpr ggml_type kType = GGML_TYPE_IQ4_XS;
    static constexpr int kBlockSlabs = 4, kBlockBytes = 136, kAlign = 8;

    __device__ static float unit(const uint8_t* block) {
        return __half2float(__low2half(bits_as<half2>(load<uint2>(block).x))) * 0x1p14f;
    }

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint2 header = load<uint2>(block), q = load<uint2>(block + 8 + 32 * slab + 8 * t);
        // The 6-bit scales of slabs 0 and 2 are unpacked together, and so are those of slabs 1 and 3.
        const int group = 2 * (slab % 2) + t / 2;
        const uint32_t top = and_or(prmt(header.x, 0, 0x4342) << 4 >> 2 * group, 0x00300030u, kHalf1024);
        const half2 biased = bits_as<half2>(and_or(header.y >> 4 * group, 0x000f000fu, top));
        const half2 integers = __hsub2(biased, __float2half2_rn(1024 + 32));
        const half2 scales = __hmul2(integers, __float2half2_rn(0x1p10f));
        const half2 shifts = __hmul2(integers, __float2half2_rn(-128 * 0x1p-14f));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint32_t bytes = levels({q.x, q.y}, i % 4);
            w[i] = scaled(bits_as<half2>(prmt(bytes, 0, i / 4 ? 0x4341 : 0x4240)),
                          slab / 2 ? __high2half2(scales) : __low2half2(scales),
                          slab / 2 ? __high2half2(shifts) : __low2half2(shifts));
        }
    }
};

// The 4-bit floats in the low or the high nibbles of bytes `first` and `first + 2` of a word. Moved into a
// half's fields, they are 2^14 times too small.
__device__ __forceinline__ half2 four_bit_floats(uint32_t word, int first, bool high) {
    // The sum carries a low nibble's sign up to the top bit.
    const uint32_t moved = high ? select_bits(0x80808080u, word, word >> 3) << (first ? 0 : 8)
                                : (word & 0x0f0f0f0fu) * (first ? 2 : 512) + 0x70007000u;
    return bits_as<half2>(moved & 0x8e008e00u);
}

// A slab is two of ggml's blocks of 17 bytes, so a row must have an even number of them. A block's scale is
// clamped to 2^13, where its largest weight is 49152. A scale below 2^-24 becomes zero.
struct MXFP4 : Nibbles {
    static constexpr ggml_type kType = GGML_TYPE_MXFP4;
    static constexpr int kBlockSlabs = 1, kBlockBytes = 34, kAlign = 2;
    static constexpr bool kSwapped = true;
    static constexpr uint32_t kMaxExponent = 127 + 13;

    // A thread's 8 bytes start anywhere. They are read as the aligned words that hold one of them.
    __device__ static void load_codes(const uint8_t* block, int slab, int t, uint32_t (&q)[2]) {
        const uint8_t* p = block + kBlockBytes * (slab & 1) + 1 + 8 * t + t / 2;
        const uint32_t skew = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(p)) & 3;
        const uint8_t* aligned = p - skew + kBlockBytes * (slab & ~1);
        const uint32_t words[3] = {load<uint32_t>(aligned), load<uint32_t>(aligned + 4),
                                   load<uint32_t>(aligned + (skew ? 8 : 4))};
#pragma unroll
        for (int i = 0; i < 2; i++) q[i] = __funnelshift_r(words[i], words[i + 1], 8 * skew);
    }

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint32_t exponent = block[kBlockBytes * slab + 17 * (t / 2)];
        const half2 scale = __float2half2_rn(bits_as<float>(min(exponent, kMaxExponent) << 23));
        uint32_t q[2];
        load_codes(block, slab, t, q);
#pragma unroll
        for (int i = 0; i < 8; i++)
            w[i] = scaled(__hmul2(four_bit_floats(q[i % 4 / 2], i % 2, i / 4), __float2half2_rn(0x1p14f)),
                          scale);
    }
};

// Each 16 weights have an 8-bit float as their scale, and 8 bytes with the first run in the low nibbles.
struct NVFP4 : Contiguous {
    static constexpr ggml_type kType = GGML_TYPE_NVFP4;
    static constexpr int kBlockBytes = 36, kAlign = 4;
    static constexpr bool kSwapped = true;

    __device__ static float unit(const uint8_t*) { return 0x1p7f; }

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + kBlockBytes * slab;
        // ggml ignores the sign bit of a scale, and reads 0x7f as zero.
        const uint32_t bits = p[t] == 0x7f ? 0 : p[t] & 0x7f;
        const half2 scale = __hmul2(bits_as<half2>(bits * 0x00800080u), __float2half2_rn(0x1p15f));
#pragma unroll
        for (int i = 0; i < 8; i++)
            w[i] =
                scaled(four_bit_floats(load<uint32_t>(p + 4 + 8 * t + 4 * (i % 4 / 2)), i % 2, i / 4), scale);
    }
};

}  // namespace pydflash::cuda
