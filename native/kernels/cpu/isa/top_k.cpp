// The inner loops of a top-k, on a tile of kTile logits.
#include "kernels/cpu/isa/vectors.h"

namespace pydflash::PYDFLASH_ISA {
namespace {

// For x <= 0, to about 2e-7: a power of two times the Taylor series of what is left.
Floats exponential(Floats x) {
    x = x > -87 ? x : -87;
    const Floats rounded = x * 1.44269504f + 12582912.0f, n = rounded - 12582912.0f;
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const Floats series =
        1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return series * __builtin_bit_cast(Floats, ((__builtin_bit_cast(Words, rounded) + 127) & 0xff) << 23);
}

}  // namespace

uint64_t above(const float* logits, float threshold) {
    uint64_t bits = 0;
#ifdef __AVX2__
    for (int i = 0; i < kTile; i += 8) {
        const __m256 passing =
            _mm256_cmp_ps(_mm256_loadu_ps(logits + i), _mm256_set1_ps(threshold), _CMP_NLE_UQ);
        bits |= static_cast<uint64_t>(_mm256_movemask_ps(passing)) << i;
    }
#else
    for (int i = 0; i < kTile; i++) bits |= static_cast<uint64_t>(!(logits[i] <= threshold)) << i;
#endif
    return bits;
}

void add_exponentials(const float* logits, float scale, float* maximum, float* sum) {
    Floats x[kTile / kLanes], highest = *maximum - Floats{}, sums = {};
    for (int i = 0; i < kTile / kLanes; i++) {
        x[i] = load<Floats>(logits + i * kLanes) * scale;
        x[i] = x[i] > -1e30f ? (x[i] < 1e30f ? x[i] : 1e30f) : -1e30f;
        highest = x[i] > highest ? x[i] : highest;
    }
    const float top = largest(highest);
    for (const Floats& values : x) sums += exponential(values - top);
    *sum = (top > *maximum ? *sum * __builtin_expf(*maximum - top) : *sum) + total(sums);
    *maximum = top;
}

}  // namespace pydflash::PYDFLASH_ISA
