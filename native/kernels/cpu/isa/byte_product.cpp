// Quantised weights times inputs that are rounded to bytes, on ggml's own layout.
//
// A vector holds four columns of kLanes weight rows, so no sum has to cross a vector's lanes. Rows are
// transposed into that shape as they are read, and each decoded block then serves all inputs.
#include "kernels/cpu/isa/vectors.h"

namespace pydflash::PYDFLASH_ISA {

#ifdef __AVX2__
namespace {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kVnni = true;
#else
constexpr bool kVnni = false;
#endif

constexpr int kInputsAtOnce = 32;

// The rows of a tile, at some column.
struct Tile {
    const uint8_t* data;
    size_t stride;

    // Lane r of out[j] is word j of the 16 bytes at `offset` in row r.
    PYDFLASH_INLINE void transpose(int offset, Bits* out) const {
        Bits in[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            const auto row = [&](int quarter) {
                return load<__m128i>(data + (4 * quarter + i) * stride + offset);
            };
#ifdef __AVX512F__
            __m512i rows = _mm512_maskz_broadcast_i32x4(0xffff, row(0));
            rows = _mm512_mask_broadcast_i32x4(rows, 0x00f0, row(1));
            rows = _mm512_mask_broadcast_i32x4(rows, 0x0f00, row(2));
            in[i] = Bits(_mm512_mask_broadcast_i32x4(rows, 0xf000, row(3)));
#else
            in[i] = Bits(_mm256_set_m128i(row(1), row(0)));
#endif
        }
        const Words lane = counting(), quarter = lane & ~3;
        const Words words = quarter + (lane >> 1 & 1) + (lane & 1) * kLanes;
        const Words pairs = quarter + (lane & 1) + (lane >> 1 & 1) * kLanes;
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            const Bits a = __builtin_shuffle(in[0], in[1], words + 2 * half);
            const Bits b = __builtin_shuffle(in[2], in[3], words + 2 * half);
            out[2 * half] = __builtin_shuffle(a, b, pairs),
                    out[2 * half + 1] = __builtin_shuffle(a, b, pairs + 2);
        }
    }

    PYDFLASH_INLINE void transpose_32(int offset, Bits* out) const {
        transpose(offset, out), transpose(offset + 16, out + 4);
    }

    PYDFLASH_INLINE Bits word(int offset, int which = 0) const {
        Bits words[4];
        transpose(offset, words);
        return words[which];
    }
};

// The float16 in the low half of each word.
PYDFLASH_INLINE Floats low_halves(Bits words) {
#ifdef __AVX512F__
    return _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(words)));
#else
    const __m256i low = __m256i(words & 0xffff);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
#endif
}

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

// The sums of neighbouring products of unsigned codes and signed bytes.
PYDFLASH_INLINE Shorts pair_products(Bits codes, Words bytes) {
#ifdef __AVX512F__
    return Shorts(_mm512_maddubs_epi16(__m512i(codes), __m512i(bytes)));
#else
    return Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(bytes)));
#endif
}

// The same for signed codes, whose signs move to the bytes.
PYDFLASH_INLINE Shorts signed_pair_products(Bits codes, Words bytes) {
#ifdef __AVX512F__
    using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));
    return pair_products(Bits(_mm512_abs_epi8(__m512i(codes))),
                         Words(Bytes(codes) < 0 ? -Bytes(bytes) : Bytes(bytes)));
#else
    return pair_products(Bits(_mm256_abs_epi8(__m256i(codes))),
                         Words(_mm256_sign_epi8(__m256i(bytes), __m256i(codes))));
#endif
}

PYDFLASH_INLINE Words pair_sums(Shorts pairs) {
#ifdef __AVX512F__
    return Words(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
#else
    return Words(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
#endif
}

// Adds the products of kWords words of codes, which are at most kLargest, and the bytes at `x`. Without VNNI,
// a kLargest of 0 means signed codes.
template <int kWords, int kLargest>
PYDFLASH_INLINE Words add_products(Words sums, const Bits* codes, const int8_t* x) {
    [[maybe_unused]] Shorts pairs{};
#pragma GCC unroll 8
    for (int j = 0; j < kWords; j++) {
        const Words four = load<int32_t>(x + 4 * j) + Words{};
#if defined(__AVX512VNNI__)
        sums = Words(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes[j]), __m512i(four)));
#elif defined(__AVXVNNI__)
        sums = Words(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes[j]), __m256i(four)));
#else
        // Sums stay in 16 bits for as long as they cannot overflow.
        constexpr int kFit = kLargest == 0 ? 1 : kLargest < 16 ? 8 : kLargest < 32 ? 4 : 2;
        pairs += kLargest ? pair_products(codes[j], four) : signed_pair_products(codes[j], four);
        if ((j + 1) % kFit == 0) sums += pair_sums(pairs), pairs = Shorts{};
#endif
    }
    return sums;
}

// The sums of a tile with each input. Decoders add one run of 32 columns after another.
struct Sums {
    const void* const* inputs;
    int count;
    Floats* values;
    int run = 0;

    PYDFLASH_INLINE const ByteRun& input(int i) const { return static_cast<const ByteRun*>(inputs[i])[run]; }

    // For weights scale * code + shift.
    template <int kLargest>
    PYDFLASH_INLINE void add(const Bits* codes, Floats scale, Floats shift) {
        for (int i = 0; i < count; i++) {
            const ByteRun& x = input(i);
            const Floats products = to_floats(add_products<8, kLargest>(Words{}, codes, x.values));
            values[i] = fma(products, scale * x.scale, fma(shift, splat(x.sum), values[i]));
        }
        run++;
    }

    PYDFLASH_INLINE void add_signed(Bits* codes, Floats scale) {
        if constexpr (!kVnni) return add<0>(codes, scale, Floats{});
#pragma GCC unroll 8
        for (int j = 0; j < 8; j++) codes[j] ^= 0x80808080;
        add<kVnni ? 255 : 0>(codes, scale, scale * -128);
    }

    // For weights scale * (code - 32), with a scale for each half of the run.
    PYDFLASH_INLINE void add_halves(const Bits* codes, Floats first, Floats second) {
        for (int i = 0; i < count; i++) {
            const ByteRun& x = input(i);
            const Floats a = to_floats(add_products<4, 63>(x.starts[0] + Words{}, codes, x.values));
            const Floats b = to_floats(add_products<4, 63>(x.starts[1] + Words{}, codes + 4, x.values + 16));
            values[i] = fma(fma(a, first, b * second), splat(x.scale), values[i]);
        }
        run++;
    }
};

// The 32 codes in 16 bytes, the first 16 in the low nibbles.
PYDFLASH_INLINE void read_nibbles(Tile tile, int offset, Bits* codes) {
    tile.transpose(offset, codes);
#pragma GCC unroll 4
    for (int j = 0; j < 4; j++) codes[4 + j] = codes[j] >> 4 & 0x0f0f0f0f, codes[j] &= 0x0f0f0f0f;
}

PYDFLASH_INLINE void add_q8_0(Tile tile, Sums& sums) {
    Bits codes[8];
    tile.transpose_32(2, codes);
    sums.add_signed(codes, low_halves(tile.word(0)));
}

PYDFLASH_INLINE void add_q4_0(Tile tile, Sums& sums) {
    Bits codes[8];
    read_nibbles(tile, 2, codes);
    const Floats scale = low_halves(tile.word(0));
    sums.add<15>(codes, scale, scale * -8);
}

PYDFLASH_INLINE void add_q5_0(Tile tile, Sums& sums) {
    Bits codes[8], header[4];
    read_nibbles(tile, 6, codes);
    tile.transpose(0, header);
    const Bits fifth = header[0] >> 16 | header[1] << 16;
#pragma GCC unroll 8
    for (int j = 0; j < 8; j++)
        codes[j] |= (fifth >> 4 * j & 15) * 0x02040810 & 0x10101010;  // a bit to each byte
    const Floats scale = low_halves(header[0]);
    sums.add<31>(codes, scale, scale * -16);
}

// For types whose nibbles are indices into 16 levels.
PYDFLASH_INLINE void add_levels(Tile tile, int offset, __m128i levels, Floats scale, Sums& sums) {
    Bits codes[8];
    read_nibbles(tile, offset, codes);
#pragma GCC unroll 8
    for (int j = 0; j < 8; j++) {
#ifdef __AVX512F__
        codes[j] = Bits(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, levels), __m512i(codes[j])));
#else
        codes[j] = Bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(levels), __m256i(codes[j])));
#endif
    }
    sums.add_signed(codes, scale);
}

PYDFLASH_INLINE __m128i non_linear_levels() {
    return _mm_setr_epi8(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113);
}

PYDFLASH_INLINE void add_iq4_nl(Tile tile, Sums& sums) {
    add_levels(tile, 2, non_linear_levels(), low_halves(tile.word(0)), sums);
}

PYDFLASH_INLINE void add_iq4_xs(Tile tile, Sums& sums) {
    Bits header[4];
    tile.transpose(0, header);
    for (int run = 0; run < 8; run++) {
        const Words factor = Words((header[1] >> 4 * run & 15) | (header[0] >> (16 + 2 * run) & 3) << 4) - 32;
        add_levels(tile, 8 + 16 * run, non_linear_levels(), low_halves(header[0]) * to_floats(factor), sums);
    }
}

// The levels are doubled, to make integers of them.
PYDFLASH_INLINE void add_mxfp4(Tile tile, Sums& sums) {
    const Floats scale = Floats((tile.word(0) & 255) << 23) * 0.5f;
    add_levels(tile, 1, _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), scale, sums);
}

// Q4_K, and with a fifth bit Q5_K: eight runs, each with a 6-bit scale and a 6-bit minimum.
template <bool kFifthBit>
PYDFLASH_INLINE void add_k(Tile tile, Sums& sums) {
    Bits header[4], fifth[8];
    tile.transpose(0, header);
    if constexpr (kFifthBit) tile.transpose_32(16, fifth);
    const Floats d = low_halves(header[0]), minus_dmin = -low_halves(header[0] >> 16);
    const Bits scales[2] = {header[1] & 0x3f3f3f3f, (header[3] & 0x0f0f0f0f) | (header[1] >> 2 & 0x30303030)};
    const Bits mins[2] = {header[2] & 0x3f3f3f3f,
                          (header[3] >> 4 & 0x0f0f0f0f) | (header[2] >> 2 & 0x30303030)};
    for (int pair = 0; pair < 4; pair++) {
        Bits bytes[8], codes[8];
        tile.transpose_32((kFifthBit ? 48 : 16) + 32 * pair, bytes);
#pragma GCC unroll 2
        for (int high = 0; high < 2; high++) {
            const int run = 2 * pair + high;
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) {
                codes[j] = bytes[j] >> 4 * high & 0x0f0f0f0f;
                if constexpr (kFifthBit) codes[j] |= fifth[j] >> run << 4 & 0x10101010;
            }
            const auto own = [&](const Bits* all) {
                return to_floats(Words(all[run / 4] >> 8 * (run % 4) & 63));
            };
            sums.add<kFifthBit ? 31 : 15>(codes, d * own(scales), minus_dmin * own(mins));
        }
    }
}

PYDFLASH_INLINE void add_q6_k(Tile tile, Sums& sums) {
    Bits scales[4];
    tile.transpose(192, scales);
    const Floats d = low_halves(tile.word(194, 3) >> 16);
    for (int half = 0; half < 2; half++) {
        Bits low[16], high[8], codes[8];
        tile.transpose_32(64 * half, low), tile.transpose_32(64 * half + 32, low + 8);
        tile.transpose_32(128 + 32 * half, high);
#pragma GCC unroll 4
        for (int run = 0; run < 4; run++) {
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) {
                const Bits top = run < 2 ? high[j] << (4 - 2 * run) : high[j] >> (2 * run - 4);
                codes[j] = (low[8 * (run % 2) + j] >> 4 * (run / 2) & 0x0f0f0f0f) | (top & 0x30303030);
            }
            const auto scale = [&](int i) {
                return d * to_floats(Words(scales[2 * half + i / 4] << (24 - 8 * (i % 4))) >> 24);
            };
            sums.add_halves(codes, scale(2 * run), scale(2 * run + 1));
        }
    }
}

template <int kBlockBytes, void (*kAddBlock)(Tile, Sums&)>
void multiply(const Worker& worker, const MatmulTask& task) {
    const size_t stride = task.matrix.stride;
    for (int row = task.first_row; row < task.end_row; row += kLanes) {
        const int rows = min(kLanes, task.end_row - row);
        const uint8_t* weights = task.matrix.row(row);
        if (rows < kLanes) {  // the last rows, which are padded with zeros
            __builtin_memset(worker.scratch, 0, kLanes * stride);
            weights = static_cast<uint8_t*>(__builtin_memcpy(worker.scratch, weights, rows * stride));
        }
        for (int first = 0; first < task.vectors; first += kInputsAtOnce) {
            Floats values[kInputsAtOnce];
            Sums sums{task.inputs + first, min(kInputsAtOnce, task.vectors - first), values};
            for (int i = 0; i < sums.count; i++) values[i] = Floats{};
            // The hardware does not foresee reads that hop from row to row, so the next tile is prefetched in
            // order.
            const uint8_t* next = task.matrix.row(row + kLanes);
            for (size_t at = 0; at < stride; at += kBlockBytes, next += kLanes * kBlockBytes) {
#pragma GCC unroll 16
                for (int line = 0; line < kLanes * kBlockBytes; line += 64)
                    __builtin_prefetch(next + line, 0, 2);
                kAddBlock({weights + at, stride}, sums);
            }
            for (int i = 0; i < sums.count; i++) {
                float* out = task.outputs[first + i] + row;
                rows == kLanes ? store(out, values[i])
                               : void(__builtin_memcpy(out, values + i, rows * sizeof(float)));
            }
        }
    }
}

auto multiplier(ggml_type type) -> void (*)(const Worker&, const MatmulTask&) {
    switch (type) {
        case GGML_TYPE_Q8_0: return multiply<34, add_q8_0>;
        case GGML_TYPE_Q4_0: return multiply<18, add_q4_0>;
        case GGML_TYPE_Q5_0: return multiply<22, add_q5_0>;
        case GGML_TYPE_IQ4_NL: return multiply<18, add_iq4_nl>;
        case GGML_TYPE_IQ4_XS: return multiply<136, add_iq4_xs>;
        case GGML_TYPE_MXFP4: return multiply<17, add_mxfp4>;
        case GGML_TYPE_Q4_K: return multiply<144, add_k<false>>;
        case GGML_TYPE_Q5_K: return multiply<176, add_k<true>>;
        case GGML_TYPE_Q6_K: return multiply<210, add_q6_k>;
        default: return nullptr;
    }
}

}  // namespace

#else

// Here ggml's dot products are the best that there is.
static auto multiplier(ggml_type) -> void (*)(const Worker&, const MatmulTask&) {
    return nullptr;
}

#endif

bool multiplies_bytes(ggml_type type) {
    return multiplier(type) != nullptr;
}

void multiply_bytes(const Worker& worker, const MatmulTask& task) {
    if (const auto kernel = multiplier(task.matrix.type)) kernel(worker, task);
}

void round_to_bytes(const float* values, int count, ByteRun* out) {
    using Bytes = int8_t __attribute__((vector_size(kLanes)));
    constexpr float kRounder = 12582912;  // adding it leaves the nearest integer in a float's low bits
    for (; count > 0; count -= 32, values += 32, out++) {
        Floats top{};
        for (int i = 0; i < 32; i += kLanes) top = max(top, Floats(load<Bits>(values + i) & 0x7fffffff));
        out->scale = largest(top) / 127;
        const float inverse = out->scale > 1e-37f ? 1 / out->scale : 0;
        Floats halves[2] = {};
        for (int i = 0; i < 32; i += kLanes) {
            const Floats rounded = load(values + i) * inverse + kRounder;
            const Bytes bytes = __builtin_convertvector(Words(rounded), Bytes);
            __builtin_memcpy(out->values + i, &bytes, kLanes);
            halves[i / 16] += rounded - kRounder;
        }
        const float sums[2] = {total(halves[0]), total(halves[1])};
        out->sum = out->scale * (sums[0] + sums[1]);
        if (out->sum != out->sum) out->scale = out->sum;  // NaN must not get lost
        for (int i = 0; i < 2; i++) out->starts[i] = sums[i] == sums[i] ? -32 * static_cast<int>(sums[i]) : 0;
    }
}

}  // namespace pydflash::PYDFLASH_ISA
