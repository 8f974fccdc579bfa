// One small decoder for each weight type, over ggml's own layout.
//
// A row is cut into slabs of 64 weights, and four threads share a slab. Thread t decodes two runs of 8
// weights into eight pairs of 16-bit floats, which is exactly its share of four tensor-core fragments. A dot
// product does not care in which order it is summed, so a decoder takes whichever weights lie together in
// memory, and says which those are; the other operand is laid out to match.
//
//   kBlockSlabs, kBlockBytes   the smallest unit that holds whole slabs
//   kAlign                     what a row's address must be a multiple of
//   kSwapped                   a run comes as weights 0 2 1 3 4 6 5 7
//   run(slab, t, r)            the first column of run r
//   decode(block, slab, t, w)  w[0..4) is run 0 and w[4..8) is run 1
#pragma once

#include "kernels/cuda/common.cuh"

namespace pydflash::cuda {

constexpr int kSlab = 64;

using Pairs = uint32_t[8];

template <class T>
__device__ __forceinline__ T load(const uint8_t* p) {
    return *reinterpret_cast<const T*>(p);
}

// N words from `p + offset`, where p is only 2-byte aligned and offset is a multiple of 4.
template <int N>
__device__ __forceinline__ void load_words(const uint8_t* p, int offset, uint32_t (&out)[N]) {
    const uint32_t skew = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(p)) & 2;
    const uint8_t* aligned = p - skew + offset;
    uint32_t words[N + 1];
#pragma unroll
    for (int i = 0; i < N; i++) words[i] = load<uint32_t>(aligned + 4 * i);
    words[N] = skew ? load<uint16_t>(aligned + 4 * N) : 0;
#pragma unroll
    for (int i = 0; i < N; i++) out[i] = __funnelshift_r(words[i], words[i + 1], 8 * skew);
}

// The half whose bits are 0x6400 + n is 1024 + n. That turns small integers into halves without a conversion.
constexpr uint32_t kHalf1024 = 0x64006400u;

// (a & mask) | b, as one instruction even where mask and b are both constants.
__device__ __forceinline__ uint32_t and_or(uint32_t a, uint32_t mask, uint32_t b) {
    uint32_t out;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(out) : "r"(a), "r"(mask), "r"(b));
    return out;
}

// __byte_perm without its mask on the selector. A nibble with its top bit set gives 0x00 or 0xff, by the sign
// of the byte that it picks.
__device__ __forceinline__ uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t out;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out) : "r"(low), "r"(high), "r"(selector));
    return out;
}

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

// Thread t takes the slab's weights 16t to 16t + 16.
struct Contiguous {
    static constexpr int kBlockSlabs = 1;
    static constexpr bool kSwapped = false;

    __device__ static int run(int slab, int t, int r) { return kSlab * slab + 16 * t + 8 * r; }
};

template <ggml_type Type>
struct Dense : Contiguous {
    static constexpr ggml_type kType = Type;
    static constexpr int kBlockBytes = 128, kAlign = 16;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + kBlockBytes * slab + 32 * t;
        const uint4 both[2] = {load<uint4>(p), load<uint4>(p + 16)};
        memcpy(w, both, sizeof(both));
    }
};

// Float32 has no tensor-core path; it is only ever read by read_piece.
struct Float32 : Contiguous {
    static constexpr ggml_type kType = GGML_TYPE_F32;
};

struct Q8_0 : Contiguous {
    static constexpr ggml_type kType = GGML_TYPE_Q8_0;
    static constexpr int kBlockBytes = 68, kAlign = 2;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + 34 * (t / 2);
        const half2 d = __half2half2(load<half>(p + kBlockBytes * slab));
        uint32_t q[4];
        load_words(p + 2 + 16 * (t % 2), kBlockBytes * slab, q);
#pragma unroll
        for (int i = 0; i < 8; i++) w[i] = scaled(byte_pair(q[i / 2] ^ 0x80808080u, i % 2, 128), d);
    }
};

// Groups of 32 weights in 16 bytes, the first 16 in the low nibbles. A thread takes 8 of the bytes.
struct Nibbles {
    __device__ static int run(int slab, int t, int r) {
        return kSlab * slab + 32 * (t / 2) + 8 * (t % 2) + 16 * r;
    }
};

struct Q4_0 : Nibbles {
    static constexpr ggml_type kType = GGML_TYPE_Q4_0;
    static constexpr int kBlockSlabs = 1, kBlockBytes = 36, kAlign = 2;
    static constexpr bool kSwapped = true;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + 18 * (t / 2);
        const half2 d = __half2half2(load<half>(p + kBlockBytes * slab));
        uint32_t q[2];
        load_words(p + 2 + 8 * (t % 2), kBlockBytes * slab, q);
#pragma unroll
        for (int i = 0; i < 8; i++)
            w[i] = scaled(field_pair(q[i % 4 / 2] >> 8 * (i % 2), 4 * (i / 4), 4, 8), d);
    }
};

struct Q4_1 : Nibbles {
    static constexpr ggml_type kType = GGML_TYPE_Q4_1;
    static constexpr int kBlockSlabs = 1, kBlockBytes = 40, kAlign = 4;
    static constexpr bool kSwapped = true;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + 20 * (t / 2) + kBlockBytes * slab;
        const half2 dm = bits_as<half2>(load<uint32_t>(p));
        const uint32_t q[2] = {load<uint32_t>(p + 4 + 8 * (t % 2)), load<uint32_t>(p + 8 + 8 * (t % 2))};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const half2 codes = field_pair(q[i % 4 / 2] >> 8 * (i % 2), 4 * (i / 4), 4, 0);
            w[i] = scaled(codes, __low2half2(dm), __high2half2(dm));
        }
    }
};

// What Q5_0 and Q5_1 share: each run has a byte of fifth bits.
struct FiveBits : Nibbles {
    static constexpr int kBlockSlabs = 1;
    static constexpr bool kSwapped = false;

    // The codes of pair i, each less `zero`. The product moves four bits to bit 4 of a byte each.
    __device__ static half2 codes(const uint32_t (&q)[2], const uint32_t (&fifth)[2], int i, float zero) {
        const int r = i / 4, word = i % 4 / 2;
        const uint32_t spread = word ? (fifth[r] & 0xf0) * 0x00204081u : (fifth[r] & 0x0f) * 0x02040810u;
        return byte_pair(and_or(q[word] >> 4 * r, 0x0f0f0f0fu, spread & 0x10101010u), i % 2, zero);
    }
};

struct Q5_0 : FiveBits {
    static constexpr ggml_type kType = GGML_TYPE_Q5_0;
    static constexpr int kBlockBytes = 44, kAlign = 2;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + 22 * (t / 2);
        const int offset = kBlockBytes * slab;
        const half2 d = __half2half2(load<half>(p + offset));
        const uint32_t fifth[2] = {p[offset + 2 + t % 2], p[offset + 4 + t % 2]};
        uint32_t q[2];
        load_words(p + 6 + 8 * (t % 2), offset, q);
#pragma unroll
        for (int i = 0; i < 8; i++) w[i] = scaled(codes(q, fifth, i, 16), d);
    }
};

struct Q5_1 : FiveBits {
    static constexpr ggml_type kType = GGML_TYPE_Q5_1;
    static constexpr int kBlockBytes = 48, kAlign = 8;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + 24 * (t / 2) + kBlockBytes * slab;
        const uint2 header = load<uint2>(p), low = load<uint2>(p + 8 + 8 * (t % 2));
        const half2 dm = bits_as<half2>(header.x);
        const uint32_t q[2] = {low.x, low.y};
        const uint32_t fifth[2] = {header.y >> 8 * (t % 2), header.y >> (16 + 8 * (t % 2))};
#pragma unroll
        for (int i = 0; i < 8; i++) w[i] = scaled(codes(q, fifth, i, 0), __low2half2(dm), __high2half2(dm));
    }
};

// What IQ4_NL and IQ4_XS share: a nibble is an index into eight negative levels, then eight positive ones.
struct NonLinear : Nibbles {
    static constexpr bool kSwapped = false;

    __device__ static void look_up(const uint32_t (&q)[2], half2 scale, Pairs& w) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            // The tables hold magnitudes below 128, so each gives zero for an index that belongs to the
            // other.
            const uint32_t indices = q[i / 2] >> 16 * (i % 2);
            const uint32_t negative = prmt(0x4153687fu, 0x0a162331u, indices);
            const uint32_t positive = prmt(0x26190d01u, 0x71594535u, indices ^ 0x8888);
            const uint32_t levels = 0x80808080u + positive - negative;
#pragma unroll
            for (int r = 0; r < 2; r++) {
                const half2 biased = bits_as<half2>(__byte_perm(levels, kHalf1024, r ? 0x5351 : 0x5250));
                w[4 * r + i] = scaled(__hsub2(biased, __float2half2_rn(1024 + 128)), scale);
            }
        }
    }
};

struct IQ4_NL : NonLinear {
    static constexpr ggml_type kType = GGML_TYPE_IQ4_NL;
    static constexpr int kBlockSlabs = 1, kBlockBytes = 36, kAlign = 2;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + 18 * (t / 2);
        uint32_t q[2];
        load_words(p + 2 + 8 * (t % 2), kBlockBytes * slab, q);
        look_up(q, __half2half2(load<half>(p + kBlockBytes * slab)), w);
    }
};

struct IQ4_XS : NonLinear {
    static constexpr ggml_type kType = GGML_TYPE_IQ4_XS;
    static constexpr int kBlockSlabs = 4, kBlockBytes = 136, kAlign = 8;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint2 header = load<uint2>(block), q = load<uint2>(block + 8 + 32 * slab + 8 * t);
        const int group = 2 * slab + t / 2;
        const uint32_t top = and_or(header.x >> (12 + 2 * group), 0x30, kHalf1024);
        const half2 biased = __low2half2(bits_as<half2>(and_or(header.y >> 4 * group, 15, top)));
        const half2 factor = __hsub2(biased, __float2half2_rn(1024 + 32));
        look_up({q.x, q.y}, __hmul2(factor, __low2half2(bits_as<half2>(header.x))), w);
    }
};

// The unit is two of ggml's blocks of 17 bytes, so a row must have an even number of them. A block's scale is
// clamped to 2^13, where its largest weight is 49152; a scale below 2^-24 becomes zero.
struct MXFP4 : Nibbles {
    static constexpr ggml_type kType = GGML_TYPE_MXFP4;
    static constexpr int kBlockSlabs = 1, kBlockBytes = 34, kAlign = 2;
    static constexpr bool kSwapped = false;
    static constexpr uint32_t kMaxExponent = 127 + 13;

    // A thread's bytes lie within the 10 from 8t on: two aligned words, and two bytes before or after them.
    __device__ static void load_codes(const uint8_t* block, int slab, int t, uint32_t (&q)[2]) {
        const uint8_t* p = block + 8 * t + kBlockBytes * (slab & 1);
        const int offset = kBlockBytes * (slab & ~1);
        const uint32_t skew = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(p)) & 2;
        const uint32_t a = load<uint32_t>(p + skew + offset), b = load<uint32_t>(p + skew + offset + 4);
        const uint32_t rest = load<uint16_t>(p + (skew ? 0 : 8) + offset);
        const uint32_t words[3] = {skew ? rest << 16 : a, skew ? a : b, skew ? b : rest};
#pragma unroll
        for (int i = 0; i < 2; i++) q[i] = __funnelshift_rc(words[i], words[i + 1], 8 * (skew + 1 + t / 2));
    }

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint32_t exponent = block[kBlockBytes * slab + 17 * (t / 2)];
        const half2 scale = __float2half2_rn(bits_as<float>(min(exponent, kMaxExponent) << 23));
        uint32_t q[2];
        load_codes(block, slab, t, q);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            // The table has the high bytes of the halves 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Their low bytes are
            // zero.
            const uint32_t word = q[i / 2];
            const uint32_t magnitudes = prmt(0x3e3c3800u, 0x46444240u, (word & 0x77777777u) >> 16 * (i % 2));
            const uint32_t signs = __byte_perm(word << 4, word, i % 2 ? 0x7362 : 0x5140);
            const uint32_t bytes = and_or(signs, 0x80808080u, magnitudes);
            w[i] = scaled(bits_as<half2>(__byte_perm(bytes, 0, 0x2404)), scale);
            w[4 + i] = scaled(bits_as<half2>(bytes & 0xff00ff00u), scale);
        }
    }
};

// What Q4_K and Q5_K share: a slab is two sub-blocks, each with a 6-bit scale and a 6-bit minimum.
struct ScalesAndMins {
    static constexpr int kBlockSlabs = 4, kAlign = 16;

    __device__ static int run(int slab, int t, int r) { return kSlab * slab + 8 * t + 32 * r; }

    __device__ static void unpack(const uint8_t* block, int slab, half2 (&scale)[2], half2 (&shift)[2]) {
        const uint4 header = load<uint4>(block);
        const auto six_bits = [&](uint32_t first_four, uint32_t low_bits) {
            const uint32_t bytes = slab < 2 ? first_four & 0x3f3f3f3fu
                                            : (low_bits & 0x0f0f0f0fu) | (first_four >> 2 & 0x30303030u);
            return byte_pair(bytes, slab % 2, 0);
        };
        const half2 d = bits_as<half2>(header.x);
        const half2 scales = __hmul2(six_bits(header.y, header.w), __low2half2(d));
        const half2 shifts = __hmul2(six_bits(header.z, header.w >> 4), __hneg2(__high2half2(d)));
        scale[0] = __low2half2(scales), scale[1] = __high2half2(scales);
        shift[0] = __low2half2(shifts), shift[1] = __high2half2(shifts);
    }
};

struct Q4_K : ScalesAndMins {
    static constexpr ggml_type kType = GGML_TYPE_Q4_K;
    static constexpr int kBlockBytes = 144;
    static constexpr bool kSwapped = true;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        half2 scale[2], shift[2];
        unpack(block, slab, scale, shift);
        const uint2 q = load<uint2>(block + 16 + 32 * slab + 8 * t);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const uint32_t word = (i % 4 < 2 ? q.x : q.y) >> 8 * (i % 2);
            w[i] = scaled(field_pair(word, 4 * (i / 4), 4, 0), scale[i / 4], shift[i / 4]);
        }
    }
};

struct Q5_K : ScalesAndMins {
    static constexpr ggml_type kType = GGML_TYPE_Q5_K;
    static constexpr int kBlockBytes = 176;
    static constexpr bool kSwapped = false;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        half2 scale[2], shift[2];
        unpack(block, slab, scale, shift);
        const uint2 high = load<uint2>(block + 16 + 8 * t), low = load<uint2>(block + 48 + 32 * slab + 8 * t);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int r = i / 4;
            const uint32_t l = i % 4 < 2 ? low.x : low.y, h = i % 4 < 2 ? high.x : high.y;
            const uint32_t fifth = __funnelshift_r(h, h, 2 * slab + r - 4);
            const uint32_t bytes = and_or(l >> 4 * r, 0x0f0f0f0fu, fifth & 0x10101010u);
            w[i] = scaled(byte_pair(bytes, i % 2, 0), scale[r], shift[r]);
        }
    }
};

struct Q6_K {
    static constexpr ggml_type kType = GGML_TYPE_Q6_K;
    static constexpr int kBlockSlabs = 4, kBlockBytes = 210, kAlign = 2;
    static constexpr bool kSwapped = false;

    __device__ static int run(int slab, int t, int r) {
        return 128 * (slab / 2) + 32 * (slab % 2) + 8 * t + 64 * r;
    }

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        uint32_t low[2], high[2];
        load_words(block + 8 * t, 32 * slab, low);
        load_words(block + 8 * t, 128 + 32 * (slab / 2), high);
        const uint8_t* s = block + 192 + 8 * (slab / 2) + 2 * (slab % 2) + t / 2;
        const half2 integers = byte_pair(__byte_perm(s[0], s[4], 0x40) ^ 0x8080u, 0, 128);
        const half2 scales = __hmul2(integers, __half2half2(load<half>(block + 208)));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int r = i / 4, word = i % 4 / 2;
            const uint32_t top = __funnelshift_r(high[word], high[word], 2 * (slab % 2) + 4 * r - 4);
            const uint32_t bytes = and_or(low[word] >> 4 * r, 0x0f0f0f0fu, top & 0x30303030u);
            w[i] = scaled(byte_pair(bytes, i % 2, 32), r ? __high2half2(scales) : __low2half2(scales));
        }
    }
};

struct Screen : Contiguous {
    static constexpr ggml_type kType = kScreenType;
    static constexpr int kBlockBytes = sizeof(ScreenBlock), kAlign = 4;

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w) {
        const uint8_t* p = block + kBlockBytes * slab;
        const half2 d = __half2half2(load<half>(p + 2 * (t / 2)));
        const uint32_t codes = load<uint32_t>(p + 4 + 4 * t);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            // 1025.5 is no half, so the lowest field is moved up to where the offset is exact.
            const uint32_t word = i < 4 ? codes << 2 : codes >> 6;
            w[i] = scaled(field_pair(word, 2 + 2 * (i % 4), 2, 1.5f), d);
        }
    }
};

template <class D>
constexpr bool kIsDense =
    D::kType == GGML_TYPE_F32 || D::kType == GGML_TYPE_F16 || D::kType == GGML_TYPE_BF16;

// Any slab of a row. Where a block is one slab, its decoder does the counting, and so finds a row's skew
// once.
template <class D>
__device__ __forceinline__ void decode_slab(const uint8_t* row, int slab, int t, Pairs& w) {
    if constexpr (D::kBlockSlabs == 1) return D::decode(row, slab, t, w);
    D::decode(row + slab / D::kBlockSlabs * D::kBlockBytes, slab % D::kBlockSlabs, t, w);
}

// Where weight i of a run is found among its decoded values, and the other way round.
template <class D>
__device__ constexpr int place_in_run(int i) {
    return D::kSwapped ? (i & 4) | (i & 1) << 1 | (i & 2) >> 1 : i;
}

// Calls f with the decoder of a type for which cuda_reads() holds.
#pragma nv_exec_check_disable
template <class F>
__host__ __device__ __forceinline__ void with_decoder(ggml_type type, F&& f) {
    switch (type) {
        case GGML_TYPE_F16: return f(Dense<GGML_TYPE_F16>{});
        case GGML_TYPE_BF16: return f(Dense<GGML_TYPE_BF16>{});
        case GGML_TYPE_Q8_0: return f(Q8_0{});
        case GGML_TYPE_Q6_K: return f(Q6_K{});
        case GGML_TYPE_Q5_K: return f(Q5_K{});
        case GGML_TYPE_Q4_K: return f(Q4_K{});
        case GGML_TYPE_Q4_0: return f(Q4_0{});
        default: return f(Float32{});
    }
}

// The same for the types that tensor cores take: not float32, but the screen.
template <class F>
void with_tensor_decoder(ggml_type type, F&& f) {
    if (type == kScreenType) return f(Screen{});
    with_decoder(type, [&](auto decoder) {
        if constexpr (decltype(decoder)::kType != GGML_TYPE_F32) f(decoder);
    });
}

// A piece is one thread's share of a slab. This is how kernels without tensor cores read any type.
__host__ __device__ constexpr int piece_count(int cols) {
    return ceil_div(cols, kSlab) * 4;
}

template <class D>
__device__ __forceinline__ int piece_run(int piece, int r) {
    const int slab = piece / 4, inner = slab % D::kBlockSlabs;
    return kSlab * (slab - inner) + D::run(inner, piece % 4, r);
}

// Whether every piece can be read unchecked. A check is a branch, and the loads after a branch start only
// when those before it have come.
template <class D>
__host__ __device__ bool has_whole_pieces(const Matrix& matrix) {
    return matrix.cols % kSlab == 0 &&
           (!kIsDense<D> || (reinterpret_cast<uintptr_t>(matrix.data) | matrix.stride) % 16 == 0);
}

// out[r] is the 8 weights from column piece_run(piece, r) on, with zeros past the row's end.
template <class D, bool kWhole = false>
__device__ __forceinline__ void read_piece(const uint8_t* row, int cols, int piece, float (&out)[2][8]) {
    if constexpr (kIsDense<D>) {
        float both[16];
        kWhole ? load_whole_run<16>(row, D::kType, 16 * piece, both)
               : load_run<16>(row, D::kType, 16 * piece, cols, both);
        memcpy(out, both, sizeof(both));
    } else {
        Pairs w = {};
        if (kWhole || piece_run<D>(piece, 0) < cols) decode_slab<D>(row, piece / 4, piece % 4, w);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float2 pair = __half22float2(bits_as<half2>(w[i]));
            out[i / 4][place_in_run<D>(2 * (i % 4))] = pair.x;
            out[i / 4][place_in_run<D>(2 * (i % 4) + 1)] = pair.y;
        }
    }
}

// One row of a Gather, by a whole block.
__device__ inline void gather_row(const Gather& args, int row) {
    const int64_t id = args.id(row);
    const bool inside = id >= 0 && id < args.table.rows;
    float* to = reinterpret_cast<float*>(args.out.row(row));
    with_decoder(args.table.type, [&](auto decoder) {
        using D = decltype(decoder);
        for (int piece = threadIdx.x; piece < piece_count(args.table.cols); piece += blockDim.x) {
            float w[2][8] = {};
            if (inside) read_piece<D>(args.table.row(id), args.table.cols, piece, w);
#pragma unroll
            for (int i = 0; i < 16; i++) {
                const int col = piece_run<D>(piece, i / 8) + i % 8;
                if (col < args.table.cols) to[col] = w[i / 8][i % 8];
            }
        }
    });
}

}  // namespace pydflash::cuda
