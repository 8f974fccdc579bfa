// Streams a matrix through shared memory for the tensor-core scans.
#pragma once

#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/fold.cuh"

namespace pydflash::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* p) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(p));
}

// Copies the first `bytes` of 16, and fills the rest with zeros.
__device__ __forceinline__ void copy_async(uint8_t* to, const uint8_t* from, int bytes) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(bytes)
                 : "memory");
#else
    *reinterpret_cast<uint4*>(to) = bytes == 16 ? load<uint4>(from) : uint4{};
    for (int i = 0; i < bytes % 16; i++) to[i] = from[i];
#endif
}

__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

constexpr int kMaxStages = 6;

// Waits until at most `groups` of this thread's committed groups are under way.
template <int kMost = kMaxStages - 1>
__device__ __forceinline__ void wait_for_copies(int groups) {
#if __CUDA_ARCH__ >= 800
    if constexpr (kMost > 0) {
        if (groups < kMost) return wait_for_copies<kMost - 1>(groups);
    }
    asm volatile("cp.async.wait_group %0;" ::"n"(kMost) : "memory");
#endif
}

// A warp's 16 rows of the matrix, a chunk of about kAimBytes a row at a time. Rows of most types do not start
// on 16 bytes, so each is copied from the boundary below it, and keeps that skew in shared memory.
template <class D, int kAimBytes>
struct Chunks {
    static constexpr int blocks(int n = 1) { return 2 * n * D::kBlockBytes <= kAimBytes ? blocks(2 * n) : n; }

    static constexpr int kSlabs = blocks() * D::kBlockSlabs;
    static constexpr int kBytes = blocks() * D::kBlockBytes;
    static constexpr int kCopies = ceil_div(kBytes + 16 - D::kAlign, 16);
    static constexpr int kStride = 16 * (kCopies | 1);  // an odd count spreads 8 rows over all banks
    static constexpr int kWarpBytes = 16 * kStride;

    __host__ __device__ static int count(const Matrix& matrix) { return ceil_div(matrix.cols, kSlab * kSlabs); }

    static bool readable(const Matrix& matrix) {
        return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && matrix.stride % D::kAlign == 0;
    }

    // What lies past the end of a row, or of the matrix, becomes zeros, which decode to zeros.
    __device__ __forceinline__ static void fetch(uint8_t* to, const Matrix& matrix, int first_row, int chunk) {
        const unsigned stride = matrix.stride, begin = chunk * kBytes;
        const int rows = matrix.rows - first_row;
        const uint8_t* from = static_cast<const uint8_t*>(matrix.data) + static_cast<size_t>(first_row) * stride;
        const auto copy = [&](unsigned i, bool at_edge) {
            const unsigned row = i / kCopies, column = 16 * (i % kCopies);
            const unsigned offset = (row * stride + column + begin) & (D::kAlign < 16 ? ~15u : ~0u);
            const int left = row < rows ? static_cast<int>((row + 1) * stride - offset) : 0;
            const int bytes = at_edge ? max(0, min(16, left)) : 16;
            copy_async(to + (kCopies % 2 ? 16 * i : row * kStride + column), from + (bytes ? offset : 0), bytes);
        };
        if (rows > 16 && begin + kBytes <= stride) {
#pragma unroll
            for (int round = 0; round < ceil_div(16 * kCopies, 32); round++) {
                if (32 * round + 32 <= 16 * kCopies || lane_id() < 16) copy(32 * round + lane_id(), false);
            }
        } else if (rows > 0) {
#pragma unroll 1
            for (int i = lane_id(); i < 16 * kCopies; i += 32) copy(i, true);
        }
    }

    // Where this thread's first row starts; its second is 8 * kStride on, with the same skew.
    __device__ __forceinline__ static const uint8_t* mine(const uint8_t* stage, const Matrix& matrix, int chunk) {
        const int row = lane_id() / 4;
        const int skew = (row * static_cast<int>(matrix.stride) + chunk * kBytes) & (16 - D::kAlign);
        return stage + row * kStride + skew;
    }

    // A slab as the A operands of four 16 x 16 products.
    __device__ __forceinline__ static void decode(const uint8_t* row, int slab, uint32_t (&a)[4][4]) {
        Pairs upper, lower;
        D::decode(row, slab, lane_id() % 4, upper);
        D::decode(row + 8 * kStride, slab, lane_id() % 4, lower);
#pragma unroll
        for (int i = 0; i < 16; i++) a[i / 4][i % 4] = i % 2 ? lower[i / 2] : upper[i / 2];
    }
};

// The matrix is dealt out 16 rows at a time, to each block in turn. So all blocks end together, and a stretch of
// likely tokens is spread over all their lists. A block's tile is one such hand for each of its warps.
template <int kWarps>
struct Deal {
    int tiles;
    bool backwards;

    __device__ Deal(const Matrix& matrix, const Pass& pass)
        : tiles(ceil_div(matrix.rows, 16 * kWarps * gridDim.x)), backwards(pass.args.backwards) {}

    __device__ int first_row(int tile, int warp) const {
        return (((backwards ? tiles - 1 - tile : tile) * kWarps + warp) * gridDim.x + blockIdx.x) * 16;
    }

    __device__ LaneTokens tokens(int tile) const {
        return {first_row(tile, lane_id() / 16) + lane_id() % 16, 32 * static_cast<int>(gridDim.x)};
    }
};

// Goes through a block's tiles, a chunk at a time, and around a ring of stages.
struct Cursor {
    int tile = 0, chunk = 0, stage = 0;

    __device__ void advance(int chunks, int stages) {
        if (++stage == stages) stage = 0;
        if (++chunk == chunks) chunk = 0, tile++;
    }
};

// The same in every lane, and known to be: what follows from it can live in uniform registers.
__device__ __forceinline__ int uniform_warp_id() {
    return __shfl_sync(kAllLanes, warp_id(), 0);
}

}  // namespace pydflash::cuda
