// The contract of a weight type's decoder on the CPU, and what the decoders share.
//
// A decoder reads one block from each of kLanes rows, in ggml's own layout. Lane r of every vector belongs to
// row r, so no sum has to cross a vector's lanes. A decoder is a struct with:
//
//   kBytes, kColumns   the size of a block
//   kCoding            how its codes become weights
//   decode(tile, emit) calls emit(run) for each 32 columns of the block, in order. It reads only inside the
//   block.
#pragma once

#include "kernels/cpu/isa/vectors.h"

namespace pydflash::PYDFLASH_ISA {

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kVnni = true;
#else
constexpr bool kVnni = false;
#endif

// A weight is scale * (code - zero), or scale * code + minimum if `zero` is kHasMinimum. Codes are unsigned
// bytes.
struct Coding {
    static constexpr int kHasMinimum = 0;

    int group;    // columns that share a scale: 32 or 16
    int zero;     // a power of two
    int largest;  // code

    // Without VNNI, the products of large unsigned codes overflow. Those codes are signed, with no zero.
    constexpr bool is_signed() const { return !kVnni && largest > 127; }
};

// 32 columns of a tile. Word j holds the codes of the columns 4j to 4j + 3.
struct Run {
    Bits codes[8];
    Floats scales[2], minimums[2];  // for each group
};

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
using SixteenBytes = uint8_t __attribute__((vector_size(16)));

constexpr uint32_t kEachByte = 0x01010101;

// kLanes rows of a matrix, from the start of some block on.
struct Tile {
    const uint8_t* data;
    size_t stride;

    // Lane r of out[j] is word j of the kWords words at `offset` in row r. kWords is a multiple of 4.
    template <int kWords>
    PYDFLASH_INLINE void read(int offset, Bits* out) const {
#pragma GCC unroll 4
        for (int j = 0; j < kWords; j += 4) transpose(offset + 4 * j, out + j);
    }

    // Both read 16 bytes, so the first suits the start of a block and the second its end.
    PYDFLASH_INLINE Bits word_at(int offset) const { return one_word(offset, 0); }
    PYDFLASH_INLINE Bits word_before(int end) const { return one_word(end - 16, 3); }

private:
    PYDFLASH_INLINE Bits one_word(int offset, int which) const {
        Bits words[4];
        read<4>(offset, words);
        return words[which];
    }

    PYDFLASH_INLINE void transpose(int offset, Bits* out) const {
        using TwoLongs = long long __attribute__((vector_size(16)));
        // Without the asm, the compiler keeps a pointer for each row, and runs out of registers.
        const uint8_t* quarters[kLanes / 4];
#pragma GCC unroll 4
        for (int i = 0; i < kLanes / 4; i++) {
            quarters[i] = data + 4 * i * stride;
            asm("" : "+r"(quarters[i]));
        }
        Bits in[4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            const auto row = [&](int quarter) {
                return load<TwoLongs>(quarters[quarter] + i * stride + offset);
            };
#if defined(__AVX512F__)
            __m512i rows = _mm512_maskz_broadcast_i32x4(0xffff, row(0));
            rows = _mm512_mask_broadcast_i32x4(rows, 0x00f0, row(1));
            rows = _mm512_mask_broadcast_i32x4(rows, 0x0f00, row(2));
            in[i] = Bits(_mm512_mask_broadcast_i32x4(rows, 0xf000, row(3)));
#elif defined(__AVX2__)
            in[i] = Bits(_mm256_set_m128i(row(1), row(0)));
#else
            in[i] = Bits(row(0));
#endif
        }
        const Words lane = counting(), quarter = lane & ~3;
        const Words words = quarter + (lane >> 1 & 1) + (lane & 1) * kLanes;
        const Words pairs = quarter + (lane & 1) + (lane >> 1 & 1) * kLanes;
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            const Bits a = __builtin_shuffle(in[0], in[1], words + 2 * half);
            const Bits b = __builtin_shuffle(in[2], in[3], words + 2 * half);
            out[2 * half] = __builtin_shuffle(a, b, pairs);
            out[2 * half + 1] = __builtin_shuffle(a, b, pairs + 2);
        }
    }
};

// The float16 in the low half of each word.
PYDFLASH_INLINE Floats low_halves(Bits words) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(words)));
#elif defined(__AVX2__)
    const __m256i low = __m256i(words & 0xffff);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
#else
    return halves_to_floats(words);
#endif
}

// The `width` bits from bit `at` on, of each word, as a float.
PYDFLASH_INLINE Floats number_at(Bits words, int at, int width) {
    return to_floats(Words(words >> at & ((1u << width) - 1)));
}

// The `width` bits from bit `at` on, of each byte.
PYDFLASH_INLINE Bits fields(Bits bytes, int at, int width) {
    return bytes >> at & kEachByte * ((1 << width) - 1);
}

#ifdef __AVX2__
// Each byte of `indices` picks a byte from the 16 around it in `from`.
PYDFLASH_INLINE Bits pick_bytes(Bits from, Bits indices) {
#ifdef __AVX512F__
    return Bits(_mm512_shuffle_epi8(__m512i(from), __m512i(indices)));
#else
    return Bits(_mm256_shuffle_epi8(__m256i(from), __m256i(indices)));
#endif
}
#endif

// Each byte of `indices`, which is below 16, becomes its entry in the table.
PYDFLASH_INLINE Bits translate(SixteenBytes table, Bits indices) {
#ifdef __AVX2__
    using FourWords = uint32_t __attribute__((vector_size(16)));
    Bits repeated;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; i++) repeated[i] = FourWords(table)[i % 4];
    return pick_bytes(repeated, indices);
#else
    Bytes entries{};
#pragma GCC unroll 16
    for (uint8_t i = 0; i < 16; i++) entries |= Bytes(Bytes(indices) == i) & table[i];
    return Bits(entries);
#endif
}

// Each word has a bit for each column of a run. Gives -1 for the columns of word j whose bits are set, else
// 0.
PYDFLASH_INLINE auto bit_is_set(Bits words, int j) {
#ifdef __AVX2__
    const Bits byte = pick_bytes(words, Bits(counting(0, 4) % 16 + j / 2) * kEachByte);
#else
    const Bits own = words >> j / 2 * 8 & 255, twice = own | own << 8, byte = twice | twice << 16;
#endif
    const Bits bits = Bits{} + (0x08040201u << j % 2 * 4);
#ifdef __AVX512F__
    return Bytes(byte & bits) != 0;
#else
    return Bytes(byte & bits) == Bytes(bits);
#endif
}

// The 32 codes in 16 bytes, of which the first 16 are in the low nibbles.
PYDFLASH_INLINE void read_nibbles(Tile tile, int offset, Bits* codes) {
    tile.read<4>(offset, codes);
#pragma GCC unroll 4
    for (int j = 0; j < 4; j++) {
        codes[4 + j] = fields(codes[j], 4, 4);
        codes[j] = fields(codes[j], 0, 4);
    }
}

}  // namespace pydflash::PYDFLASH_ISA
