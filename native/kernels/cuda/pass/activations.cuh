// A matmul's input as tensor cores take it, which a pipeline writes and the matmul kernels read.
//
// Values are float16. Each chunk of 256 columns of a vector has a scale, a power of two that takes its
// largest value to the top of float16's range, so no activation overflows.
//
// Vectors come in groups of 128. A group's chunk is four slabs and then the vectors' scales. A slab has 128
// bytes for each vector: eight units of 16 bytes, of which unit p holds pair p of each of a decoder's four
// threads. Units are swizzled (unit p of vector v lies at p ^ v % 8), which is the layout that wgmma reads
// from shared memory, and in which ldmatrix meets no bank conflict.
#pragma once

#include <bit>

#include "kernels/cuda/quants/decoder.cuh"
#include "kernels/program.h"

namespace pydflash::cuda {

struct Activations {
    static constexpr int kGroup = 128, kSlabs = kChunk / kSlab;
    static constexpr int kVectorBytes = 2 * kSlab, kSlabBytes = kGroup * kVectorBytes;
    static constexpr int kScalesOffset = kSlabs * kSlabBytes;
    static constexpr int kChunkBytes = kScalesOffset + kGroup * sizeof(float);

    __host__ __device__ static constexpr size_t group_bytes(int cols) {
        return static_cast<size_t>(ceil_div(cols, kChunk)) * kChunkBytes;
    }

    // Where a unit lies in a slab.
    __device__ static int unit_offset(int vector, int unit) {
        return vector * kVectorBytes + 16 * (unit ^ vector % 8);
    }

    // Where a vector's unit in the first slab lies, and its first scale.
    __device__ static size_t first_unit(int cols, int vector, int unit) {
        return vector / kGroup * group_bytes(cols) + unit_offset(vector % kGroup, unit);
    }
    __device__ static size_t first_scale(int cols, int vector) {
        return vector / kGroup * group_bytes(cols) + kScalesOffset + sizeof(float) * (vector % kGroup);
    }
};

// The order in which a decoder takes a chunk's 32 runs of 8 columns. Each of the five bits of (slab, r, t) is
// one bit of the run's number, so the order is a list of five places. With the flag for swapped runs, that
// makes the number that a program holds as the format.
struct ActivationOrder {
    int number;

    template <class D>
    static constexpr ActivationOrder of() {
        int number = D::kSwapped << 15;
        for (int bit = 0; bit < 5; bit++) {
            const int slab = 1 << bit >> 3, inner = slab % D::kBlockSlabs;
            const int col = kSlab * (slab - inner) + D::run(inner, (1 << bit) & 3, 1 << bit >> 2 & 1);
            number |= std::countr_zero<unsigned>(col / 8) << 3 * bit;
        }
        return {number};
    }

    __device__ bool swapped() const { return number >> 15; }
    __device__ int place(int bit) const { return number >> 3 * bit & 7; }
};

// A warp writes one chunk of a vector. Each lane holds its run in `v`, with zeros past the vector's end.
__device__ __forceinline__ void store_activations(ActivationOrder order, uint8_t* to, int cols, int vector,
                                                  int chunk, const float (&v)[8]) {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) largest = max(largest, __float_as_uint(v[i]) & 0x7fffffffu);
    const uint32_t exponent = min(max(warp_max(largest) >> 23, 32u), 254u) - 14;  // of the scale, biased
    const float inverse = __uint_as_float((254 - exponent) << 23);
    to += chunk * Activations::kChunkBytes;
    if (lane_id() == 0)
        *reinterpret_cast<uint32_t*>(to + Activations::first_scale(cols, vector)) = exponent << 23;

    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int first = i / 2 * 4 + i % 2;
        const float2 pair = order.swapped() ? float2{v[first], v[first + 2]} : float2{v[2 * i], v[2 * i + 1]};
        pairs[i] = bits_as<uint32_t>(__floats2half2_rn(pair.x * inverse, pair.y * inverse));
    }

    // The four lanes whose runs differ only in t transpose their pairs, which gives each a whole unit.
    int position = 0;
#pragma unroll
    for (int bit = 0; bit < 5; bit++) position |= (lane_id() >> order.place(bit) & 1) << bit;
#pragma unroll
    for (int bit = 0; bit < 2; bit++) {
        const bool upper = position >> bit & 1;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint32_t &low = pairs[bit ? i : 2 * i], &high = pairs[bit ? i + 2 : 2 * i + 1];
            const uint32_t other = __shfl_xor_sync(kAllLanes, upper ? low : high, 1 << order.place(bit));
            low = upper ? other : low;
            high = upper ? high : other;
        }
    }
    to += position / 8 * Activations::kSlabBytes + Activations::first_unit(cols, vector, position % 8);
    *reinterpret_cast<uint4*>(to) = {pairs[0], pairs[1], pairs[2], pairs[3]};
}

}  // namespace pydflash::cuda
