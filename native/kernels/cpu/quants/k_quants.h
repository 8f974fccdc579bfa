// The K-quants. A block of 256 columns has a float16 scale, which each group multiplies by a small integer.
#pragma once

#include "kernels/cpu/quants/decoder.h"

namespace pydflash::PYDFLASH_ISA {

// Each group has a byte with a 4-bit scale and a 4-bit minimum. Each half of a block has 32 bytes of codes,
// and goes over them four times, from the low bits up.
struct Q2_K {
    static constexpr int kBytes = 84, kColumns = 256;
    static constexpr Coding kCoding{.group = 16, .zero = Coding::kHasMinimum, .largest = 3};

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Bits factors[4];
        tile.read<4>(0, factors);
        const Bits both = tile.word_before(kBytes);
        const Floats scale = low_halves(both), minimum = -low_halves(both >> 16);
        for (int half = 0; half < 2; half++) {
            Bits bytes[8];
            tile.read<8>(16 + 32 * half, bytes);
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) {
                Run run;
#pragma GCC unroll 8
                for (int j = 0; j < 8; j++) run.codes[j] = fields(bytes[j], 2 * i, 2);
#pragma GCC unroll 2
                for (int group = 0; group < 2; group++) {
                    const int at = i % 2 * 16 + 8 * group;
                    run.scales[group] = scale * number_at(factors[2 * half + i / 2], at, 4);
                    run.minimums[group] = minimum * number_at(factors[2 * half + i / 2], at + 4, 4);
                }
                emit(run);
            }
        }
    }
};

PYDFLASH_INLINE Floats signed_byte(Bits words, int which) {
    return to_floats(Words(words << (24 - 8 * which)) >> 24);
}

// The two low bits lie as in Q2_K. The third bits come first, in 32 bytes that each run goes over once. A
// scale has six bits: a nibble in the first eight bytes of twelve, and two bits in the last four.
struct Q3_K {
    static constexpr int kBytes = 110, kColumns = 256;
    static constexpr Coding kCoding{.group = 16, .zero = 4, .largest = 7};

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Bits third[8], packed[4];
        tile.read<8>(0, third);
        tile.read<4>(92, packed);
        const Floats scale = low_halves(tile.word_before(kBytes) >> 16);
        for (int half = 0; half < 2; half++) {
            Bits bytes[8];
            tile.read<8>(32 + 32 * half, bytes);
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) {
                Run run;
#pragma GCC unroll 8
                for (int j = 0; j < 8; j++) {
                    const Bits top = i < 2 ? third[j] << (2 - i) : third[j] >> (i - 2);
                    run.codes[j] = fields(bytes[j], 2 * i, 2) | (top & 4 * kEachByte);
                }
                const Bits six_bits =
                    fields(packed[1 + i / 2], 4 * half, 4) | fields(packed[3], 4 * half + i / 2 * 2, 2) << 4;
                const Bits factors = Bits(Bytes(six_bits) - 32);
                run.scales[0] = scale * signed_byte(factors, i % 2 * 2);
                run.scales[1] = scale * signed_byte(factors, i % 2 * 2 + 1);
                emit(run);
            }
#pragma GCC unroll 8
            for (Bits& bits : third) bits >>= 4;
        }
    }
};

// Q4_K and Q5_K. Each run has a 6-bit scale and a 6-bit minimum. Those of the last four runs keep their top
// bits above those of the first four.
template <int kBits>
struct KNibbles {
    static constexpr int kBytes = 16 + 32 * kBits, kColumns = 256;
    static constexpr Coding kCoding{.group = 32, .zero = Coding::kHasMinimum, .largest = (1 << kBits) - 1};

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Bits header[4], fifth[8];
        tile.read<4>(0, header);
        if constexpr (kBits == 5) tile.read<8>(16, fifth);
        const Floats scale = low_halves(header[0]), minimum = -low_halves(header[0] >> 16);
        const Bits scales[2] = {fields(header[1], 0, 6), fields(header[3], 0, 4) | fields(header[1], 6, 2)
                                                                                       << 4};
        const Bits minimums[2] = {fields(header[2], 0, 6), fields(header[3], 4, 4) | fields(header[2], 6, 2)
                                                                                         << 4};
        for (int pair = 0; pair < 4; pair++) {
            Bits bytes[8];
            tile.read<8>(kBytes - 128 + 32 * pair, bytes);
#pragma GCC unroll 2
            for (int high = 0; high < 2; high++) {
                const int i = 2 * pair + high;
                Run run;
#pragma GCC unroll 8
                for (int j = 0; j < 8; j++) {
                    run.codes[j] = fields(bytes[j], 4 * high, 4);
                    if constexpr (kBits == 5) run.codes[j] |= fifth[j] >> i << 4 & 16 * kEachByte;
                }
                run.scales[0] = scale * number_at(scales[i / 4], i % 4 * 8, 6);
                run.minimums[0] = minimum * number_at(minimums[i / 4], i % 4 * 8, 6);
                emit(run);
            }
        }
    }
};

using Q4_K = KNibbles<4>;
using Q5_K = KNibbles<5>;

// Each half of a block has 64 bytes of nibbles and 32 bytes of top bits. A scale is a signed byte.
struct Q6_K {
    static constexpr int kBytes = 210, kColumns = 256;
    static constexpr Coding kCoding{.group = 16, .zero = 32, .largest = 63};

    static PYDFLASH_INLINE void decode(Tile tile, auto emit) {
        Bits factors[4];
        tile.read<4>(192, factors);
        const Floats scale = low_halves(tile.word_before(kBytes) >> 16);
        for (int half = 0; half < 2; half++) {
            Bits low[16], high[8];
            tile.read<16>(64 * half, low);
            tile.read<8>(128 + 32 * half, high);
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) {
                Run run;
#pragma GCC unroll 8
                for (int j = 0; j < 8; j++) {
                    const Bits top = i < 2 ? high[j] << (4 - 2 * i) : high[j] >> (2 * i - 4);
                    run.codes[j] = fields(low[i % 2 * 8 + j], i / 2 * 4, 4) | (top & 0x30 * kEachByte);
                }
                run.scales[0] = scale * signed_byte(factors[2 * half + i / 2], i % 2 * 2);
                run.scales[1] = scale * signed_byte(factors[2 * half + i / 2], i % 2 * 2 + 1);
                emit(run);
            }
        }
    }
};

}  // namespace pydflash::PYDFLASH_ISA
