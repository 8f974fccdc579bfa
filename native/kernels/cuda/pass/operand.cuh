// A product's input as tensor cores take it, which a pipeline writes and the product kernel reads.
//
// Vectors come in groups of 8, the width of a fragment. A group's chunk of 256 columns is 8 pieces for each
// term, and then each vector's scale in 16 bytes. A piece is 512 bytes, 16 for each lane of a warp: a run of
// 8 columns of a vector. The scale is a power of two that takes the chunk's largest value to the top of
// float16's range, so no activation overflows. Weights of 16 bits are exact, so for them further terms hold
// what rounding has left.
#pragma once

#include "kernels/cuda/quants/all.cuh"

namespace pydflash::cuda {

struct OperandFormat {
    // Which runs a decoder's threads take: those of Contiguous, Nibbles or OwnSlab, or every fourth.
    enum Order { kContiguous, kNibbles, kOwnSlab, kStrided };

    Order order;
    bool swapped;
    int terms;  // 3 are bfloat16, and fewer float16

    template <class D>
    __host__ __device__ static constexpr OperandFormat of() {
        const Order order = std::is_base_of_v<Contiguous, D> ? kContiguous
                            : std::is_base_of_v<Nibbles, D>  ? kNibbles
                            : std::is_base_of_v<OwnSlab, D>  ? kOwnSlab
                                                             : kStrided;
        return {order, D::kSwapped, D::kType == GGML_TYPE_BF16 ? 3 : D::kType == GGML_TYPE_F16 ? 2 : 1};
    }

    // As the number that a program holds.
    __host__ __device__ constexpr int number() const { return order | swapped << 2 | terms << 3; }
    __host__ __device__ static constexpr OperandFormat from(int number) {
        return {static_cast<Order>(number & 3), (number & 4) != 0, number >> 3};
    }

    static constexpr int kPieceBytes = 512, kTermBytes = 8 * kPieceBytes;

    __host__ __device__ constexpr int scales_offset() const { return terms * kTermBytes; }
    __host__ __device__ constexpr int chunk_bytes() const { return scales_offset() + 128; }
    __host__ __device__ constexpr size_t group_bytes(int cols) const {
        return static_cast<size_t>(ceil_div(cols, kChunk)) * chunk_bytes();
    }

    // Where run `run` (0..32) of a chunk lies, for the group's first vector.
    __device__ int run_offset(int run) const {
        const int slab = run / 8, i = run % 8;
        if (order == kOwnSlab) return (2 * (i % 4) + i / 4) * kPieceBytes + 16 * slab;
        const int t = order == kContiguous ? i / 2 : order == kNibbles ? i / 4 * 2 + i % 2 : i % 4;
        const int r = order == kContiguous ? i % 2 : order == kNibbles ? i / 2 % 2 : i / 4;
        return (2 * slab + r) * kPieceBytes + 16 * t;
    }

    // The piece that holds run r of a decoder's slab.
    template <class D>
    __device__ static int piece_of(int slab, int r) {
        return of<D>().order == kStrided ? D::run(slab, 0, r) / 32 : 2 * slab + r;
    }
};

// A warp writes one chunk of a vector. Each lane holds its run in `v`, with zeros past the vector's end.
__device__ __forceinline__ void store_operand(OperandFormat format, uint8_t* operand, int cols, int vector,
                                              int chunk, const float (&v)[8]) {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) largest = max(largest, __float_as_uint(v[i]) & 0x7fffffffu);
    const uint32_t exponent = min(max(warp_max(largest) >> 23, 32u), 254u) - 14;  // of the scale, biased
    const float inverse = __uint_as_float((254 - exponent) << 23);
    operand += vector / 8 * format.group_bytes(cols) + chunk * format.chunk_bytes();
    if (lane_id() == 0)
        reinterpret_cast<uint32_t*>(operand + format.scales_offset())[vector % 8 * 4] = exponent << 23;

    float2 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int first = i / 2 * 4 + i % 2;
        pairs[i] = format.swapped ? float2{v[first], v[first + 2]} : float2{v[2 * i], v[2 * i + 1]};
        pairs[i].x *= inverse, pairs[i].y *= inverse;
    }
    operand += format.run_offset(lane_id()) + vector % 8 * 64;
#pragma unroll 1
    for (int term = 0; term < format.terms; term++, operand += OperandFormat::kTermBytes) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const half2 halves = __float22half2_rn(pairs[i]);
            const nv_bfloat162 bfloats = __float22bfloat162_rn(pairs[i]);
            const float2 kept = format.terms == 3 ? __bfloat1622float2(bfloats) : __half22float2(halves);
            words[i] = format.terms == 3 ? bits_as<uint32_t>(bfloats) : bits_as<uint32_t>(halves);
            pairs[i].x -= kept.x, pairs[i].y -= kept.y;
        }
        *reinterpret_cast<uint4*>(operand) = {words[0], words[1], words[2], words[3]};
    }
}

}  // namespace pydflash::cuda
