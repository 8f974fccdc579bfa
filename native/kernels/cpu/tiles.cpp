// Uses no inline function from another file: the linker could give this copy of it to a CPU that cannot run
// it.
#include "kernels/cpu/tiles.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace pydflash {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;  // SSE2 or NEON
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = int32_t __attribute__((vector_size(4 * kLanes)));

template <class T>
T load(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof(value));
    return value;
}

float total(Floats x) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < kLanes; i++) sum += x[i];
    return sum;
}

void widen(const void* row, ggml_type type, int count, float* out) {
    const auto* halves = static_cast<const uint16_t*>(row);
    if (type == GGML_TYPE_F32) {
        __builtin_memcpy(out, row, count * sizeof(float));
    } else if (type == GGML_TYPE_BF16) {
        for (int i = 0; i < count; i++)
            out[i] = __builtin_bit_cast(float, static_cast<uint32_t>(halves[i]) << 16);
#ifdef __AVX2__
    } else if (type == GGML_TYPE_F16) {
        int i = 0;
        for (; i + 8 <= count; i += 8) _mm256_storeu_ps(out + i, _mm256_cvtph_ps(load<__m128i>(halves + i)));
        for (; i < count; i++) out[i] = _cvtsh_ss(halves[i]);
#endif
    } else {
        ggml_get_type_traits(type)->to_float(row, out, count);
    }
}

// Every product is summed in the same order, whatever else is in the block.
template <int kTokens, int kRows>
void multiply(const float* weights, size_t stride, const float* x, int cols, float* out) {
    Floats sums[kRows][kTokens] = {};
    const auto add = [&](int at, auto read) {
        Floats w[kTokens];
        for (int t = 0; t < kTokens; t++) w[t] = read(weights + t * stride + at);
        for (int r = 0; r < kRows; r++) {
            const Floats v = read(x + r * cols + at);
            for (int t = 0; t < kTokens; t++) sums[r][t] += w[t] * v;
        }
    };
    const int whole = cols / kLanes * kLanes;
    for (int at = 0; at < whole; at += kLanes) add(at, [](const float* from) { return load<Floats>(from); });
    if (whole < cols) {
        add(whole, [&](const float* from) {
            Floats tail = {};
            __builtin_memcpy(&tail, from, (cols - whole) * sizeof(float));
            return tail;
        });
    }
    for (int r = 0; r < kRows; r++) {
        for (int t = 0; t < kTokens; t++) out[r * kTile + t] = total(sums[r][t]);
    }
}

template <int kTokens>
void multiply_rows(const float* weights, size_t stride, const float* x, int rows, int cols, float* out) {
    constexpr int kRows = kLanes == 16 ? 4 : 2;
    int r = 0;
    for (; r + kRows <= rows; r += kRows)
        multiply<kTokens, kRows>(weights, stride, x + r * cols, cols, out + r * kTile);
    for (; r + 3 <= rows; r += 3) multiply<kTokens, 3>(weights, stride, x + r * cols, cols, out + r * kTile);
    for (; r < rows; r++) multiply<kTokens, 1>(weights, stride, x + r * cols, cols, out + r * kTile);
}

void floats(const float* weights, size_t stride, int tokens, const float* x, int rows, int cols, float* out) {
    int t = 0;
    for (; t + 4 <= tokens; t += 4) multiply_rows<4>(weights + t * stride, stride, x, rows, cols, out + t);
    for (; t < tokens; t++) multiply_rows<1>(weights + t * stride, stride, x, rows, cols, out + t);
}

uint64_t above(const float* logits, float bar) {
    uint64_t bits = 0;
#ifdef __AVX2__
    for (int i = 0; i < kTile; i += 8) {
        const __m256 passing = _mm256_cmp_ps(_mm256_loadu_ps(logits + i), _mm256_set1_ps(bar), _CMP_NLE_UQ);
        bits |= static_cast<uint64_t>(_mm256_movemask_ps(passing)) << i;
    }
#else
    for (int i = 0; i < kTile; i++) bits |= static_cast<uint64_t>(!(logits[i] <= bar)) << i;
#endif
    return bits;
}

// For x <= 0, to about 2e-7: a power of two times the Taylor series of what is left.
Floats exponential(Floats x) {
    x = x > -87 ? x : -87;
    const Floats rounded = x * 1.44269504f + 12582912.0f, n = rounded - 12582912.0f;
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const Floats series =
        1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return series * __builtin_bit_cast(Floats, ((__builtin_bit_cast(Words, rounded) + 127) & 0xff) << 23);
}

void add_exponentials(const float* logits, float scale, float* max, float* sum) {
    Floats x[kTile / kLanes], largest = *max - Floats{}, sums = {};
    for (int i = 0; i < kTile / kLanes; i++) {
        x[i] = load<Floats>(logits + i * kLanes) * scale;
        x[i] = x[i] > -1e30f ? (x[i] < 1e30f ? x[i] : 1e30f) : -1e30f;
        largest = x[i] > largest ? x[i] : largest;
    }
    float top = *max;
    for (int i = 0; i < kLanes; i++) top = largest[i] > top ? largest[i] : top;
    for (const Floats& values : x) sums += exponential(values - top);
    *sum = (top > *max ? *sum * __builtin_expf(*max - top) : *sum) + total(sums);
    *max = top;
}

}  // namespace

const Tiles PYDFLASH_TILES = {widen, floats, above, add_exponentials};

}  // namespace pydflash
