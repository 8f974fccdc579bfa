// The IQ1, IQ2 and IQ3 types, whose codes are indices into a codebook. An entry is repacked into 32 bits,
// since wider loads from random places would have more bank conflicts. Every decoded weight is exact.
#pragma once

#include "kernels/cuda/quants/decoder.cuh"

namespace pydflash::cuda {

// A codebook in shared memory, of the words D::entry(i).
template <class D, int kEntries>
struct Codebook {
    static constexpr uint32_t kEntryStride = 4;
    static constexpr int kTableBytes = kEntries * kEntryStride;

    __device__ static void fill_table(uint8_t* table, int thread, int threads) {
#pragma unroll 2
        for (int i = 4 * thread; i < kEntries; i += 4 * threads)
            reinterpret_cast<uint4*>(table)[i / 4] = {D::entry(i), D::entry(i + 1), D::entry(i + 2),
                                                      D::entry(i + 3)};
    }

    // The address of entry 0, as a number that integer instructions can add to.
    __device__ static uint32_t start(const uint8_t* table) {
        return static_cast<uint32_t>(__cvta_generic_to_shared(table));
    }

    __device__ static uint32_t at(uint32_t address) {
        return *static_cast<const uint32_t*>(__cvta_shared_to_generic(address));
    }

    // The entry that lies byte i of `indices` entries after `from`. One dot product makes the address.
    __device__ static uint32_t by_byte(uint32_t indices, int i, uint32_t from) {
        return at(__dp4a(indices, kEntryStride << 8 * i, from));
    }
};

// A group's scale is the block's d times 2n + 1. This gives that number times `low` and times `high`, from
// the half 1024 + n in the low bits of `biased`.
__device__ __forceinline__ half2 odd_factors(uint32_t biased, float low, float high) {
    return __hfma2(__low2half2(bits_as<half2>(biased)), __floats2half2_rn(2 * low, 2 * high),
                   __floats2half2_rn(-2047 * low, -2047 * high));
}

// What IQ2 and IQ3 share: the codebook has magnitudes, and each run has 8 sign bits. Four weights are put
// together in a word, two in each half. The signs of the odd ones are the halves' top bits, and those of the
// even ones come next, so the even pair is read after a shift by one.
struct SignedGrid : Contiguous {
    static constexpr int kBlockSlabs = 4, kAlign = 2;
    static constexpr bool kSwapped = true;

    // A run's signs. Where only seven are stored, the lowest bit of `eighth` is the last one.
    struct Signs {
        uint32_t stored, eighth = 0;
    };

    // The eighth sign makes the number of negative weights even.
    __device__ static Signs with_parity(uint32_t seven) {
        return {seven, static_cast<uint32_t>(__popc(seven))};
    }

    __device__ static uint32_t load_bits(const uint8_t* p) { return load<uint16_t>(p); }

    // Nibble i of the two bytes at p, as the half 1024 + n.
    __device__ static uint32_t biased_nibble(const uint8_t* p, int i) {
        return and_or(load_bits(p) >> 4 * i, 15, kHalf1024);
    }

    // The word of a group of 32 in IQ2_XXS and IQ3_XXS: four times seven signs, and then the n of its scale.
    struct GroupWord {
        uint32_t bits;

        __device__ explicit GroupWord(const uint8_t* p) : bits(load_bits(p) + (load_bits(p + 2) << 16)) {}
        __device__ Signs signs(int t, int r) const {
            return with_parity(bits >> 14 * (t % 2) >> 7 * r & 127);
        }
        __device__ uint32_t biased_scale() const { return kHalf1024 + (bits >> 28); }
    };
};

// An IQ2 entry is a run of the magnitudes 8, 25 and 43. Less 8, these use only the bits 0x33, so two fit into
// a byte.
struct TwoBitGrid : SignedGrid {
    __device__ static float unit(const uint8_t* block) { return load_half(block) * 0x1p15f; }

    __device__ static uint32_t pack(uint64_t magnitudes) {
        const uint64_t less = magnitudes - 0x0808080808080808, bytes = less | less >> 6;
        return prmt(static_cast<uint32_t>(bytes), static_cast<uint32_t>(bytes >> 32), 0x6240);
    }

    __device__ static void decode_run(uint32_t entry, Signs signs, uint32_t biased_scale, uint32_t* w) {
        const half2 scales = odd_factors(biased_scale, 32, 16);
        // From byte 3 down to byte 0, each has the next two signs as its top bits.
        const uint32_t spread = signs.stored * 0x40100401u + (signs.eighth << 7);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t four = prmt(entry, spread, i ? 0x4351 : 0x6270);
            w[2 * i] =
                scaled(bits_as<half2>(and_or(four << 1, 0x80668066u, 0x00100010u)), __low2half2(scales));
            w[2 * i + 1] =
                scaled(bits_as<half2>(and_or(four, 0x80cc80ccu, 0x00200020u)), __high2half2(scales));
        }
    }
};

struct IQ2_XXS : TwoBitGrid, Codebook<IQ2_XXS, 256> {
    static constexpr ggml_type kType = GGML_TYPE_IQ2_XXS;
    static constexpr int kBlockBytes = 66;

    __device__ static uint32_t entry(int i) { return pack(iq2xxs_grid[i]); }

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w, const uint8_t* table) {
        const uint8_t* group = block + 2 + 16 * slab + 8 * (t / 2);
        const uint32_t indices = load_bits(group + 2 * (t % 2));
        const GroupWord word(group + 4);
#pragma unroll
        for (int r = 0; r < 2; r++)
            decode_run(by_byte(indices, r, start(table)), word.signs(t, r), word.biased_scale(), w + 4 * r);
    }
};

// A run's code is a 9-bit index and seven signs.
struct IQ2_XS : TwoBitGrid, Codebook<IQ2_XS, 512> {
    static constexpr ggml_type kType = GGML_TYPE_IQ2_XS;
    static constexpr int kBlockBytes = 74;

    __device__ static uint32_t entry(int i) { return pack(iq2xs_grid[i]); }

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w, const uint8_t* table) {
        const uint32_t scale = biased_nibble(block + 66 + 2 * slab, t);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const uint32_t code = load_bits(block + 2 + 16 * slab + 4 * t + 2 * r);
            const uint32_t address = __dp2a_lo(code & 511, kEntryStride, start(table));
            decode_run(at(address), with_parity(code >> 9), scale, w + 4 * r);
        }
    }
};

// After d come the low bytes of the indices, the signs, the indices' top two bits, and the scales.
struct IQ2_S : TwoBitGrid, Codebook<IQ2_S, 1024> {
    static constexpr ggml_type kType = GGML_TYPE_IQ2_S;
    static constexpr int kBlockBytes = 82;

    __device__ static uint32_t entry(int i) { return pack(iq2s_grid[i]); }

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w, const uint8_t* table) {
        const uint32_t low = load_bits(block + 2 + 8 * slab + 2 * t);
        const uint32_t signs = load_bits(block + 34 + 8 * slab + 2 * t);
        const uint32_t high = load_bits(block + 66 + 2 * slab) >> 4 * t & 15;
        const uint32_t indices = prmt(low, high * 0x41 & 0x0303, 0x5140);
        const uint32_t scale = biased_nibble(block + 74 + 2 * slab, t);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const uint32_t address = __dp2a_lo(indices, kEntryStride << 8 * r, start(table));
            decode_run(at(address), {r ? signs >> 8 : signs & 255}, scale, w + 4 * r);
        }
    }
};

// An IQ3 entry is four magnitudes, of 5 bits each.
struct ThreeBitGrid : SignedGrid {
    __device__ static uint32_t pack(uint32_t magnitudes) {
        return (magnitudes & 0x001f001fu) | (magnitudes >> 3 & 0x03e003e0u);
    }

    __device__ static void decode_run(const uint32_t (&entries)[2], Signs signs, uint32_t biased_scale,
                                      uint32_t* w) {
        const half2 scales = odd_factors(biased_scale, 32, 2);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t spread =
                i ? signs.stored * 0x01000400u + (signs.eighth << 31) : signs.stored * 0x10004000u;
            const uint32_t four = and_or(spread, 0xc000c000u, entries[i]);
            w[2 * i] = scaled(subnormals(four << 1, 0x803e803eu), __low2half2(scales));
            w[2 * i + 1] = scaled(subnormals(four, 0x83e083e0u), __high2half2(scales));
        }
    }
};

struct IQ3_XXS : ThreeBitGrid, Codebook<IQ3_XXS, 256> {
    static constexpr ggml_type kType = GGML_TYPE_IQ3_XXS;
    static constexpr int kBlockBytes = 98;

    __device__ static float unit(const uint8_t* block) { return load_half(block) * 0x1p17f; }

    __device__ static uint32_t entry(int i) { return pack(iq3xxs_grid[i] >> 1); }  // all magnitudes are even

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w, const uint8_t* table) {
        const GroupWord word(block + 66 + 8 * slab + 4 * (t / 2));
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const uint32_t indices = load_bits(block + 2 + 16 * slab + 4 * t + 2 * r);
            decode_run({by_byte(indices, 0, start(table)), by_byte(indices, 1, start(table))},
                       word.signs(t, r), word.biased_scale(), w + 4 * r);
        }
    }
};

// After d come the low bytes of the indices, their ninth bits, the signs, and the scales.
struct IQ3_S : ThreeBitGrid, Codebook<IQ3_S, 512> {
    static constexpr ggml_type kType = GGML_TYPE_IQ3_S;
    static constexpr int kBlockBytes = 110;

    __device__ static float unit(const uint8_t* block) { return load_half(block) * 0x1p18f; }

    __device__ static uint32_t entry(int i) { return pack(iq3s_grid[i]); }

    __device__ static void decode(const uint8_t* block, int slab, int t, Pairs& w, const uint8_t* table) {
        const uint32_t ninths = (load_bits(block + 66 + 2 * slab) >> 4 * t & 15) * 0x00204081u & 0x01010101u;
        const uint32_t signs = load_bits(block + 74 + 8 * slab + 2 * t);
        const uint32_t scale = biased_nibble(block + 106 + 2 * (slab / 2), 2 * (slab % 2) + t / 2);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const uint32_t low = load_bits(block + 2 + 16 * slab + 4 * t + 2 * r);
            const uint32_t indices = prmt(low, ninths, r ? 0x7160 : 0x5140);
            decode_run({at(__dp2a_lo(indices, kEntryStride, start(table))),
                        at(__dp2a_lo(indices, kEntryStride << 8, start(table)))},
                       {r ? signs >> 8 : signs & 255}, scale, w + 4 * r);
        }
    }
};

// An IQ1 entry is a run of the codes 0, 1 and 2, for -1, 0 and 1. The whole run is then moved up or down by
// 1/8. Each half of an entry has four codes of two bits.
struct OneBitGrid : OwnSlab, Codebook<OneBitGrid, 2048> {
    static constexpr bool kSwapped = true;

    __device__ static uint32_t entry(int i) { return iq1s_grid_gpu[i] | iq1s_grid_gpu[i] >> 6; }

    // Bits 0 to 2 of `high` are the top of the index. Weights are in units of 2^-12.
    __device__ static void decode_run(uint32_t low, int byte, uint32_t high, uint32_t n, bool down,
                                      uint32_t* w, const uint8_t* table) {
        const uint32_t codes = by_byte(low, byte, start(table) + (high & 7) * (256 * kEntryStride));
        const half2 factor = odd_factors(and_or(n, 7, kHalf1024), 1, 1);
        const half2 shift = __hmul2(
            factor, down ? __float2half2_rn(-1.125f * 0x1p-12f) : __float2half2_rn(-0.875f * 0x1p-12f));
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const half2 scales =
                __hmul2(factor, i < 2 ? __floats2half2_rn(4096, 1024) : __floats2half2_rn(256, 64));
            w[i] = scaled(subnormals(codes, 0x00030003u << 2 * i),
                          i % 2 ? __high2half2(scales) : __low2half2(scales), shift);
        }
    }
};

// Each 32 weights have 16 bits: the tops of four indices, the n of the scale, and the direction.
struct IQ1_S : OneBitGrid {
    static constexpr ggml_type kType = GGML_TYPE_IQ1_S;
    static constexpr int kBlockBytes = 50, kAlign = 2;

    __device__ static float unit(const uint8_t* block) { return load_half(block) * 0x1p12f; }

    __device__ static void decode(const uint8_t* block, int step, int t, Pairs& w, const uint8_t* table) {
        uint32_t low[2];
        load_words(block + 2 + 8 * t, 0, low);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const uint32_t group = load<uint16_t>(block + 34 + 4 * t + 2 * r);
            decode_run(low[r], step, group >> 3 * step, group >> 12, group >> 15, w + 4 * r, table);
        }
    }
};

// Each run has a nibble: the top of its index, and its direction. Each slab has 16 bits: the n of four
// scales, and above them a nibble of the block's d.
struct IQ1_M : OneBitGrid {
    static constexpr ggml_type kType = GGML_TYPE_IQ1_M;
    static constexpr int kBlockBytes = 56, kAlign = 8;

    __device__ static float unit(const uint8_t* block) {
        const uint2 scales = load<uint2>(block + 48);
        const uint32_t even = prmt(scales.x, scales.y, 0x51), odd = prmt(scales.x, scales.y, 0x73);
        return __half2float(__low2half(bits_as<half2>(select_bits(0x0f0f, even >> 4, odd)))) * 0x1p12f;
    }

    __device__ static void decode(const uint8_t* block, int step, int t, Pairs& w, const uint8_t* table) {
        const uint2 low = load<uint2>(block + 8 * t);
        const uint32_t nibbles = load<uint32_t>(block + 32 + 4 * t),
                       scales = load<uint16_t>(block + 48 + 2 * t);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const uint32_t high = nibbles >> 4 * (4 * r + step);
            decode_run(r ? low.y : low.x, step, high, scales >> 3 * (2 * r + step / 2), high & 8, w + 4 * r,
                       table);
        }
    }
};

}  // namespace pydflash::cuda
