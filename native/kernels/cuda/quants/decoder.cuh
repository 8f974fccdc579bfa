// The contract of a weight type's decoder, and what decoders share. A decoder reads ggml's own layout.
//
// A row is cut into slabs of 64 weights, and four threads share a slab. Thread t decodes two runs of 8
// weights into eight pairs of 16-bit floats, which is exactly its share of four tensor-core fragments. A dot
// product does not care in which order it is summed, so a decoder takes whichever weights lie together in
// memory, and says which those are. The activations are laid out to match.
//
//   kBlockSlabs, kBlockBytes   the smallest unit that holds whole slabs
//   kAlign                     what a row's address must be a multiple of
//   kSwapped                   a run comes as weights 0 2 1 3 4 6 5 7
//   run(slab, t, r)            the first column of run r; it only permutes the bits of slab, t and r
//   decode(block, slab, t, w)  w[0..4) is run 0 and w[4..8) is run 1
//
// A decoder may also have these:
//
//   unit(block)                a float32 factor of the 256 weights from `block` on, which decode() omits
//   kTableBytes                the size of its codebook in shared memory; decode() takes that address last
//   fill_table(table, thread, threads)
//                              writes one thread's share of the codebook, which starts on 16 bytes
#pragma once

#include "kernels/cuda/quants/instructions.cuh"

namespace pydflash::cuda {

constexpr int kSlab = 64;

using Pairs = uint32_t[8];

// Structs are read as one integer. For a copy of a struct, the compiler forgets that p came from a
// __restrict__ pointer.
template <class T>
__device__ __forceinline__ T load(const uint8_t* p) {
    using Bits = std::conditional_t<
        sizeof(T) == 16, unsigned __int128,
        std::conditional_t<sizeof(T) == 8, uint64_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>>>;
    return bits_as<T>(*reinterpret_cast<const Bits*>(p));
}

// N words from `p + offset`, where p is only 2-byte aligned and offset is a multiple of 4.
template <int N>
__device__ __forceinline__ void load_words(const uint8_t* p, int offset, uint32_t (&out)[N]) {
    const uint32_t skew = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(p)) & 2;
    const uint8_t* aligned = p - skew + offset;
    uint32_t words[N + 1];
#pragma unroll
    for (int i = 0; i < N; i++) words[i] = load<uint32_t>(aligned + 4 * i);
    words[N] = load<uint16_t>(p + offset + 4 * N - 2);  // of use only with a skew
#pragma unroll
    for (int i = 0; i < N; i++) out[i] = __funnelshift_r(words[i], words[i + 1], 8 * skew);
}

// The half whose bits are 0x6400 + n is 1024 + n. That turns small integers into halves without a conversion.
constexpr uint32_t kHalf1024 = 0x64006400u;

// Bytes 2 * pair and 2 * pair + 1 of a word, each less `zero`.
__device__ __forceinline__ half2 byte_pair(uint32_t word, int pair, float zero) {
    const uint32_t biased = __byte_perm(word, kHalf1024, pair ? 0x5352 : 0x5150);
    return __hsub2(bits_as<half2>(biased), __float2half2_rn(1024 + zero));
}

// The field of `width` bits at bit `at` (below 8) of each half of a word, less `zero`.
__device__ __forceinline__ half2 field_pair(uint32_t word, int at, int width, float zero) {
    const half2 biased = bits_as<half2>(and_or(word, (0x00010001u * ((1 << width) - 1)) << at, kHalf1024));
    const float unit = 1.0f / (1 << at);
    return __hfma2(biased, __float2half2_rn(unit), __float2half2_rn(-1024 * unit - zero));
}

__device__ __forceinline__ uint32_t scaled(half2 q, half2 scale) {
    return bits_as<uint32_t>(__hmul2(q, scale));
}

__device__ __forceinline__ uint32_t scaled(half2 q, half2 scale, half2 shift) {
    return bits_as<uint32_t>(__hfma2(q, scale, shift));
}

// The half whose bits are n is the subnormal n * 2^-24, for any n below 2048. So a code that is masked out of
// a word is already a float16, and one multiply-add applies its scale. The decoder's unit makes up for the
// 2^-24.
__device__ __forceinline__ half2 subnormals(uint32_t word, uint32_t mask) {
    return bits_as<half2>(word & mask);
}

// Bytes 2 * pair and 2 * pair + 1 of a word, as subnormals.
__device__ __forceinline__ half2 subnormal_pair(uint32_t word, int pair) {
    return bits_as<half2>(__byte_perm(word, 0, pair ? 0x4342 : 0x4140));
}

__device__ __forceinline__ float load_half(const uint8_t* p) {
    return __half2float(load<half>(p));
}

// Thread t takes the slab's weights 16t to 16t + 16.
struct Contiguous {
    static constexpr int kBlockSlabs = 1;
    static constexpr bool kSwapped = false;

    __host__ __device__ static constexpr int run(int slab, int t, int r) {
        return kSlab * slab + 16 * t + 8 * r;
    }
};

// Groups of 32 weights in 16 bytes, the first 16 in the low nibbles. A thread takes 8 of the bytes.
struct Nibbles {
    __host__ __device__ static constexpr int run(int slab, int t, int r) {
        return kSlab * slab + 32 * (t / 2) + 8 * (t % 2) + 16 * r;
    }
};

// Thread t takes all of the block's slab t, an eighth in each run. So it unpacks only that slab's scales.
struct OwnSlab {
    static constexpr int kBlockSlabs = 4;

    __host__ __device__ static constexpr int run(int step, int t, int r) {
        return kSlab * t + 8 * step + 32 * r;
    }
};

template <class D>
__host__ __device__ constexpr int table_bytes() {
    if constexpr (requires { D::kTableBytes; })
        return D::kTableBytes;
    else
        return 0;
}

template <class D>
constexpr bool kIsDense =
    D::kType == GGML_TYPE_F32 || D::kType == GGML_TYPE_F16 || D::kType == GGML_TYPE_BF16;

// Any slab of a row. Where a block is one slab, its decoder does the counting, and so finds a row's skew
// once.
template <class D>
__device__ __forceinline__ void decode_slab(const uint8_t* row, int slab, int t, Pairs& w,
                                            const uint8_t* table = nullptr) {
    if constexpr (D::kBlockSlabs > 1) row += slab / D::kBlockSlabs * D::kBlockBytes, slab %= D::kBlockSlabs;
    if constexpr (table_bytes<D>() > 0)
        D::decode(row, slab, t, w, table);
    else
        D::decode(row, slab, t, w);
}

// Where weight i of a run is found among its decoded values, and the other way round.
template <class D>
__device__ constexpr int place_in_run(int i) {
    return D::kSwapped ? (i & 4) | (i & 1) << 1 | (i & 2) >> 1 : i;
}

}  // namespace pydflash::cuda
