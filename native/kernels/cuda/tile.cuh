// The products of a tensor-core scan's tile: who holds which, and the screen's way with them.
#pragma once

#include "kernels/cuda/launchers.cuh"

namespace pydflash::cuda {

// Warp w has the 16 tokens from first + w * step on.
struct TileTokens {
    int first, step;
    unsigned number;  // among the block's tiles

    __device__ int at(int place) const { return first + place / 16 * step + place % 16; }
};

// Where a thread's i-th product lies in the tile.
__device__ __forceinline__ int row_of(int i) {
    return i / 4 * 8 + 2 * (lane_id() % 4) + i % 2;
}

__device__ __forceinline__ int place_of(int i) {
    return 16 * warp_id() + lane_id() / 4 + i % 4 / 2 * 8;
}

// Stands in for BlockLists in the scan of a screen. A shortlist is so long that most products would reach a
// block's lists, and it costs less to write them all out.
class RoughLogits {
public:
    __host__ __device__ static constexpr int bytes(int, int) { return 0; }

    __device__ RoughLogits(const Pass& pass, uint8_t*, int) : pass_(pass) {}

    template <int N>
    __device__ __forceinline__ void fold_fragments(const float (&products)[N], TileTokens tile) const {
        const Rows& rough = pass_.rough;
#pragma unroll
        for (int i = 0; i < N; i++) {
            uint8_t* row = static_cast<uint8_t*>(rough.data) + row_of(i) * rough.group_stride;
            if (const int token = tile.at(place_of(i)); row_of(i) < pass_.count && token < pass_.args.vocab)
                store_float(row, GGML_TYPE_BF16, token, products[i]);
        }
    }

    __device__ void prefetch_base(TileTokens) const {}
    __device__ void publish() const {}

private:
    const Pass& pass_;
};

}  // namespace pydflash::cuda
