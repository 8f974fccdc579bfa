// The types whose weights are plain floats.
#pragma once

#include "kernels/cuda/quants/decoder.cuh"

namespace pydflash::cuda {

template <ggml_type Type>
struct Dense : Contiguous {
    static constexpr ggml_type kType = Type;
    static constexpr int kBlockBytes = 128, kAlign = 16;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + kBlockBytes * slab + 32 * t;
        const uint4 both[2] = {load<uint4>(p), load<uint4>(p + 16)};
        memcpy(w, both, sizeof(both));
    }
};

// Float32 has no tensor-core path; it is only ever read by read_piece.
struct Float32 : Contiguous {
    static constexpr ggml_type kType = GGML_TYPE_F32;
};

// Moved into a half's fields, an 8-bit float is 256 times too small. The two codes for NaN are read as 480.
struct F8_E4M3 : Contiguous {
    static constexpr ggml_type kType = GGML_TYPE_F8_E4M3;
    static constexpr int kBlockBytes = 64, kAlign = 16;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint4 q = load<uint4>(block + kBlockBytes * slab + 16 * t);
        const uint32_t words[4] = {q.x, q.y, q.z, q.w};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint32_t widened = prmt(words[i / 2], 0, i % 2 ? 0xb3a2 : 0x9180);
            w[i] = scaled(bits_as<half2>(widened << 7 & 0xbf80bf80u), __float2half2_rn(256));
        }
    }
};

}  // namespace pydflash::cuda
