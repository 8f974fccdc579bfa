// The types whose nibbles pick one of 16 unevenly spaced levels.
#pragma once

#include "kernels/cpu/quants/decoder.h"

namespace pydflash::PYDFLASH_ISA {

using Levels = int8_t __attribute__((vector_size(16)));

// Turns a run's nibbles into codes.
template <Coding kCoding>
PYDFLASH_INLINE void pick_levels(Levels levels, Run& run) {
    const SixteenBytes table = SixteenBytes(levels) + uint8_t{kCoding.is_signed() ? 0 : kCoding.zero};
#pragma GCC unroll 8
    for (Bits& codes : run.codes) codes = translate(table, codes);
}

constexpr Levels kIq4Levels = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

struct IQ4_NL {
    static constexpr int kBytes = 18, kColumns = 32;
    static constexpr Coding kCoding{.group = 32, .zero = 128, .largest = 255};

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Run run;
        read_nibbles(tile, 2, run.codes);
        pick_levels<kCoding>(kIq4Levels, run);
        run.scales[0] = low_halves(tile.word_at(0));
        emit(run);
    }
};

// A run's factor has six bits: two in the block's first word, above the scale, and four in its second.
struct IQ4_XS {
    static constexpr int kBytes = 136, kColumns = 256;
    static constexpr Coding kCoding = IQ4_NL::kCoding;

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Bits header[4];
        tile.read<4>(0, header);
        const Floats scale = low_halves(header[0]);
        for (int i = 0; i < 8; i++) {
            Run run;
            read_nibbles(tile, 8 + 16 * i, run.codes);
            pick_levels<kCoding>(kIq4Levels, run);
            const Bits factor = (header[1] >> 4 * i & 15) | (header[0] >> (16 + 2 * i) & 3) << 4;
            run.scales[0] = scale * to_floats(Words(factor) - 32);
            emit(run);
        }
    }
};

// The 4-bit floats are doubled, to make integers of them. So both types halve their scales.
constexpr Levels kFp4Levels = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// The scale is a float32's exponent.
struct MXFP4 {
    static constexpr int kBytes = 17, kColumns = 32;
    static constexpr Coding kCoding{.group = 32, .zero = 16, .largest = 31};

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Run run;
        read_nibbles(tile, 1, run.codes);
        pick_levels<kCoding>(kFp4Levels, run);
        run.scales[0] = Floats((tile.word_at(0) & 255) << 23) * 0.5f;
        emit(run);
    }
};

// A group has eight bytes of nibbles, and an 8-bit float as its scale. ggml ignores that one's sign, and
// reads 0x7f as zero. Moved into a float16's fields, it is 256 times too small.
struct NVFP4 {
    static constexpr int kBytes = 36, kColumns = 64;
    static constexpr Coding kCoding{.group = 16, .zero = 16, .largest = 31};

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        const Bytes stored = Bytes(tile.word_at(0));
        const Bits scales = Bits(stored == 0x7f ? Bytes{} : stored);
        for (int i = 0; i < 2; i++) {
            Run run;
            Bits bytes[4];
            tile.read<4>(4 + 16 * i, bytes);
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) run.codes[j] = fields(bytes[j / 4 * 2 + j % 2], j / 2 % 2 * 4, 4);
            pick_levels<kCoding>(kFp4Levels, run);
#pragma GCC unroll 2
            for (int group = 0; group < 2; group++)
                run.scales[group] = 128 * low_halves((scales >> (16 * i + 8 * group) & 0x7f) << 7);
            emit(run);
        }
    }
};

}  // namespace pydflash::PYDFLASH_ISA
