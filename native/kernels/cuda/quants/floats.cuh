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

}  // namespace pydflash::cuda
