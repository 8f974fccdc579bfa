// What the tensor-core scans share.
#pragma once

#include "kernels/cuda/chunks.cuh"
#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/fold.cuh"

namespace pydflash::cuda {

// What becomes of the products of a scan with this decoder.
template <class D, int kWarps>
using ListsFor = std::conditional_t<D::kType == kScreenType, RoughLogits, BlockLists<kWarps, 16 * kWarps>>;

// The matrix is handed out 16 rows at a time, to each block in turn. So all blocks end together, and a
// stretch of likely tokens is spread over all their lists. A block's tile is 16 such rows for each of its
// warps.
template <int kWarps>
struct TileScheduler {
    int tiles;
    bool backwards;

    __device__ TileScheduler(const Matrix& matrix, const Pass& pass)
        : tiles(ceil_div(matrix.rows, 16 * kWarps * gridDim.x)), backwards(pass.args.backwards) {}

    __device__ int first_row(int tile, int warp) const {
        return (((backwards ? tiles - 1 - tile : tile) * kWarps + warp) * gridDim.x + blockIdx.x) * 16;
    }

    __device__ TileTokens tokens(int tile) const {
        return {first_row(tile, 0), 16 * static_cast<int>(gridDim.x), static_cast<unsigned>(tile)};
    }
};

}  // namespace pydflash::cuda
