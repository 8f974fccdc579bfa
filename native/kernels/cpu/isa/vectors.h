// One instruction set's vectors. PYDFLASH_ISA names it, and all code in this folder lies in its namespace.
//
// This folder uses no inline function of the standard library: the linker could give one instruction set's
// copy of it to a CPU that cannot run it.
#pragma once

#include "kernels/cpu/isa_kernels.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace pydflash::PYDFLASH_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;  // SSE2 or NEON
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

template <class T>
PYDFLASH_INLINE T min(T a, T b) {
    return a < b ? a : b;
}

template <class T>
PYDFLASH_INLINE T max(T a, T b) {
    return a > b ? a : b;
}

template <class T = Floats>
PYDFLASH_INLINE T load(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof(value));
    return value;
}

PYDFLASH_INLINE void store(float* to, Floats value) {
    __builtin_memcpy(to, &value, sizeof(value));
}

PYDFLASH_INLINE Floats splat(float x) {
    return x - Floats{};
}

PYDFLASH_INLINE Floats to_floats(Words x) {
    return __builtin_convertvector(x, Floats);
}

// a * b + c. The compiler fuses nothing in this folder, so that unrolled copies of a loop round alike.
PYDFLASH_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#else
    return a * b + c;
#endif
}

// Lane i is the number first + step * i.
PYDFLASH_INLINE Words counting(int first = 0, int step = 1) {
    Words lanes;
    for (int i = 0; i < kLanes; i++) lanes[i] = first + step * i;
    return lanes;
}

// Combines all lanes, half against half.
template <class Combine>
PYDFLASH_INLINE float reduce(Floats x, Combine combine) {
#pragma GCC unroll 4
    for (int half = kLanes / 2; half; half /= 2) x = combine(x, __builtin_shuffle(x, counting() ^ half));
    return x[0];
}

PYDFLASH_INLINE float total(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return a + b; });
}

PYDFLASH_INLINE float largest(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

// Lane i is the total of x[i]. It overwrites x.
PYDFLASH_INLINE Floats totals(Floats* x) {
#pragma GCC unroll 4
    for (int count = kLanes / 2; count; count /= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < count; i++) {
            x[i] = __builtin_shuffle(x[2 * i], x[2 * i + 1], counting(0, 2)) +
                   __builtin_shuffle(x[2 * i], x[2 * i + 1], counting(1, 2));
        }
    }
    return x[0];
}

// The float16 in the low half of each word, without F16C.
PYDFLASH_INLINE Floats halves_to_floats(Bits bits) {
    // The product moves the exponent to float32's range, and normalises small values.
    const Bits rest = (bits & 0x7fff) << 13;
    const Bits magnitude = Words(rest) >= 0x0f800000 ? rest | 0x7f800000 : Bits(Floats(rest) * 0x1p112f);
    return Floats(magnitude | (bits & 0x8000) << 16);
}

// A vector of float32, float16, bfloat16 or 8-bit float values.
template <ggml_type kType>
PYDFLASH_INLINE Floats load_floats(const uint8_t* from) {
    using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
    if constexpr (kType == GGML_TYPE_F32) return load(from);
    if constexpr (kType == GGML_TYPE_BF16)
        return Floats(__builtin_convertvector(load<Halves>(from), Bits) << 16);
    if constexpr (kType == GGML_TYPE_F8_E4M3) {
        // Moved into a float16's fields, a value is 256 times too small. Only seven set bits mean NaN.
        using Narrow = int8_t __attribute__((vector_size(kLanes)));
#if defined(__AVX512F__)
        const Halves wide = Halves(_mm256_cvtepi8_epi16(__m128i(load<Narrow>(from))));
#elif defined(__AVX2__)
        const Halves wide = Halves(_mm_cvtepi8_epi16(__m128i{(long long)load<Narrow>(from)}));
#else
        const Halves wide = __builtin_convertvector(load<Narrow>(from), Halves);
#endif
        const Halves moved = wide << 7 & 0xbf80, halves = moved | ((moved + 0x80) & 0x4000);
        return 256 * load_floats<GGML_TYPE_F16>(reinterpret_cast<const uint8_t*>(&halves));
    }
#if defined(__AVX512F__)
    return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(load<__m128i>(from));
#else
    return halves_to_floats(__builtin_convertvector(load<Halves>(from), Bits));
#endif
}

// `count` values of any type as floats.
inline void widen(const uint8_t* from, ggml_type type, int count, float* out) {
    if (type == GGML_TYPE_F32) {
        __builtin_memcpy(out, from, count * sizeof(float));
    } else if (type == GGML_TYPE_F16 && count % kLanes == 0) {
        for (int i = 0; i < count; i += kLanes) store(out + i, load_floats<GGML_TYPE_F16>(from + 2 * i));
    } else if (type == GGML_TYPE_BF16 && count % kLanes == 0) {
        for (int i = 0; i < count; i += kLanes) store(out + i, load_floats<GGML_TYPE_BF16>(from + 2 * i));
    } else {
        ggml_get_type_traits(type)->to_float(from, out, count);
    }
}

inline float dot(const float* a, const float* b, int count) {
    Floats sums{};
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) sums = fma(load(a + i), load(b + i), sums);
    float sum = total(sums);
    for (; i < count; i++) sum += a[i] * b[i];
    return sum;
}

bool multiplies_bytes(ggml_type type);
DecodedRows decode_rows(const Matrix& matrix, int first, int end, uint32_t* out);
void multiply_bytes(const MatmulTask& task, void* scratch);
void round_to_bytes(const float* values, int count, ByteRun* out);

void elementwise(const Worker& worker, const Step* steps, int size, int row, int first, int count);
void matmul(const MatmulTask& task, CpuTraits traits, float* scratch);
void attention(const Worker& worker, const AttentionLaunch& launch, const AttentionTask& task, int key_head);
void score_blocks(const Worker& worker, const IndexerLaunch& indexer, int row, int first, int end);
void sparse_attention(const Worker& worker, const SparseAttentionLaunch& launch, int row, int first_head,
                      int heads);
void delta_rule(const Worker& worker, const DeltaLaunch& layer, const Walk& walk, int head, bool replay);
void recurrence(const Worker& worker, const RecurrenceLaunch& layer, const Walk& walk, int first, int end,
                bool advance);

uint64_t above(const float* logits, float threshold);
void add_exponentials(const float* logits, float scale, float* max, float* sum);

}  // namespace pydflash::PYDFLASH_ISA
