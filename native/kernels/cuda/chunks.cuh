// Streams a matrix through shared memory, for tensor cores.
#pragma once

#include <bit>

#include "kernels/cuda/copy.cuh"
#include "kernels/cuda/quants/decoder.cuh"

namespace pydflash::cuda {

// A matrix as a kernel fetches it. TMA needs rows that are a multiple of 16 bytes apart, so it
// takes every 2^phase_bits-th row at once.
struct Source {
    CUtensorMap map;
    Matrix matrix;
    int inner_rows, inner_chunks;  // a chunk that starts before both needs no check for the edges
    int phase_bits;
};

// A warp's 16 rows of the matrix, a chunk of about kAimBytes a row at a time. Rows of most types do not start
// on 16 bytes, so each is copied from the boundary below it, and keeps that skew in shared memory.
template <class D, int kAimBytes, Caching kCaching = Caching::kNormal>
struct Chunks {
    using Decoder = D;

    static constexpr int blocks(int n = 1) { return 2 * n * D::kBlockBytes <= kAimBytes ? blocks(2 * n) : n; }

    static constexpr int kSlabs = blocks() * D::kBlockSlabs;
    static constexpr int kBytes = blocks() * D::kBlockBytes;
    static constexpr int kCopies = ceil_div(kBytes + 16 - D::kAlign, 16);
    static constexpr int kStride = 16 * (kCopies | 1);  // an odd count spreads 8 rows over all banks

    static constexpr int kSkewMask = 16 - D::kAlign;

    // TMA writes to multiples of 128 bytes.
    __host__ __device__ static constexpr int phase_bytes(int bits) {
        return ((16 >> bits) * kStride + 127) & ~127;
    }
    static constexpr int kWarpBytes = 16 / D::kAlign * phase_bytes(std::countr_zero(16u / D::kAlign));

    __host__ __device__ static int count(const Matrix& matrix) {
        return ceil_div(matrix.cols, kSlab * kSlabs);
    }

    static bool readable(const Matrix& matrix) {
        return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && matrix.stride % D::kAlign == 0;
    }

    static Source source(const Queue& queue, const Matrix& matrix) {
        const int chunks = matrix.stride / kBytes;
        // Without TMA, a row's last copy may reach into the next row.
        if (queue.arch < 90 || matrix.rows < 16 || !chunks) return {{}, matrix, matrix.rows - 16, chunks, 0};
        const int bits = 4 - std::countr_zero(matrix.stride | 16);
        const cuuint64_t stride = matrix.stride << bits, rows = matrix.rows >> bits;
        const cuuint32_t box[3] = {kStride / 4, 1, 16u >> bits};
        // Where chunks are an axis of their own, the padding lies outside the array, and is not read.
        return {D::kAlign == 16
                    ? tensor_map(matrix.data, {kBytes / 4, stride / kBytes, rows}, {kBytes, stride}, box,
                                 kCaching)
                    : tensor_map(matrix.data, {stride / 4, 1, rows}, {stride, stride}, box, kCaching),
                matrix, matrix.rows - 15, chunks, bits};
    }

    __device__ __forceinline__ static int place(const Source& source, int row) {
        const int bits = phase_bits(source);
        return (row & ((1 << bits) - 1)) * phase_bytes(bits) + (row >> bits) * kStride;
    }

    // By a whole warp. On Hopper, `arrival` then waits for these copies too.
    __device__ __forceinline__ static void fetch(uint8_t* to, Mbarrier& arrival, const Source& source,
                                                 int first_row, int chunk, unsigned lane = lane_id()) {
        if (first_row < source.inner_rows && chunk < source.inner_chunks) [[likely]]
            return fetch_inner(to, arrival, source, first_row, chunk, lane);
        fetch_edge(to, source, first_row, chunk, lane);
        arrival.expect_own_copies();
    }

    __device__ __forceinline__ static void fetch_inner(uint8_t* to, Mbarrier& arrival, const Source& source,
                                                       int first_row, int chunk, unsigned lane) {
#if __CUDA_ARCH__ >= 900
        if (!elected()) return;
        const int bits = phase_bits(source);
        arrival.expect(16 * kStride);
        if constexpr (D::kAlign == 16) {
            arrival.copy<kCaching>(to, source.map, 0, chunk, first_row);
        } else {
#pragma unroll 1
            for (unsigned phase = 0, at = chunk * kBytes; phase < 1u << bits;
                 phase++, at += source.matrix.stride) {
                arrival.copy<kCaching>(to + phase * phase_bytes(bits), source.map, at / 16 * 4, 0,
                                       first_row >> bits);
            }
        }
#else
        // Four lanes share a row, so each needs only two addresses.
#pragma unroll
        for (unsigned half = 0; half < 2; half++) {
            const unsigned row = lane / 4 + 8 * half, stride = source.matrix.stride;
            const unsigned offset = (row * stride + chunk * kBytes) & (D::kAlign < 16 ? ~15u : ~0u);
            const uint8_t* from = source.matrix.row(first_row) + (offset + 16 * (lane % 4));
#pragma unroll
            for (int i = 0; i < kCopies; i += 4)
                copy_async_if(i + lane % 4 < kCopies, to + row * kStride + 16 * (i + lane % 4),
                              from + 16 * i);
        }
#endif
    }

    // What lies past the end of a row, or of the matrix, becomes zeros, which decode to zeros. Every tile
    // comes here if its rows do not end with a chunk, so two lanes share a row, and find its address once.
    __device__ __forceinline__ static void fetch_edge(uint8_t* to, const Source& source, int first_row,
                                                      int chunk, unsigned lane) {
        const Matrix& matrix = source.matrix;
        if (first_row >= matrix.rows) return;
        const unsigned row = lane / 2, stride = matrix.stride, column = 16 * (lane % 2);
        const unsigned offset = (row * stride + column + chunk * kBytes) & (D::kAlign < 16 ? ~15u : ~0u);
        const int left = first_row + row < matrix.rows ? static_cast<int>((row + 1) * stride - offset) : 0;
        const uint8_t *const first = matrix.row(first_row), *const end = matrix.row(matrix.rows);
        to += place(source, row) + column;
#pragma unroll 1
        for (int at = 0; at + column < 16 * kCopies; at += 32) {
            const int bytes = max(0, min(16, left - at));
            const uint8_t* from = first + (bytes ? offset + at : 0);
            from + 16 > end ? copy_now(to + at, from, bytes) : copy_async(to + at, from, bytes);
        }
    }

    // Where this thread's two rows start. They have the same skew.
    struct Mine {
        const uint8_t *upper, *lower;
    };

    __device__ __forceinline__ static Mine mine(const uint8_t* fetched, const Source& source, int chunk,
                                                unsigned lane = lane_id()) {
        const int row = lane / 4;
        const int skew = (row * static_cast<int>(source.matrix.stride) + chunk * kBytes) & kSkewMask;
        const uint8_t* upper = fetched + place(source, row) + skew;
        return {upper, upper + (8 >> phase_bits(source)) * (kStride / 16) * 16};
    }

    // A slab as the A operands of four 16 x 16 products. `table` is the decoder's codebook, if it has one.
    __device__ __forceinline__ static void decode(Mine rows, int slab, uint32_t (&a)[4][4],
                                                  const uint8_t* table = nullptr) {
        Pairs upper, lower;
        decode_slab<D>(rows.upper, slab, lane_id() % 4, upper, table);
        decode_slab<D>(rows.lower, slab, lane_id() % 4, lower, table);
#pragma unroll
        for (int i = 0; i < 16; i++) a[i / 4][i % 4] = i % 2 ? lower[i / 2] : upper[i / 2];
    }

    __device__ __forceinline__ static int phase_bits(const Source& source) {
#if __CUDA_ARCH__ >= 900
        if (D::kAlign < 16) return source.phase_bits;
#endif
        return 0;
    }
};

// A place in a ring of stages. The stage's mbarriers wait on the parity.
struct RingState {
    int stage = 0, parity = 0;

    __device__ static RingState after(int steps, int stages) { return {steps % stages, steps / stages % 2}; }

    __device__ void advance(int stages) {
        if (++stage == stages) stage = 0, parity ^= 1;
    }
};

}  // namespace pydflash::cuda
