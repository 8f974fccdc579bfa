// The types with evenly spaced codes and one scale for a block.
#pragma once

#include "kernels/cpu/quants/decoder.h"

namespace pydflash::PYDFLASH_ISA {

struct Q8_0 {
    static constexpr int kBytes = 34, kColumns = 32;
    static constexpr Coding kCoding{.group = 32, .zero = 128, .largest = 255};

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Run run;
        tile.read<8>(2, run.codes);
#pragma GCC unroll 8
        for (Bits& codes : run.codes) codes ^= kCoding.is_signed() ? 0 : 128 * kEachByte;
        run.scales[0] = low_halves(tile.word_at(0));
        emit(run);
    }
};

// A block is a scale, perhaps a minimum, perhaps the fifth bit of each code, and the nibbles.
template <int kBits, bool kMinimum>
struct Nibbles {
    static constexpr int kBytes = 2 + 2 * kMinimum + 4 * kBits, kColumns = 32;
    static constexpr Coding kCoding{
        .group = 32, .zero = kMinimum ? Coding::kHasMinimum : 1 << (kBits - 1), .largest = (1 << kBits) - 1};

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Run run;
        Bits header[4];
        tile.read<4>(0, header);
        read_nibbles(tile, kBytes - 16, run.codes);
        if constexpr (kBits == 5) {
            const Bits fifth = kMinimum ? header[1] : header[0] >> 16 | header[1] << 16;
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) run.codes[j] |= Bits(bit_is_set(fifth, j)) & 16 * kEachByte;
        }
        run.scales[0] = low_halves(header[0]);
        if constexpr (kMinimum) run.minimums[0] = low_halves(header[0] >> 16);
        emit(run);
    }
};

using Q4_0 = Nibbles<4, false>;
using Q4_1 = Nibbles<4, true>;
using Q5_0 = Nibbles<5, false>;
using Q5_1 = Nibbles<5, true>;

// A bit is -1 or 1.
struct Q1_0 {
    static constexpr int kBytes = 18, kColumns = 128;
    static constexpr Coding kCoding{.group = 32, .zero = 1, .largest = 3};

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Run run;
        Bits words[4];
        tile.read<4>(2, words);
        run.scales[0] = low_halves(tile.word_at(0));
        for (const Bits& bits : words) {
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) run.codes[j] = Bits(bit_is_set(bits, j)) & 2 * kEachByte;
            emit(run);
        }
    }
};

// A byte holds four neighbouring columns.
struct Q2_0 {
    static constexpr int kBytes = 18, kColumns = 64;
    static constexpr Coding kCoding{.group = 32, .zero = 1, .largest = 3};

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Run run;
        Bits words[4];
        tile.read<4>(2, words);
        run.scales[0] = low_halves(tile.word_at(0));
        for (int half = 0; half < 2; half++) {
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) {
                const Bits byte = words[2 * half + j / 4] >> j % 4 * 8 & 255, twice = byte | byte << 12;
                run.codes[j] = fields(twice | twice << 6, 0, 2);
            }
            emit(run);
        }
    }
};

// The screen of a head. Its columns come in the order of their bits, so the activations must be put in that
// order.
struct ScreenDecoder {
    static constexpr int kBytes = sizeof(ScreenBlock), kColumns = ScreenBlock::kWeights;
    static constexpr Coding kCoding{.group = 32, .zero = Coding::kHasMinimum, .largest = 3};

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Bits words[4];
        tile.read<4>(4, words);
        const Bits scales = tile.word_at(0);
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            Run run;
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) run.codes[j] = fields(words[2 * half + j / 4], j % 4 * 2, 2);
            run.scales[0] = low_halves(scales >> 16 * half);
            run.minimums[0] = -1.5f * run.scales[0];
            emit(run);
        }
    }
};

// Each half of a block has 32 bytes, and goes over them four times, from the low bits up.
struct TQ2_0 {
    static constexpr int kBytes = 66, kColumns = 256;
    static constexpr Coding kCoding{.group = 32, .zero = 1, .largest = 3};

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Run run;
        run.scales[0] = low_halves(tile.word_before(kBytes) >> 16);
        for (int half = 0; half < 2; half++) {
            Bits bytes[8];
            tile.read<8>(32 * half, bytes);
#pragma GCC unroll 4
            for (int at = 0; at < 8; at += 2) {
#pragma GCC unroll 8
                for (int j = 0; j < 8; j++) run.codes[j] = fields(bytes[j], at, 2);
                emit(run);
            }
        }
    }
};

// A byte is a fraction of 256 that is read in base 3. A block has three stretches, of 32, 16 and 4 bytes.
// Each gives the first digit of all its bytes, then the second, and so on.
struct TQ1_0 {
    static constexpr int kBytes = 54, kColumns = 256;
    static constexpr Coding kCoding{.group = 32, .zero = 1, .largest = 3};

    static PYDFLASH_INLINE Bits take_digits(Bits& fractions) {
        const Bytes before = Bytes(fractions);
        fractions = Bits(before + before + before);
        return Bits(Bytes{} - Bytes(before >= 86) - Bytes(before >= 171));
    }

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Run run;
        Bits bytes[8], last = tile.word_before(52);
        run.scales[0] = low_halves(tile.word_before(kBytes) >> 16);
        tile.read<8>(0, bytes);
        for (int i = 0; i < 5; i++) {
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) run.codes[j] = take_digits(bytes[j]);
            emit(run);
        }
        tile.read<4>(32, bytes);
        for (int i = 0; i < 2; i++) {
#pragma GCC unroll 8
            for (int j = 0; j < 8; j++) run.codes[j] = take_digits(bytes[j % 4]);
            emit(run);
        }
#pragma GCC unroll 8
        for (int j = 0; j < 8; j++) run.codes[j] = take_digits(j < 4 ? bytes[j] : last);
        emit(run);
    }
};

}  // namespace pydflash::PYDFLASH_ISA
