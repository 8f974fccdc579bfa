// The K-quants. The matmul's decoders give weights in a unit of the block's own, which saves about a third of
// the instructions. The heads' widest scans have no registers for a unit, so their three types also have a
// decoder without one.
#pragma once

#include "kernels/cuda/quants/decoder.cuh"

namespace pydflash::cuda {

// What Q4_K and Q5_K share: a slab is two sub-blocks, each with a 6-bit scale and a 6-bit minimum.
struct ScalesAndMins {
    static constexpr int kBlockSlabs = 4, kAlign = 16;

    __host__ __device__ static constexpr int run(int slab, int t, int r) {
        return kSlab * slab + 8 * t + 32 * r;
    }

    __device__ static void unpack(const uint8_t* block, int slab, half2 (&scale)[2], half2 (&shift)[2]) {
        const uint4 header = load<uint4>(block);
        const auto six_bits = [&](uint32_t first_four, uint32_t low_bits) {
            const uint32_t bytes = slab < 2 ? first_four & 0x3f3f3f3fu
                                            : (low_bits & 0x0f0f0f0fu) | (first_four >> 2 & 0x30303030u);
            return byte_pair(bytes, slab % 2, 0);
        };
        const half2 d = bits_as<half2>(header.x);
        const half2 scales = __hmul2(six_bits(header.y, header.w), __low2half2(d));
        const half2 shifts = __hmul2(six_bits(header.z, header.w >> 4), __hneg2(__high2half2(d)));
        scale[0] = __low2half2(scales), scale[1] = __high2half2(scales);
        shift[0] = __low2half2(shifts), shift[1] = __high2half2(shifts);
    }
};

struct ScanQ4_K : ScalesAndMins {
    static constexpr ggml_type kType = GGML_TYPE_Q4_K;
    static constexpr int kBlockBytes = 144;
    static constexpr bool kSwapped = true;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        half2 scale[2], shift[2];
        unpack(block, slab, scale, shift);
        const uint2 q = load<uint2>(block + 16 + 32 * slab + 8 * t);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint32_t word = (i % 4 < 2 ? q.x : q.y) >> 8 * (i % 2);
            w[i] = scaled(field_pair(word, 4 * (i / 4), 4, 0), scale[i / 4], shift[i / 4]);
        }
    }
};

struct ScanQ5_K : ScalesAndMins {
    static constexpr ggml_type kType = GGML_TYPE_Q5_K;
    static constexpr int kBlockBytes = 176;
    static constexpr bool kSwapped = false;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        half2 scale[2], shift[2];
        unpack(block, slab, scale, shift);
        const uint2 high = load<uint2>(block + 16 + 8 * t), low = load<uint2>(block + 48 + 32 * slab + 8 * t);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int r = i / 4;
            const uint32_t l = i % 4 < 2 ? low.x : low.y, h = i % 4 < 2 ? high.x : high.y;
            const uint32_t fifth = __funnelshift_r(h, h, 2 * slab + r - 4);
            const uint32_t bytes = and_or(l >> 4 * r, 0x0f0f0f0fu, fifth & 0x10101010u);
            w[i] = scaled(byte_pair(bytes, i % 2, 0), scale[r], shift[r]);
        }
    }
};

struct ScanQ6_K {
    static constexpr ggml_type kType = GGML_TYPE_Q6_K;
    static constexpr int kBlockSlabs = 4, kBlockBytes = 210, kAlign = 2;
    static constexpr bool kSwapped = false;

    __host__ __device__ static constexpr int run(int slab, int t, int r) {
        return 128 * (slab / 2) + 32 * (slab % 2) + 8 * t + 64 * r;
    }

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        uint32_t low[2], high[2];
        load_words(block + 8 * t, 32 * slab, low);
        load_words(block + 8 * t, 128 + 32 * (slab / 2), high);
        const uint8_t* s = block + 192 + 8 * (slab / 2) + 2 * (slab % 2) + t / 2;
        const half2 integers = byte_pair(__byte_perm(s[0], s[4], 0x40) ^ 0x8080u, 0, 128);
        const half2 scales = __hmul2(integers, __half2half2(load<half>(block + 208)));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int r = i / 4, word = i % 4 / 2;
            const uint32_t top = __funnelshift_r(high[word], high[word], 2 * (slab % 2) + 4 * r - 4);
            const uint32_t bytes = and_or(low[word] >> 4 * r, 0x0f0f0f0fu, top & 0x30303030u);
            w[i] = scaled(byte_pair(bytes, i % 2, 32), r ? __high2half2(scales) : __low2half2(scales));
        }
    }
};

// The d of a block that has a d and a dmin, unless it is next to nothing beside that dmin.
__device__ __forceinline__ float measure_of(uint32_t d_and_dmin) {
    const float2 d = __half22float2(bits_as<half2>(d_and_dmin));
    return fmaxf(fmaxf(fabsf(d.x), fabsf(d.y) * 0x1p-10f), 0x1p-40f);
}

// Each 16 weights have a byte with a 4-bit scale and a 4-bit minimum. Each 32 bytes of codes hold four times
// 32 weights, from the low bits up.
struct Q2_K : Contiguous {
    static constexpr ggml_type kType = GGML_TYPE_Q2_K;
    static constexpr int kBlockSlabs = 4, kBlockBytes = 84, kAlign = 4;
    static constexpr bool kSwapped = true;

    __device__ static float unit(const uint8_t* block) {
        return measure_of(load<uint32_t>(block + 80)) * 0x1p12f;
    }

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint32_t d_and_dmin = load<uint32_t>(block + 80);
        const float2 d = __half22float2(bits_as<half2>(d_and_dmin));
        const float inverse = quick_inverse(measure_of(d_and_dmin));
        const half2 factors =
            __floats2half2_rn(d.x * inverse * (t < 2 ? 0x1p12f : 0x1p10f), d.y * inverse * -0x1p-12f);
        const float down = slab % 2 ? 1.0f / 16 : 1;
        const uint32_t biased = and_or(block[4 * slab + t] * 0x1001u, 0x000f000fu, kHalf1024);
        const half2 integers = __hfma2(bits_as<half2>(biased), __floats2half2_rn(down, 1),
                                       __floats2half2_rn(-1024 * down, -1024));
        const half2 both = __hmul2(integers, factors);
        const uint32_t mask = 0x00030003u << (4 * (slab % 2) + (t & 2));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint32_t word = load<uint32_t>(block + 16 + 32 * (slab / 2) + 16 * (t % 2) + 4 * (i / 2));
            w[i] = scaled(subnormals(word >> 8 * (i % 2), mask), __low2half2(both), __high2half2(both));
        }
    }
};

// The low two bits lie as in Q2_K, and 32 bytes hold the third bits. A thread's two runs are 128 columns
// apart, so their third bits and their scales are the two nibbles of the same bytes.
struct Q3_K {
    static constexpr ggml_type kType = GGML_TYPE_Q3_K;
    static constexpr int kBlockSlabs = 4, kBlockBytes = 110, kAlign = 2;
    static constexpr bool kSwapped = true;

    __host__ __device__ static constexpr int run(int slab, int t, int r) {
        return 32 * slab + 8 * t + 128 * r;
    }

    __device__ static float unit(const uint8_t* block) { return load_half(block + 108) * 0x1p14f; }

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        uint32_t third[2], first[2], second[2];
        load_words(block + 8 * t, 0, third);
        load_words(block + 8 * t, 32, first);
        load_words(block + 8 * t, 64, second);
        const uint32_t low = block[96 + 2 * slab + t / 2], high = block[104 + 2 * (slab % 2) + t / 2];
        const uint32_t top = and_or(high * (0x1001u << (slab < 2 ? 4 : 2)), 0x00300030u, kHalf1024);
        const half2 integers =
            __hsub2(bits_as<half2>(and_or(low * 0x1001u, 0x000f000fu, top)), __float2half2_rn(1024 + 32));
        const half2 scales = __hmul2(integers, __floats2half2_rn(0x1p10f, 0x1p6f));
        const half2 shifts = __hmul2(integers, __float2half2_rn(-4 * 0x1p-14f));
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int word = i / 2;
            const uint32_t both = slab < 2 ? select_bits(0x0f0f0f0fu, first[word], second[word] << 4)
                                           : select_bits(0x0f0f0f0fu, first[word] >> 4, second[word]);
            const uint32_t thirds = slab < 2 ? third[word] << (2 - slab) : third[word] >> (slab - 2);
            const uint32_t codes = select_bits(0x33333333u, both >> 2 * (slab % 2), thirds) >> 8 * (i % 2);
            w[i] = scaled(subnormals(codes, 0x00070007u), __low2half2(scales), __low2half2(shifts));
            w[4 + i] = scaled(subnormals(codes, 0x00700070u), __high2half2(scales), __high2half2(shifts));
        }
    }
};

// What Q4_K and Q5_K share in the matmul.
struct OwnScalesAndMins : OwnSlab {
    static constexpr int kAlign = 16;
    static constexpr bool kSwapped = true;

    __device__ static float measure(const uint8_t* block) { return measure_of(load<uint4>(block).x); }

    __device__ static float unit(const uint8_t* block) { return measure(block) * 0x1p14f; }

    // The 8 bytes for `step`, of the 32 from `offset` on.
    __device__ static uint2 load_step(const uint8_t* block, int offset, int step) {
        const uint4 both = load<uint4>(block + offset + step / 2 * 16);
        return step % 2 ? uint2{both.z, both.w} : uint2{both.x, both.y};
    }

    // The codes of run 1 are 16 times too large.
    __device__ static void unpack(const uint8_t* block, int t, half2 (&scale)[2], half2 (&shift)[2]) {
        const uint4 header = load<uint4>(block);
        const auto own = [&](uint32_t bytes) { return prmt(bytes, 0, t % 2 ? 0x4342 : 0x4140); };
        const auto six_bits = [&](uint32_t first_four, uint32_t low_bits) {
            const uint32_t low = and_or(low_bits, t < 2 ? 0 : 0x000f000fu, kHalf1024);
            const uint32_t biased =
                and_or(own(first_four) >> (t & 2), t < 2 ? 0x003f003fu : 0x00300030u, low);
            return __hsub2(bits_as<half2>(biased), __float2half2_rn(1024));
        };
        const float inverse = quick_inverse(measure(block));
        const float2 d = __half22float2(bits_as<half2>(header.x));
        const float top = d.x * inverse * 0x1p10f;
        const half2 scales = __hmul2(six_bits(header.y, own(header.w)), __floats2half2_rn(top, top / 16));
        const half2 shifts =
            __hmul2(six_bits(header.z, own(header.w) >> 4), __float2half2_rn(d.y * inverse * -0x1p-14f));
        scale[0] = __low2half2(scales), scale[1] = __high2half2(scales);
        shift[0] = __low2half2(shifts), shift[1] = __high2half2(shifts);
    }
};

struct Q4_K : OwnScalesAndMins {
    static constexpr ggml_type kType = GGML_TYPE_Q4_K;
    static constexpr int kBlockBytes = ScanQ4_K::kBlockBytes;

    __device__ static void decode(const uint8_t* block, int step, int t, Pairs& w) {
        half2 scale[2], shift[2];
        unpack(block, t, scale, shift);
        const uint2 q = load_step(block, 16 + 32 * t, step);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint32_t word = (i % 4 < 2 ? q.x : q.y) >> 8 * (i % 2);
            w[i] = scaled(subnormals(word, 0x000f000fu << 4 * (i / 4)), scale[i / 4], shift[i / 4]);
        }
    }
};

struct Q5_K : OwnScalesAndMins {
    static constexpr ggml_type kType = GGML_TYPE_Q5_K;
    static constexpr int kBlockBytes = ScanQ5_K::kBlockBytes;

    __device__ static void decode(const uint8_t* block, int step, int t, Pairs& w) {
        half2 scale[2], shift[2];
        unpack(block, t, scale, shift);
        const uint2 high = load_step(block, 16, step), low = load_step(block, 48 + 32 * t, step);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            // A low nibble gets its fifth bit within its byte, and a high one from the byte beside it.
            const uint32_t l = i < 2 ? low.x : low.y, h = i < 2 ? high.x : high.y;
            const uint32_t first =
                select_bits(0x0f0f0f0fu, l, __funnelshift_r(h, h, 2 * t - 4)) >> 8 * (i % 2);
            const uint32_t second = prmt(l, h >> (2 * t + 1), i % 2 ? 0x7351 : 0x6240);
            w[i] = scaled(subnormals(first, 0x001f001fu), scale[0], shift[0]);
            w[4 + i] = scaled(subnormals(second, 0x01f001f0u), scale[1], shift[1]);
        }
    }
};

struct Q6_K : ScanQ6_K {
    __device__ static float unit(const uint8_t* block) { return load_half(block + 208) * 0x1p16f; }

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        uint32_t low[2], high[2];
        load_words(block + 8 * t, 32 * slab, low);
        load_words(block + 8 * t, 128 + 32 * (slab / 2), high);
        const uint8_t* s = block + 192 + 8 * (slab / 2) + 2 * (slab % 2) + t / 2;
        const uint32_t biased = __byte_perm(s[0], s[4], 0x5410) ^ (kHalf1024 | 0x00800080u);
        const half2 integers = __hsub2(bits_as<half2>(biased), __float2half2_rn(1024 + 128));
        const half2 scales = __hmul2(integers, __float2half2_rn(0x1p8f));
        const half2 shifts = __hmul2(integers, __float2half2_rn(-32 * 0x1p-16f));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int r = i / 4, word = i % 4 / 2;
            const uint32_t top = __funnelshift_r(high[word], high[word], 2 * (slab % 2) + 4 * r - 4);
            const uint32_t bytes = and_or(low[word] >> 4 * r, 0x0f0f0f0fu, top & 0x30303030u);
            w[i] = scaled(subnormal_pair(bytes, i % 2), r ? __high2half2(scales) : __low2half2(scales),
                          r ? __high2half2(shifts) : __low2half2(shifts));
        }
    }
};

}  // namespace pydflash::cuda
