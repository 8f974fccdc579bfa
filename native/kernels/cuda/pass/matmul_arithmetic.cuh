// The one order of arithmetic of a matmul on tensor cores. The few-row kernel and the GEMM both keep it, and
// a vector is a column of its own in every fragment, so its results are the same bits in any pass.
//
// 1. A chunk's 256 products are summed from zero by 16 tensor-core steps, in the decoder's order. wgmma and
//    mma.sync round alike.
// 2. A part of K starts from zero and adds each of its chunks: total = fma(sum * unit, scale, total),
//    with the weights' unit and the activations' scale.
// 3. The parts are added in order. Where they are cut depends on the matrices and the GPU alone.
#pragma once

#include "kernels/cuda/chunks.cuh"
#include "kernels/cuda/pass/activations.cuh"

namespace pydflash::cuda {

template <class D>
constexpr int kChunkWeightBytes = Activations::kSlabs / D::kBlockSlabs * D::kBlockBytes;

// What a kernel knows of one of a launch's matrices.
struct MatmulSegment {
    Source source;
    const uint8_t* activations;
    float* out;
    int64_t part_stride;
    int rows;  // of one expert
    int first_block;
    float bfloat_gain;  // a power of two that brings bfloat16 weights into float16's range
};

// A lane's number, which the compiler must take for a new value. Otherwise it works out every decoder's
// offsets, or every result's address, before the main loop, and runs out of registers.
__device__ __forceinline__ unsigned lane_anew() {
    unsigned lane = threadIdx.x;
    asm volatile("" : "+r"(lane));
    return lane % 32;
}

// A slab of a thread's two rows as float16, which is its share of the A operands of four 16 x 16 products.
template <class D>
__device__ __forceinline__ void decode_weights(const uint8_t* upper, const uint8_t* lower, int slab,
                                               unsigned lane, const uint8_t* table, float bfloat_gain,
                                               uint32_t (&a)[4][4]) {
    Pairs rows[2];
    decode_slab<D>(upper, slab, lane % 4, rows[0], table);
    decode_slab<D>(lower, slab, lane % 4, rows[1], table);
#pragma unroll
    for (int i = 0; i < 16; i++) {
        uint32_t pair = rows[i % 2][i / 2];
        if constexpr (D::kType == GGML_TYPE_BF16) {
            pair = bits_as<uint32_t>(__floats2half2_rn(__uint_as_float(pair << 16) * bfloat_gain,
                                                       __uint_as_float(pair & 0xffff0000u) * bfloat_gain));
        }
        a[i / 4][i % 4] = pair;
    }
}

// The factors of a chunk of a thread's two rows.
template <class D>
__device__ __forceinline__ float2 weight_units(const uint8_t* upper, const uint8_t* lower,
                                               float bfloat_gain) {
    if constexpr (D::kType == GGML_TYPE_BF16) {
        const float inverse = __uint_as_float((254u << 23) - __float_as_uint(bfloat_gain));
        return {inverse, inverse};
    } else if constexpr (requires { D::unit(upper); }) {
        return {D::unit(upper), D::unit(lower)};
    } else {
        return {1, 1};
    }
}

// Adds a fragment's sums over a chunk. Lane (g, t) holds rows g and g + 8, for vectors 2t and 2t + 1.
__device__ __forceinline__ void add_chunk_sums(const float* sums, float2 units, const float* fragment_scales,
                                               float* totals) {
    const float2 scales = reinterpret_cast<const float2*>(fragment_scales)[lane_id() % 4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        totals[i] = fmaf(sums[i] * (i / 2 ? units.y : units.x), i % 2 ? scales.y : scales.x, totals[i]);
}

// Where a lane points ldmatrix to get run r of a slab's first 8 vectors.
__device__ __forceinline__ int fragment_offset(int r) {
    return Activations::unit_offset(lane_id() % 8, 4 * r + lane_id() / 8);
}

// Writes a share of the decoder's codebook, if it has one.
template <class D>
__device__ __forceinline__ void fill_codebook(uint8_t* table, int thread, int threads) {
    if constexpr (table_bytes<D>() > 0) D::fill_table(table, thread, threads);
}

}  // namespace pydflash::cuda
