// Runs of 8 values in a cell of the attention cache, in ggml's layouts.
#pragma once

#include "kernels/cuda/quants/decoder.cuh"

namespace pydflash::cuda {

constexpr float kLargestHalf = 65504;

constexpr bool is_cache_type(ggml_type type) {
    return type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_BF16 ||
           type == GGML_TYPE_Q8_0 || type == GGML_TYPE_Q4_0;
}

constexpr bool is_quantised_cache(ggml_type type) {
    return type == GGML_TYPE_Q8_0 || type == GGML_TYPE_Q4_0;
}

constexpr int cache_bytes(ggml_type type, int cols) {
    if (is_quantised_cache(type)) return cols / 32 * (type == GGML_TYPE_Q8_0 ? 34 : 18);
    return cols * (type == GGML_TYPE_F32 ? 4 : 2);
}

// An infinity would become NaN in the rows that mask it, so large values are clamped.
__device__ __forceinline__ uint32_t pack_halves(float low, float high, bool keep_nan = false) {
#if __CUDA_ARCH__ >= 800
    uint32_t both;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(low), "f"(high));
    return keep_nan ? both
                    : bits_as<uint32_t>(__hmax2(bits_as<half2>(both), __float2half2_rn(-kLargestHalf)));
#else
    const auto clamped = [&](float x) {
        return keep_nan && isnan(x) ? x : fminf(fmaxf(x, -kLargestHalf), kLargestHalf);
    };
    return bits_as<uint32_t>(__floats2half2_rn(clamped(low), clamped(high)));
#endif
}

__device__ __forceinline__ uint4 pack_halves(const float (&v)[8], bool keep_nan = false) {
    const auto pair = [&](int i) { return pack_halves(v[i], v[i + 1], keep_nan); };
    return {pair(0), pair(2), pair(4), pair(6)};
}

// The run from `col` on, as float16.
template <ggml_type kType>
__device__ __forceinline__ uint4 load_cache_run(const uint8_t* cell, int col, bool keep_nan) {
    if constexpr (kType == GGML_TYPE_F16) {
        return load<uint4>(cell + 2 * col);
    } else if constexpr (kType == GGML_TYPE_F32 || kType == GGML_TYPE_BF16) {
        float v[8];
        load_whole_run<8>(cell, kType, col, v);
        return pack_halves(v, keep_nan);
    } else {
        constexpr bool kBytes = kType == GGML_TYPE_Q8_0;
        const uint8_t* block = cell + col / 32 * (kBytes ? 34 : 18);
        const half2 d = __half2half2(load<half>(block));
        uint32_t words[2], pairs[4];
        load_words(block + 2, col % (kBytes ? 32 : 16), words);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t bytes =
                kBytes ? words[i / 2] ^ 0x80808080u : words[i / 2] >> col % 32 / 16 * 4 & 0x0f0f0f0fu;
            pairs[i] = scaled(byte_pair(bytes, i % 2, kBytes ? 128 : 8), d);
        }
        return {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
}

// Calls f with the type as a constant.
template <class F>
__device__ __forceinline__ void with_cache_type(ggml_type type, F f) {
    switch (type) {
        case GGML_TYPE_F16: return f(std::integral_constant<ggml_type, GGML_TYPE_F16>{});
        case GGML_TYPE_BF16: return f(std::integral_constant<ggml_type, GGML_TYPE_BF16>{});
        case GGML_TYPE_Q8_0: return f(std::integral_constant<ggml_type, GGML_TYPE_Q8_0>{});
        case GGML_TYPE_Q4_0: return f(std::integral_constant<ggml_type, GGML_TYPE_Q4_0>{});
        default: return f(std::integral_constant<ggml_type, GGML_TYPE_F32>{});
    }
}

// Gives `store` each of the 8 runs of two blocks of Q8_0 or Q4_0, as float16. The pair starts on a word. So
// the second block's codes do too, while the first one's start two bytes into a word.
template <ggml_type kType, class F>
__device__ __forceinline__ void decode_cache_blocks(const uint8_t* blocks, F store) {
    constexpr bool kBytes = kType == GGML_TYPE_Q8_0;
    constexpr int kWords = kBytes ? 17 : 9;
    uint32_t words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; i++) words[i] = load<uint32_t>(blocks + 4 * i);
    const half2 scales[2] = {__low2half2(bits_as<half2>(words[0])),
                             __high2half2(bits_as<half2>(words[kWords / 2]))};
#pragma unroll
    for (int run = 0; run < 8; run++) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int at = run / 4 * kWords + 1 + run % (kBytes ? 4 : 2) * 4 + i;  // in pairs of bytes
            const half2 codes = kBytes ? byte_pair(words[at / 2] ^ 0x80808080u, at % 2, 128)
                                       : field_pair(__byte_perm(words[at / 2], 0, at % 2 ? 0x4342 : 0x4140),
                                                    run % 4 / 2 * 4, 4, 8);
            pairs[i] = scaled(codes, scales[run / 4]);
        }
        store(run, uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
    }
}

// A whole warp stores runs, four neighbouring lanes to a block of 32. Those that are not `real` only take
// part.
__device__ __forceinline__ void store_cache_run(ggml_type type, uint8_t* cell, int col, const float (&v)[8],
                                                bool real, bool keep_nan) {
    if (type == GGML_TYPE_F16) [[likely]] {
        if (real) *reinterpret_cast<uint4*>(cell + 2 * col) = pack_halves(v, keep_nan);
        return;
    }
    if (type == GGML_TYPE_F32 || type == GGML_TYPE_BF16) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (real) store_float(cell, type, col + i, v[i]);
        }
        return;
    }
    // The block's value of the largest magnitude, with its sign. It must stay finite as float16, even after
    // the scale has been rounded up.
    const auto finite = [&](int i) { return isnan(v[i]) ? 0 : fminf(fmaxf(v[i], -65000), 65000); };
    const auto larger = [](float a, float b) {
        return fabsf(a) > fabsf(b) || (fabsf(a) == fabsf(b) && a < b) ? a : b;
    };
    float top = 0;
    bool has_nan = false;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        top = larger(finite(i), top);
        has_nan |= isnan(v[i]);
    }
    const bool block_is_nan = __ballot_sync(kAllLanes, has_nan && keep_nan) >> (lane_id() & ~3) & 15;
    for (int step = 1; step < 4; step *= 2) top = larger(top, __shfl_xor_sync(kAllLanes, top, step));

    const bool bytes = type == GGML_TYPE_Q8_0;
    const float d = bytes ? fabsf(top) / 127 : top / -8, inverse = d ? 1 / d : 0;
    uint8_t* block = cell + col / 32 * (bytes ? 34 : 18);
    if (real && col % 32 == 0) *reinterpret_cast<half*>(block) = __float2half(block_is_nan ? NAN : d);
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const int code = bytes ? __float2int_rn(finite(i) * inverse)
                               : min(15, static_cast<int>(fmaf(finite(i), inverse, 8.5f)));
        const int later =
            __shfl_down_sync(kAllLanes, code, 2);  // 16 columns on, which Q4_0 keeps in the high nibble
        if (real && (bytes || col % 32 < 16)) block[2 + col % 32 + i] = bytes ? code : code | later << 4;
    }
}

}  // namespace pydflash::cuda
