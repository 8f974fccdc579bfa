// The IQ1, IQ2 and IQ3 types, in which an index into a grid stands for four or eight weights.
//
// A decoder lists all indices of a block, and then looks them up and expands them run by run. Indices
// and entries have 16 bits. Of each four in a row, one vector holds the first and the third, and the next
// vector the second and the fourth.
#pragma once

#include "kernels/cpu/grids.h"
#include "kernels/cpu/quants/decoder.h"

namespace pydflash::PYDFLASH_ISA {

// Lists four indices. Their low bytes are in `low`. Each has kWidth more bits in `high`, kStep bits apart.
template <int kWidth = 0, int kStep = kWidth>
PYDFLASH_INLINE void list_indices(Bits* out, Bits low, Bits high = Bits{}) {
    constexpr uint32_t kMask = ((1 << kWidth) - 1) * 0x01000100;
    high &= 0xffff;
    const Bits spread = high << 8 | high << (24 - 2 * kStep);
    out[0] = (low & 0x00ff00ff) | (spread & kMask);
    out[1] = (low >> 8 & 0x00ff00ff) | (spread >> kStep & kMask);
}

#ifdef __AVX512F__
// A permute searches 64 entries, and each further bit of an index chooses between two halves of the grid.
template <int kEntries>
PYDFLASH_INLINE __m512i search(const uint16_t* grid, __m512i indices) {
    if constexpr (kEntries == 64) {
        return _mm512_permutex2var_epi16(load<__m512i>(grid), indices, load<__m512i>(grid + 32));
    } else {
        return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(kEntries / 2)),
                                       search<kEntries / 2>(grid, indices),
                                       search<kEntries / 2>(grid + kEntries / 2, indices));
    }
}

template <int kEntries>
__attribute__((noinline)) void search_all(const uint16_t* grid, Bits* vectors, int count) {
    for (int i = 0; i < count; i++) vectors[i] = Bits(search<kEntries>(grid, __m512i(vectors[i])));
}
#endif

// The indices of a block, kPerRun for each run. Gather instructions are not used, since they are slow on most
// CPUs.
template <const auto& kGrid, int kPerRun>
struct Indices {
    Bits pairs[8][kPerRun / 2];

    // Call it once, when all are listed. AVX-512 then replaces each index by its packed entry.
    PYDFLASH_INLINE void finish() {
#ifdef __AVX512F__
        search_all<sizeof(kGrid.packed) / 2>(kGrid.packed, pairs[0], 4 * kPerRun);
#else
        asm("" : "+m"(pairs));  // Loading an index is faster than taking it out of a register.
#endif
    }

    // Entry i of a run, with a nibble in each byte.
    PYDFLASH_INLINE Bits entry(int run, int i) const {
        const Bits& pair = pairs[run][i / 4 * 2 + i % 2];
#ifdef __AVX512F__
        const Bits packed = i & 2 ? pair >> 16 : pair & 0xffff;
        return fields(packed | packed << 12, 0, 4);
#else
        const auto indices = reinterpret_cast<const uint8_t*>(&pair) + (i & 2);
        const auto of_row = [&](int row) { return kGrid.spread[load<uint16_t>(indices + 4 * row)]; };
#ifdef __AVX2__
        const auto of_two = [&](int row) {
            return _mm256_blend_epi32(_mm256_set1_epi32(of_row(row)), _mm256_set1_epi32(of_row(row + 1)),
                                      0xaa);
        };
        return Bits(_mm256_blend_epi32(_mm256_blend_epi32(of_two(0), of_two(2), 0xcc),
                                       _mm256_blend_epi32(of_two(4), of_two(6), 0xcc), 0xf0));
#else
        return Bits{of_row(0), of_row(1), of_row(2), of_row(3)};
#endif
#endif
    }

    // Gives each weight of run i the code of its level.
    PYDFLASH_INLINE void expand(int i, SixteenBytes codes, Run& run) const {
#pragma GCC unroll 8
        for (int j = 0; j < kPerRun; j++) {
            const Bits nibbles = entry(i, j);
            if constexpr (kPerRun == 8) {
                run.codes[j] = translate(codes, nibbles);
            } else {
                const uint8_t a = codes[0], b = codes[1], c = codes[2];
                run.codes[2 * j] = translate(SixteenBytes{a, b, c, 0, a, b, c, 0, a, b, c}, nibbles);
                run.codes[2 * j + 1] = translate(SixteenBytes{a, a, a, 0, b, b, b, 0, c, c, c}, nibbles);
            }
        }
    }
};

// Negates the weights whose bits in `signs` are set.
template <Coding kCoding>
PYDFLASH_INLINE void apply_signs(Bits signs, Run& run) {
#pragma GCC unroll 8
    for (int j = 0; j < 8; j++) {
        const Bytes codes = Bytes(run.codes[j]);
        run.codes[j] = Bits(bit_is_set(signs, j) ? uint8_t{2 * kCoding.zero} - codes : codes);
    }
}

// Each byte has seven signs. This adds the eighth, which makes the number of negative weights even.
PYDFLASH_INLINE Bits with_eighth_signs(Bits sevens) {
    constexpr SixteenBytes kParities = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    return sevens | translate(kParities, fields(sevens ^ sevens >> 4, 0, 4));
}

// A run's signs from the low 28 bits of a word.
PYDFLASH_INLINE Bits unpack_signs(Bits word) {
    const Bits halves = (word & 0x3fff) | (word << 2 & 0x3fff0000);
    return with_eighth_signs((halves & 0x007f007f) | (halves << 1 & 0x7f007f00));
}

// All these types scale a group by an odd number: 2n + 1, for the n in `width` bits from bit `at` on.
PYDFLASH_INLINE Floats odd_factor(Bits words, int at, int width = 4) {
    return fma(number_at(words, at, width), splat(2), splat(1));
}

// What the IQ2 types share. Their levels are 8, 25 and 43, in eighths.
template <int kGroup>
struct Iq2 {
    static constexpr int kColumns = 256;
    static constexpr Coding kCoding{.group = kGroup, .zero = 64, .largest = 127};

    static PYDFLASH_INLINE void expand(const auto& indices, int i, Bits signs, Run& run) {
        indices.expand(i, SixteenBytes{8, 25, 43} + 64, run);
        apply_signs<kCoding>(signs, run);
    }
};

// A run is a word of four indices, and a word of signs with the factor on top.
struct IQ2_XXS : Iq2<32> {
    static constexpr int kBytes = 66;

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Bits words[16];
        Indices<kIq2XxsGrid, 4> indices;
        tile.read<16>(2, words);
        for (int i = 0; i < 8; i++) list_indices(indices.pairs[i], words[2 * i]);
        indices.finish();
        const Floats scale = low_halves(tile.word_at(0)) * 0.125f;
        for (int i = 0; i < 8; i++) {
            Run run;
            expand(indices, i, unpack_signs(words[2 * i + 1]), run);
            run.scales[0] = scale * odd_factor(words[2 * i + 1], 28);
            emit(run);
        }
    }
};

// Eight weights are a 9-bit index and seven signs. The block ends with a nibble for each group.
struct IQ2_XS : Iq2<16> {
    static constexpr int kBytes = 74;

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Bits words[16], signs[8], end[4];
        Indices<kIq2XsGrid, 4> indices;
        tile.read<16>(2, words);
        tile.read<4>(kBytes - 16, end);
        for (int i = 0; i < 8; i++) {
            const Bits even = (words[2 * i] & 0xffff) | words[2 * i + 1] << 16;
            const Bits odd = words[2 * i] >> 16 | (words[2 * i + 1] & 0xffff0000);
            indices.pairs[i][0] = even & 0x01ff01ff;
            indices.pairs[i][1] = odd & 0x01ff01ff;
            signs[i] = with_eighth_signs((even >> 9 & 0x007f007f) | (odd >> 1 & 0x7f007f00));
        }
        indices.finish();
        const Floats scale = low_halves(tile.word_at(0)) * 0.125f;
        for (int i = 0; i < 8; i++) {
            Run run;
            expand(indices, i, signs[i], run);
            run.scales[0] = scale * odd_factor(end[2 + i / 4], i % 4 * 8);
            run.scales[1] = scale * odd_factor(end[2 + i / 4], i % 4 * 8 + 4);
            emit(run);
        }
    }
};

// A block has the low bytes of its indices, the signs, two more bits for each index, and a nibble for each
// group.
struct IQ2_S : Iq2<16> {
    static constexpr int kBytes = 82;

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Bits low[8], signs[8], end[4];
        Indices<kIq2SGrid, 4> indices;
        tile.read<8>(2, low);
        tile.read<8>(34, signs);
        tile.read<4>(66, end);
        for (int i = 0; i < 8; i++) list_indices<2>(indices.pairs[i], low[i], end[i / 4] >> i % 4 * 8);
        indices.finish();
        const Floats scale = low_halves(tile.word_at(0)) * 0.125f;
        for (int i = 0; i < 8; i++) {
            Run run;
            expand(indices, i, signs[i], run);
            run.scales[0] = scale * odd_factor(end[2 + i / 4], i % 4 * 8);
            run.scales[1] = scale * odd_factor(end[2 + i / 4], i % 4 * 8 + 4);
            emit(run);
        }
    }
};

// After the indices, each run has a word of signs with the factor on top. The levels are 4, 12, ... 52 and
// 62, in quarters. They are halved here.
struct IQ3_XXS {
    static constexpr int kBytes = 98, kColumns = 256;
    static constexpr Coding kCoding{.group = 32, .zero = 32, .largest = 63};

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Bits low[16], words[8];
        Indices<kIq3XxsGrid, 8> indices;
        tile.read<16>(2, low);
        tile.read<8>(66, words);
        for (int i = 0; i < 16; i++) list_indices(indices.pairs[i / 2] + i % 2 * 2, low[i]);
        indices.finish();
        const Floats scale = low_halves(tile.word_at(0)) * 0.5f;
        for (int i = 0; i < 8; i++) {
            Run run;
            indices.expand(i, SixteenBytes{34, 38, 42, 46, 50, 54, 58, 63}, run);
            apply_signs<kCoding>(unpack_signs(words[i]), run);
            run.scales[0] = scale * odd_factor(words[i], 28);
            emit(run);
        }
    }
};

// A block has the low bytes of its indices, a ninth bit for each, the signs, and a nibble for each run. The
// levels are the odd numbers up to 15.
struct IQ3_S {
    static constexpr int kBytes = 110, kColumns = 256;
    static constexpr Coding kCoding{.group = 32, .zero = 16, .largest = 31};

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Bits low[16], ninth[4], signs[8];
        Indices<kIq3SGrid, 8> indices;
        tile.read<16>(2, low);
        tile.read<4>(66, ninth);
        tile.read<8>(74, signs);
        for (int i = 0; i < 16; i++)
            list_indices<1>(indices.pairs[i / 2] + i % 2 * 2, low[i], ninth[i / 8] >> i % 8 * 4);
        indices.finish();
        const Floats scale = low_halves(tile.word_at(0));
        const Bits factors = tile.word_before(kBytes);
        for (int i = 0; i < 8; i++) {
            Run run;
            indices.expand(i, SixteenBytes{17, 19, 21, 23, 25, 27, 29, 31}, run);
            apply_signs<kCoding>(signs[i], run);
            run.scales[0] = scale * odd_factor(factors, 4 * i);
            emit(run);
        }
    }
};

// What the IQ1 types share. Their levels are -1, 0 and 1, moved up or down by an eighth. Codes count in
// eighths.
template <int kGroup>
struct Iq1 {
    static constexpr int kColumns = 256;
    static constexpr Coding kCoding{.group = kGroup, .zero = 16, .largest = 31};

    // Entry k of the run is moved down if the bit first + k * step of `down` is set.
    static PYDFLASH_INLINE void expand(const auto& indices, int i, Bits down, int first, int step, Run& run) {
        indices.expand(i, SixteenBytes{17 - 8, 17, 17 + 8}, run);
#pragma GCC unroll 8
        for (int j = 0; j < 8; j++)
            run.codes[j] -= Bits(Words(down << (31 - first - j / 2 * step)) >> 31) & 2 * kEachByte;
    }
};

// After the low bytes of the indices, a run has 16 bits: three more for each index, the factor, and the
// direction.
struct IQ1_S : Iq1<32> {
    static constexpr int kBytes = 50;

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Bits low[8], rest[4];
        Indices<kIq1Grid, 4> indices;
        tile.read<8>(2, low);
        tile.read<4>(34, rest);
        for (int i = 0; i < 8; i++) list_indices<3>(indices.pairs[i], low[i], rest[i / 2] >> i % 2 * 16);
        indices.finish();
        const Floats scale = low_halves(tile.word_at(0)) * 0.125f;
        for (int i = 0; i < 8; i++) {
            Run run;
            const Bits own = rest[i / 2] >> i % 2 * 16;
            expand(indices, i, own, 15, 0, run);
            run.scales[0] = scale * odd_factor(own, 12, 3);
            emit(run);
        }
    }
};

// After the low bytes, each index has a nibble: three more bits and the direction. Each 16 bits of the
// block's end hold four factors, and above them a nibble of the block's scale.
struct IQ1_M : Iq1<16> {
    static constexpr int kBytes = 56;

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Bits low[8], rest[4], end[4];
        Indices<kIq1Grid, 4> indices;
        tile.read<8>(0, low);
        tile.read<4>(32, rest);
        tile.read<4>(kBytes - 16, end);
        for (int i = 0; i < 8; i++) list_indices<3, 4>(indices.pairs[i], low[i], rest[i / 2] >> i % 2 * 16);
        indices.finish();
        const Bits nibbles = (end[2] >> 12 & 0x000f000f) | (end[3] >> 4 & 0x0f000f00);
        const Floats scale = low_halves(nibbles | nibbles >> 12) * 0.125f;
        for (int i = 0; i < 8; i++) {
            Run run;
            expand(indices, i, rest[i / 2] >> i % 2 * 16, 3, 4, run);
            const Bits factors = end[2 + i / 4] >> (i / 2 % 2 * 16 + i % 2 * 6);
            run.scales[0] = scale * odd_factor(factors, 0, 3);
            run.scales[1] = scale * odd_factor(factors, 3, 3);
            emit(run);
        }
    }
};

}  // namespace pydflash::PYDFLASH_ISA
