// Streams a matrix through shared memory for the tensor-core scans.
#pragma once

#include <bit>

#include "kernels/cuda/copy.cuh"
#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/fold.cuh"

namespace pydflash::cuda {

// A matrix as a scan fetches it. The copy engine needs rows that are a multiple of 16 bytes apart, so it takes
// every 2^phase_bits-th row at once.
struct Source {
    CUtensorMap map;
    Matrix matrix;
    int phase_bits;
};

// A warp's 16 rows of the matrix, a chunk of about kAimBytes a row at a time. Rows of most types do not start
// on 16 bytes, so each is copied from the boundary below it, and keeps that skew in shared memory.
template <class D, int kAimBytes>
struct Chunks {
    static constexpr int blocks(int n = 1) { return 2 * n * D::kBlockBytes <= kAimBytes ? blocks(2 * n) : n; }

    static constexpr int kSlabs = blocks() * D::kBlockSlabs;
    static constexpr int kBytes = blocks() * D::kBlockBytes;
    static constexpr int kCopies = ceil_div(kBytes + 16 - D::kAlign, 16);
    static constexpr int kStride = 16 * (kCopies | 1);  // an odd count spreads 8 rows over all banks

    // The copy engine writes to multiples of 128 bytes.
    __host__ __device__ static constexpr int phase_bytes(int bits) { return ((16 >> bits) * kStride + 127) & ~127; }
    static constexpr int kWarpBytes = 16 / D::kAlign * phase_bytes(std::countr_zero(16u / D::kAlign));

    __host__ __device__ static int count(const Matrix& matrix) { return ceil_div(matrix.cols, kSlab * kSlabs); }

    static bool readable(const Matrix& matrix) {
        return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && matrix.stride % D::kAlign == 0;
    }

    static Source source(const Queue& queue, const Matrix& matrix) {
        if (queue.arch < 90 || matrix.rows <= 16 || matrix.stride < kBytes) return {{}, matrix, 0};
        const int bits = 4 - std::countr_zero(matrix.stride | 16);
        const cuuint64_t stride = matrix.stride << bits, rows = matrix.rows >> bits;
        const cuuint32_t box[3] = {kStride / 4, 1, 16u >> bits};
        // Where chunks are an axis of their own, the padding lies outside the array, and is not read.
        return {D::kAlign == 16 ? tensor_map(matrix.data, {kBytes / 4, stride / kBytes, rows}, {kBytes, stride}, box)
                                : tensor_map(matrix.data, {stride / 4, 1, rows}, {stride, stride}, box),
                matrix, bits};
    }

    __device__ __forceinline__ static int place(const Source& source, int row) {
        const int bits = phase_bits(source);
        return (row & ((1 << bits) - 1)) * phase_bytes(bits) + (row >> bits) * kStride;
    }

    // What lies past the end of a row, or of the matrix, becomes zeros, which decode to zeros.
    __device__ __forceinline__ static void fetch(uint8_t* to, Arrival& arrival, const Source& source, int first_row, int chunk) {
        const unsigned stride = source.matrix.stride, begin = chunk * kBytes;
        const int rows = source.matrix.rows - first_row;
        const bool inside = rows > 16 && begin + kBytes <= stride;
        const auto copy = [&](unsigned i, bool at_edge) {
            const unsigned row = i / kCopies, column = 16 * (i % kCopies);
            const unsigned offset = (row * stride + column + begin) & (D::kAlign < 16 ? ~15u : ~0u);
            const int left = row < rows ? static_cast<int>((row + 1) * stride - offset) : 0;
            const int bytes = at_edge ? max(0, min(16, left)) : 16;
            copy_async(to + place(source, row) + column, source.matrix.row(first_row) + (bytes ? offset : 0), bytes);
        };
#if __CUDA_ARCH__ >= 900
        if (lane_id() == 0) {
            const int bits = phase_bits(source);
            arrival.expect(inside ? 16 * kStride : 0);
#pragma unroll 1
            for (int phase = 0; inside && phase < 1 << bits; phase++) {
                const int x = D::kAlign == 16 ? 0 : (phase * stride + begin) / 16 * 4;
                arrival.copy(to + phase * phase_bytes(bits), source.map, x, D::kAlign == 16 ? chunk : 0, first_row >> bits);
            }
        }
#else
#pragma unroll
        for (int round = 0; round < ceil_div(16 * kCopies, 32) && inside; round++) {
            if (32 * round + 32 <= 16 * kCopies || lane_id() < 16) copy(32 * round + lane_id(), false);
        }
#endif
        if (inside || rows <= 0) return;
#pragma unroll 1
        for (int i = lane_id(); i < 16 * kCopies; i += 32) copy(i, true);
    }

    // Where this thread's two rows start. They have the same skew.
    struct Mine {
        const uint8_t *upper, *lower;
    };

    __device__ __forceinline__ static Mine mine(const uint8_t* stage, const Source& source, int chunk) {
        const int row = lane_id() / 4;
        const int skew = (row * static_cast<int>(source.matrix.stride) + chunk * kBytes) & (16 - D::kAlign);
        const uint8_t* upper = stage + place(source, row) + skew;
        return {upper, upper + (8 >> phase_bits(source)) * (kStride / 16) * 16};
    }

    // A slab as the A operands of four 16 x 16 products.
    __device__ __forceinline__ static void decode(Mine rows, int slab, uint32_t (&a)[4][4]) {
        Pairs upper, lower;
        D::decode(rows.upper, slab, lane_id() % 4, upper);
        D::decode(rows.lower, slab, lane_id() % 4, lower);
#pragma unroll
        for (int i = 0; i < 16; i++) a[i / 4][i % 4] = i % 2 ? lower[i / 2] : upper[i / 2];
    }

private:
    __device__ __forceinline__ static int phase_bits(const Source& source) {
#if __CUDA_ARCH__ >= 900
        if (D::kAlign < 16) return source.phase_bits;
#endif
        return 0;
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

    __device__ TileTokens tokens(int tile) const { return {first_row(tile, 0), 16 * static_cast<int>(gridDim.x), tile == 0}; }
};

// Goes through a block's tiles, a chunk at a time, and around a ring of stages.
struct Cursor {
    int tile = 0, chunk = 0, stage = 0, lap = 0;

    __device__ void advance(int chunks, int stages) {
        if (++stage == stages) stage = 0, lap ^= 1;
        if (++chunk == chunks) chunk = 0, tile++;
    }
};

// The same in every lane, and known to be: what follows from it can live in uniform registers.
__device__ __forceinline__ int uniform_warp_id() {
    return __shfl_sync(kAllLanes, warp_id(), 0);
}

}  // namespace pydflash::cuda
