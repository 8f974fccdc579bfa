// The types with small blocks of evenly spaced codes.
#pragma once

#include "kernels/cuda/quants/decoder.cuh"

namespace pydflash::cuda {

struct Q8_0 : Contiguous {
    static constexpr ggml_type kType = GGML_TYPE_Q8_0;
    static constexpr int kBlockBytes = 68, kAlign = 2;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + 34 * (t / 2);
        const half2 d = __half2half2(load<half>(p + kBlockBytes * slab));
        uint32_t q[4];
        load_words(p + 2 + 16 * (t % 2), kBlockBytes * slab, q);
#pragma unroll
        for (int i = 0; i < 8; i++) w[i] = scaled(byte_pair(q[i / 2] ^ 0x80808080u, i % 2, 128), d);
    }
};

struct Q4_0 : Nibbles {
    static constexpr ggml_type kType = GGML_TYPE_Q4_0;
    static constexpr int kBlockSlabs = 1, kBlockBytes = 36, kAlign = 2;
    static constexpr bool kSwapped = true;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + 18 * (t / 2);
        const half2 d = __half2half2(load<half>(p + kBlockBytes * slab));
        uint32_t q[2];
        load_words(p + 2 + 8 * (t % 2), kBlockBytes * slab, q);
#pragma unroll
        for (int i = 0; i < 8; i++)
            w[i] = scaled(field_pair(q[i % 4 / 2] >> 8 * (i % 2), 4 * (i / 4), 4, 8), d);
    }
};

struct Q4_1 : Nibbles {
    static constexpr ggml_type kType = GGML_TYPE_Q4_1;
    static constexpr int kBlockSlabs = 1, kBlockBytes = 40, kAlign = 4;
    static constexpr bool kSwapped = true;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + 20 * (t / 2) + kBlockBytes * slab;
        const half2 dm = bits_as<half2>(load<uint32_t>(p));
        const uint32_t q[2] = {load<uint32_t>(p + 4 + 8 * (t % 2)), load<uint32_t>(p + 8 + 8 * (t % 2))};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const half2 codes = field_pair(q[i % 4 / 2] >> 8 * (i % 2), 4 * (i / 4), 4, 0);
            w[i] = scaled(codes, __low2half2(dm), __high2half2(dm));
        }
    }
};

// What Q5_0 and Q5_1 share: each run has a byte of fifth bits.
struct FiveBits : Nibbles {
    static constexpr int kBlockSlabs = 1;
    static constexpr bool kSwapped = false;

    // The codes of pair i, each less `zero`. The product moves four bits to bit 4 of a byte each.
    __device__ static half2 codes(const uint32_t (&q)[2], const uint32_t (&fifth)[2], int i, float zero) {
        const int r = i / 4, word = i % 4 / 2;
        const uint32_t spread = word ? (fifth[r] & 0xf0) * 0x00204081u : (fifth[r] & 0x0f) * 0x02040810u;
        const uint32_t bytes = and_or(q[word] >> 4 * r, 0x0f0f0f0fu, spread & 0x10101010u);
        const uint32_t biased = prmt(bytes, in_register(kHalf1024), i % 2 ? 0x5352 : 0x5150);
        return __hsub2(bits_as<half2>(biased), __float2half2_rn(1024 + zero));
    }
};

struct Q5_0 : FiveBits {
    static constexpr ggml_type kType = GGML_TYPE_Q5_0;
    static constexpr int kBlockBytes = 44, kAlign = 2;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + 22 * (t / 2);
        const int offset = kBlockBytes * slab;
        const half2 d = __half2half2(load<half>(p + offset));
        const uint32_t fifth[2] = {p[offset + 2 + t % 2], p[offset + 4 + t % 2]};
        uint32_t q[2];
        load_words(p + 6 + 8 * (t % 2), offset, q);
#pragma unroll
        for (int i = 0; i < 8; i++) w[i] = scaled(codes(q, fifth, i, 16), d);
    }
};

struct Q5_1 : FiveBits {
    static constexpr ggml_type kType = GGML_TYPE_Q5_1;
    static constexpr int kBlockBytes = 48, kAlign = 8;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + 24 * (t / 2) + kBlockBytes * slab;
        const uint2 header = load<uint2>(p), low = load<uint2>(p + 8 + 8 * (t % 2));
        const half2 dm = bits_as<half2>(header.x);
        const uint32_t q[2] = {low.x, low.y};
        const uint32_t fifth[2] = {header.y >> 8 * (t % 2), header.y >> (16 + 8 * (t % 2))};
#pragma unroll
        for (int i = 0; i < 8; i++) w[i] = scaled(codes(q, fifth, i, 0), __low2half2(dm), __high2half2(dm));
    }
};

// A bit for each weight, which is d if it is set and -d if not.
struct Q1_0 : Contiguous {
    static constexpr ggml_type kType = GGML_TYPE_Q1_0;
    static constexpr int kBlockSlabs = 2, kBlockBytes = 18, kAlign = 2;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint32_t negative = load<uint16_t>(block) * 0x10001u ^ 0x80008000u;
        const uint32_t bits = load<uint16_t>(block + 2 + 8 * slab + 2 * t), both = bits >> 1 << 16 | bits;
#pragma unroll
        for (int i = 0; i < 8; i++) w[i] = (both << (15 - 2 * i) & 0x80008000u) ^ negative;
    }
};

struct Q2_0 : Contiguous {
    static constexpr ggml_type kType = GGML_TYPE_Q2_0;
    static constexpr int kBlockBytes = 18, kAlign = 2;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + kBlockBytes * slab;
        const half2 d = __half2half2(load<half>(p));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            // The product puts each code's neighbour at the same place in the upper half.
            const uint32_t byte = prmt(load<uint16_t>(p + 2 + 4 * t + 2 * (i / 4)), 0, 0x4440 + i % 4 / 2);
            w[i] = scaled(field_pair(byte * 0x4001u, 4 * (i % 2), 2, 1), d);
        }
    }
};

struct Screen : Contiguous {
    static constexpr ggml_type kType = kScreenType;
    static constexpr int kBlockBytes = sizeof(ScreenBlock), kAlign = 4;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + kBlockBytes * slab;
        const half2 d = __half2half2(load<half>(p + 2 * (t / 2)));
        const uint32_t codes = load<uint32_t>(p + 4 + 4 * t);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            // 1025.5 is no half, so the lowest field is moved up to where the offset is exact.
            const uint32_t word = i < 4 ? codes << 2 : codes >> 6;
            w[i] = scaled(field_pair(word, 2 + 2 * (i % 4), 2, 1.5f), d);
        }
    }
};

}  // namespace pydflash::cuda
