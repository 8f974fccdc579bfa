// Dot products in float32, for small matrices and for those that tensor cores cannot read.
#pragma once

#include "kernels/cuda/decoders.cuh"

namespace pydflash::cuda {

template <class D, bool kWhole, int kRows, int kInputs>
__device__ __forceinline__ void add_piece(const Matrix& matrix, int row, const Rows& x, int input, int piece,
                                          float (&sums)[kRows * kInputs]) {
    float w[kRows][2][8];
#pragma unroll
    for (int i = 0; i < kRows; i++) {
        read_piece<D, kWhole>(matrix, min(row + i, matrix.rows - 1), piece, w[i]);
    }
#pragma unroll
    for (int j = 0; j < kInputs; j++) {
        const uint8_t* from = static_cast<uint8_t*>(x.data) + min(input + j, x.count - 1) * x.group_stride;
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            const int r = quarter / 2, at = quarter % 2 * 4;
            const float4 v = load<float4>(from + 4 * (piece_run<D>(piece, r) + at));
#pragma unroll
            for (int i = 0; i < kRows; i++) {
                const float* u = w[i][r] + at;
                float& sum = sums[j * kRows + i];
                sum = fmaf(u[3], v.w, fmaf(u[2], v.z, fmaf(u[1], v.y, fmaf(u[0], v.x, sum))));
            }
        }
    }
}

// Adds this thread's pieces (first, first + step, ...) of kRows matrix rows times kInputs rows of x to
// sums[input * kRows + row]. x is float32, aligned, and padded with zeros to whole slabs. Rows past either
// end repeat the last one.
template <class D, int kRows, int kInputs>
__device__ __forceinline__ void add_products(const Matrix& matrix, int row, const Rows& x, int input,
                                             int first, int step, float (&sums)[kRows * kInputs]) {
    constexpr int kUnroll = kRows * kInputs == 1 ? 5 : 1;
    const int pieces = piece_count(matrix.cols);
    if (has_whole_pieces<D>(matrix)) {
#pragma unroll kUnroll
        for (int piece = first; piece < pieces; piece += step)
            add_piece<D, true, kRows, kInputs>(matrix, row, x, input, piece, sums);
    } else {
#pragma unroll 1
        for (int piece = first; piece < pieces; piece += step)
            add_piece<D, false, kRows, kInputs>(matrix, row, x, input, piece, sums);
    }
}

// The warp's total of sums[lane % N]. Lanes trade halves of their values, so N totals cost about N shuffles.
template <int N, int kHalf = N / 2>
__device__ __forceinline__ float warp_totals(float (&sums)[N]) {
    if constexpr (kHalf > 0) {
        const bool upper = lane_id() & kHalf;
#pragma unroll
        for (int i = 0; i < kHalf; i++) {
            const float low = sums[i], high = sums[kHalf + i];
            sums[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, kHalf);
        }
        return warp_totals<N, kHalf / 2>(sums);
    } else {
#pragma unroll
        for (int step = N; step < 32; step *= 2) sums[0] += __shfl_xor_sync(kAllLanes, sums[0], step);
        return sums[0];
    }
}

}  // namespace pydflash::cuda
