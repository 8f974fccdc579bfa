// The types whose weights are -d, 0 or d.
#pragma once

#include "kernels/cuda/quants/decoder.cuh"

namespace pydflash::cuda {

// Thread t takes weights 8t to 8t + 8 of every 32.
struct Ternary {
    static constexpr int kBlockSlabs = 4, kAlign = 2;
    static constexpr bool kSwapped = true;

    __host__ __device__ static constexpr int run(int slab, int t, int r) {
        return kSlab * slab + 8 * t + 32 * r;
    }

    // The two bits from bit `at` on of each half of a word, less 1, in units of 2^-10.
    __device__ static uint32_t centred(uint32_t word, int at) {
        return scaled(subnormals(word, 0x00030003u << at), __float2half2_rn(1 << (14 - at)),
                      __float2half2_rn(-0x1p-10f));
    }
};

// Each 32 bytes hold four times 32 weights, from the low bits up.
struct TQ2_0 : Ternary {
    static constexpr ggml_type kType = GGML_TYPE_TQ2_0;
    static constexpr int kBlockBytes = 66;

    __device__ static float unit(const uint8_t* block) { return load_half(block + 64) * 0x1p10f; }

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        uint32_t q[2];
        load_words(block + 8 * t, 32 * (slab / 2), q);
#pragma unroll
        for (int i = 0; i < 8; i++) w[i] = centred(q[i % 4 / 2] >> 8 * (i % 2), 4 * (slab % 2) + 2 * (i / 4));
    }
};

// A byte is a fraction of 256 that is read in base 3. There are three stretches, of 32, 16 and 4 bytes. Each
// gives the first digit of all its bytes, then the second, and so on.
struct TQ1_0 : Ternary {
    static constexpr ggml_type kType = GGML_TYPE_TQ1_0;
    static constexpr int kBlockBytes = 54;

    __device__ static float unit(const uint8_t* block) { return load_half(block + 52) * 0x1p10f; }

    // Run `piece` of the thread's eight.
    __device__ static void decode_run(const uint8_t* block, int piece, int t, uint32_t* w) {
        constexpr uint32_t kFractions = 0x00ff00ffu;
        const bool last_stretch = piece == 7 && t >= 2;
        uint32_t q[2];
        load_words(block + (piece < 5 ? 8 * t : 32 + 8 * (t % 2)), 0, q);
        if (piece == 7) {
            const uint32_t last = load<uint16_t>(block + 48) | uint32_t{load<uint16_t>(block + 50)} << 16;
            if (last_stretch) q[0] = q[1] = last;
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t rest = q[i / 2] >> 8 * (i % 2) & kFractions;
            if (piece < 5) {
#pragma unroll
                for (int digit = 0; digit < piece; digit++) rest = rest * 3 & kFractions;
            } else {
                const uint32_t power = last_stretch ? (t % 2 ? 9 : 1) * (i / 2 ? 3 : 1)
                                       : piece == 7 ? 81
                                                    : (piece == 6 ? 9 : 1) * (t / 2 ? 3 : 1);
                rest = rest * power & kFractions;
            }
            w[i] = centred(rest * 3, 8);
        }
    }

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        decode_run(block, 2 * slab, t, w);
        decode_run(block, 2 * slab + 1, t, w + 4);
    }
};

}  // namespace pydflash::cuda
