// The types whose codes are indices into a table. Each function decodes a block's weights at..at + 8.
#pragma once

#include "kernels/any_type/linear.h"

namespace pydflash::any_type {

// Each byte of `indices` becomes its entry. The compiler turns the table into two constants.
PYDFLASH_DEVICE uint64_t look_up(const int8_t (&table)[16], uint64_t indices) {
    uint64_t low = 0, high = 0, entries = 0;
    for (int i = 0; i < 8; i++) {
        low |= static_cast<uint64_t>(table[i] & 255) << 8 * i;
        high |= static_cast<uint64_t>(table[8 + i] & 255) << 8 * i;
    }
    for (int i = 0; i < 8; i++) {
        const uint32_t index = indices >> 8 * i;
        entries |= ((index & 8 ? high : low) >> 8 * (index & 7) & 255) << 8 * i;
    }
    return entries;
}

PYDFLASH_DEVICE Run decode(const block_iq4_nl& block, unsigned at) {
    return {look_up(kvalues_iq4nl, nibbles<2>(block.qs, at)), read_half(&block.d)};
}

PYDFLASH_DEVICE Run decode(const block_iq4_xs& block, unsigned at) {
    const int group = at / 32;
    const int low = block.scales_l[group / 2] >> group % 2 * 4 & 15, high = block.scales_h >> 2 * group & 3;
    return {look_up(kvalues_iq4nl, nibbles<2>(block.qs + 16 * group, at)),
            read_half(&block.d) * ((high << 4 | low) - 32)};
}

// The table of 4-bit floats holds them doubled, so both types halve their scale. This one is 2^(e - 127).
PYDFLASH_DEVICE Run decode(const block_mxfp4& block, unsigned at) {
    const float scale = block.e > 1 ? float_from_bits((block.e - 1) << 23) : 0x1p-128f * (1 + block.e);
    return {look_up(kvalues_fp4, nibbles<1>(block.qs, at)), scale};
}

// ggml ignores the sign bit of a scale, and so reads 0xff as 480. It reads the other NaN as zero.
PYDFLASH_DEVICE Run decode(const block_nvfp4& block, unsigned at) {
    const int bits = block.d[at / 16];
    const float scale = bits == 0x7f ? 0 : 128 * half_from_bits((bits & 0x7f) << 7);
    return {look_up(kvalues_fp4, fields<1>(block.qs + at / 16 * 8, at % 16 / 8 * 4, 4)), scale};
}

// Negates byte i where bit i of `signs` is set. No grid holds a zero, so nothing carries into the next byte.
PYDFLASH_DEVICE uint64_t with_signs(uint64_t magnitudes, uint32_t signs) {
    const uint64_t negative = bits_to_bytes(signs);
    return (magnitudes ^ negative * 255) + negative;
}

// Only seven signs are stored. The eighth makes the number of negative weights even.
PYDFLASH_DEVICE uint64_t with_seven_signs(uint64_t magnitudes, uint32_t signs) {
    return with_signs(magnitudes, ksigns_iq2xs[signs & 127]);
}

// The IQ1, IQ2 and IQ3 types scale a group by an odd number: 2n + 1, for the n in the low `width` bits.
PYDFLASH_DEVICE int odd_factor(uint32_t bits, int width = 4) {
    return 2 * (bits & ((1 << width) - 1)) + 1;
}

// A group of 32 is four grid indices, and a word of four times seven signs and the factor.
PYDFLASH_DEVICE Run decode(const block_iq2_xxs& block, unsigned at) {
    const uint8_t* group = reinterpret_cast<const uint8_t*>(block.qs) + at / 32 * 8;
    const uint32_t word = read<uint32_t, 2>(group + 4), run = at % 32 / 8;
    return {with_seven_signs(iq2xxs_grid[group[run]], word >> 7 * run),
            read_half(&block.d) * odd_factor(word >> 28) / 8};
}

PYDFLASH_DEVICE Run decode(const block_iq2_xs& block, unsigned at) {
    const uint32_t code = block.qs[at / 8];
    return {with_seven_signs(iq2xs_grid[code & 511], code >> 9),
            read_half(&block.d) * odd_factor(block.scales[at / 32] >> at % 32 / 16 * 4) / 8};
}

PYDFLASH_DEVICE Run decode(const block_iq2_s& block, unsigned at) {
    const int run = at / 8, high = block.qh[run / 4] >> run % 4 * 2 & 3;
    return {with_signs(iq2s_grid[high << 8 | block.qs[run]], block.qs[32 + run]),
            read_half(&block.d) * odd_factor(block.scales[at / 32] >> at % 32 / 16 * 4) / 8};
}

// An entry of an IQ3 grid is four weights. After the indices come words like IQ2_XXS's.
PYDFLASH_DEVICE Run decode(const block_iq3_xxs& block, unsigned at) {
    const uint32_t indices = read<uint16_t, 2>(block.qs + at / 4);
    const uint32_t word = read<uint32_t, 2>(block.qs + 64 + at / 32 * 4);
    const uint64_t first = iq3xxs_grid[indices & 255], second = iq3xxs_grid[indices >> 8];
    return {with_seven_signs(second << 32 | first, word >> at % 32 / 8 * 7),
            read_half(&block.d) * odd_factor(word >> 28) / 4};
}

PYDFLASH_DEVICE Run decode(const block_iq3_s& block, unsigned at) {
    const uint32_t indices = read<uint16_t, 2>(block.qs + at / 4), high = block.qh[at / 32] >> at % 32 / 4;
    const uint64_t first = iq3s_grid[(high & 1) << 8 | (indices & 255)];
    const uint64_t second = iq3s_grid[(high & 2) << 7 | indices >> 8];
    return {with_signs(second << 32 | first, block.signs[at / 8]),
            read_half(&block.d) * odd_factor(block.scales[at / 64] >> at % 64 / 32 * 4)};
}

// An entry of the IQ1 grid is eight nibbles, for -1, 0 or 1. A whole run is then moved down or up by 1/8.
PYDFLASH_DEVICE Run iq1_run(int index, bool down, float scale) {
    const uint64_t entry = iq1s_grid_gpu[index];
    return centred((entry >> 4 << 32 | entry) & kEachByte * 15, scale, down ? 1.125f : 0.875f);
}

PYDFLASH_DEVICE Run decode(const block_iq1_s& block, unsigned at) {
    const int group = block.qh[at / 32], high = group >> at % 32 / 8 * 3 & 7;
    return iq1_run(high << 8 | block.qs[at / 8], group >> 15,
                   read_half(&block.d) * odd_factor(group >> 12, 3));
}

// Each 16 bits of `scales` hold four 3-bit factors, and above them a nibble of the block's own scale.
PYDFLASH_DEVICE Run decode(const block_iq1_m& block, unsigned at) {
    const uint64_t scales = read<uint64_t, 1>(block.scales);
    uint32_t half_bits = 0;
    for (int i = 0; i < 4; i++) half_bits |= (scales >> (16 * i + 12) & 15) << 4 * i;
    const int high = block.qh[at / 16] >> at % 16 / 8 * 4;
    const int factor = odd_factor(scales >> (at / 64 * 16 + at % 64 / 16 * 3), 3);
    return iq1_run((high & 7) << 8 | block.qs[at / 8], high & 8, half_from_bits(half_bits) * factor);
}

}  // namespace pydflash::any_type
