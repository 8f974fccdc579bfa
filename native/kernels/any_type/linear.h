// The types whose codes are evenly spaced integers. Each function decodes a block's weights at..at + 8.
#pragma once

#include "kernels/any_type/codes.h"

namespace pydflash::any_type {

// 32 codes in 16 bytes: the low nibbles come first, then the high ones.
template <int kAlign>
PYDFLASH_DEVICE uint64_t nibbles(const uint8_t* bytes, unsigned at) {
    return fields<kAlign>(bytes + at % 16, at % 32 / 16 * 4, 4);
}

// 256 codes in 64 bytes: each half has 32 bytes, and goes over them four times, from the low bits up.
template <int kAlign>
PYDFLASH_DEVICE uint64_t bit_pairs(const uint8_t* bytes, unsigned at) {
    return fields<kAlign>(bytes + at / 128 * 32 + at % 32, at % 128 / 32 * 2, 2);
}

PYDFLASH_DEVICE Run decode(const block_q1_0& block, unsigned at) {
    return centred(bits_to_bytes(block.qs[at / 8]) << 1, read_half(&block.d), 1);
}

PYDFLASH_DEVICE Run decode(const block_q2_0& block, unsigned at) {
    const uint64_t packed = read<uint16_t, 2>(block.qs + at / 4);
    uint64_t codes = 0;
    for (int i = 0; i < 8; i++) codes |= (packed >> 2 * i & 3) << 8 * i;
    return centred(codes, read_half(&block.d), 1);
}

PYDFLASH_DEVICE Run decode(const block_q4_0& block, unsigned at) {
    return centred(nibbles<2>(block.qs, at), read_half(&block.d), 8);
}

PYDFLASH_DEVICE Run decode(const block_q4_1& block, unsigned at) {
    const auto [scale, min] = read_scale_and_min(&block);
    return {nibbles<4>(block.qs, at), scale, min};
}

PYDFLASH_DEVICE Run decode(const block_q5_0& block, unsigned at) {
    return centred(nibbles<2>(block.qs, at) | bits_to_bytes(block.qh[at / 8]) << 4, read_half(&block.d), 16);
}

PYDFLASH_DEVICE Run decode(const block_q5_1& block, unsigned at) {
    const auto [scale, min] = read_scale_and_min(&block);
    return {nibbles<4>(block.qs, at) | bits_to_bytes(block.qh[at / 8]) << 4, scale, min};
}

PYDFLASH_DEVICE Run decode(const block_q8_0& block, unsigned at) {
    return {read<uint64_t, 2>(block.qs + at), read_half(&block.d)};
}

PYDFLASH_DEVICE Run decode(const block_q2_K& block, unsigned at) {
    const auto [scale, min] = read_scale_and_min(block.qs + sizeof(block.qs));
    const int factors = block.scales[at / 16];
    return {bit_pairs<4>(block.qs, at), scale * (factors & 15), -min * (factors >> 4)};
}

PYDFLASH_DEVICE Run decode(const block_q3_K& block, unsigned at) {
    const int group = at / 16;
    const int low = block.scales[group % 8] >> group / 8 * 4 & 15;
    const int high = block.scales[8 + group % 4] >> group / 4 * 2 & 3;
    const uint64_t codes = bit_pairs<2>(block.qs, at) | fields<2>(block.hmask + at % 32, at / 32, 1) << 2;
    return centred(codes, read_half(&block.d) * ((high << 4 | low) - 32), 4);
}

// All of Q4_K, and all of Q5_K but the fifth bit. Each group of 32 has a 6-bit scale and a 6-bit minimum.
// Those of the last four groups keep their top bits above those of the first four.
template <class Block>
PYDFLASH_DEVICE Run decode_nibbles_with_mins(const Block& block, unsigned at) {
    const int group = at / 32;
    const auto six_bits = [&](int is_min) {
        const int byte = block.scales[4 * is_min + group % 4];
        return group < 4 ? byte & 63 : byte >> 6 << 4 | (block.scales[8 + group % 4] >> 4 * is_min & 15);
    };
    const auto [scale, min] = read_scale_and_min(&block);
    return {fields<4>(block.qs + group / 2 * 32 + at % 32, group % 2 * 4, 4), scale * six_bits(0),
            -min * six_bits(1)};
}

PYDFLASH_DEVICE Run decode(const block_q4_K& block, unsigned at) {
    return decode_nibbles_with_mins(block, at);
}

PYDFLASH_DEVICE Run decode(const block_q5_K& block, unsigned at) {
    Run run = decode_nibbles_with_mins(block, at);
    run.codes |= fields<4>(block.qh + at % 32, at / 32, 1) << 4;
    return run;
}

PYDFLASH_DEVICE Run decode(const block_q6_K& block, unsigned at) {
    const uint64_t low = fields<2>(block.ql + at / 128 * 64 + at % 64, at % 128 / 64 * 4, 4);
    return centred(low | bit_pairs<2>(block.qh, at) << 4, read_half(&block.d) * block.scales[at / 16], 32);
}

// Digit `place` of each of four bytes, where a byte is a fraction of 256 that is read in base 3.
PYDFLASH_DEVICE uint64_t ternary_digits(const uint8_t* p, int place) {
    constexpr uint64_t kPowersOf3 = 0x511b090301;
    const uint32_t bytes = read<uint32_t, 2>(p), power = kPowersOf3 >> 8 * place & 255;
    uint32_t digits = 0;
    for (int i = 0; i < 4; i++) digits |= ((bytes >> 8 * i) * power & 255) * 3 >> 8 << 8 * i;
    return digits;
}

// Three stretches, of 32, 16 and 4 bytes. Each gives the first digit of all its bytes, then the second, and
// so on.
PYDFLASH_DEVICE Run decode(const block_tq1_0& block, unsigned at) {
    const bool last = at >= 240;
    const uint8_t* p = last ? block.qh : at < 160 ? block.qs + at % 32 : block.qs + 32 + at % 16;
    const int place = last ? (at - 240) / 4 : at < 160 ? at / 32 : (at - 160) / 16;
    const uint64_t codes = ternary_digits(p, place) | ternary_digits(last ? p : p + 4, place + last) << 32;
    return centred(codes, read_half(&block.d), 1);
}

PYDFLASH_DEVICE Run decode(const block_tq2_0& block, unsigned at) {
    return centred(bit_pairs<2>(block.qs, at), read_half(&block.d), 1);
}

}  // namespace pydflash::any_type
