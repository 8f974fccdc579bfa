// The arithmetic of single values in a program. Every device compiles these same lines.
#pragma once

#include <cmath>

#include "kernels/batch.h"

namespace pydflash {

constexpr float kLog2E = 1.44269504f;

// 2^x, which is 0 below -126. It has no branch or call, so loops over it vectorise.
PYDFLASH_INLINE float power_of_two(float x) {
#ifdef __CUDA_ARCH__
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
#else
    constexpr float kRounder = 12582912 + 127;  // adding it leaves round(x) + 127 in a float's low bits
    x = x < -127 ? -127 : x;
    x = x > 127 ? 127 : x;
    const float rounded = x + kRounder, f = (x - (rounded - kRounder)) * 0.693147181f;
    const float series =
        1 + f * (1 + f * (1 / 2.f + f * (1 / 6.f + f * (1 / 24.f + f * (1 / 120.f + f * (1 / 720.f))))));
    return series * __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, rounded) << 23);
#endif
}

PYDFLASH_INLINE float logistic(float x) {
#ifdef __CUDA_ARCH__
    return __fdividef(1, 1 + power_of_two(-kLog2E * x));
#else
    return 1 / (1 + power_of_two(-kLog2E * x));
#endif
}

PYDFLASH_INLINE float hyperbolic_tangent(float x) {
    const float difference = 2 * logistic(2 * x) - 1;
#ifdef __CUDA_ARCH__
    return difference;
#else
    // Near 0 the difference loses digits, which a soft cap magnifies. A GPU's float16 activations lose more.
    const float s = x * x;
    const float series = x + x * s * (-1 / 3.f + s * (2 / 15.f + s * (-17 / 315.f + s * (62 / 2835.f))));
    return s < 0.09f ? series : difference;
#endif
}

PYDFLASH_INLINE float clamped(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

// Applies a function to `count` values in place.
PYDFLASH_INLINE void activate(Function function, float* v, int count) {
#define PYDFLASH_EACH(result)         \
    for (int i = 0; i < count; i++) { \
        const float x = v[i];         \
        v[i] = result;                \
    }                                 \
    return
    switch (function) {
        case Function::kSilu: PYDFLASH_EACH(x * logistic(x));
        case Function::kSigmoid: PYDFLASH_EACH(logistic(x));
        case Function::kTanh: PYDFLASH_EACH(hyperbolic_tangent(x));
        case Function::kRelu: PYDFLASH_EACH(x < 0 ? 0 : x);
        case Function::kGelu: PYDFLASH_EACH(x * logistic(1.59576912f * x * (1 + 0.044715f * x * x)));
        case Function::kGeluErf: PYDFLASH_EACH(0.5f * x * (1 + erff(0.707106781f * x)));
        case Function::kGeluQuick: PYDFLASH_EACH(x * logistic(1.702f * x));
        case Function::kSoftplus: PYDFLASH_EACH(x > 20 ? x : log1pf(power_of_two(kLog2E * x)));
        case Function::kExp: PYDFLASH_EACH(power_of_two(kLog2E * x));
        case Function::kSquare: PYDFLASH_EACH(x * x);
        case Function::kSqrt: PYDFLASH_EACH(sqrtf(x));
    }
#undef PYDFLASH_EACH
}

// The clamps of a kGate, which come before its function.
PYDFLASH_INLINE void clamp_gate(const params::Gate& how, float* gate, float* up, int count) {
    if (how.clamping == params::Gate::kNone) return;
    const float shift = how.clamping == params::Gate::kClampedPlusOne, limit = how.limit;
    for (int i = 0; i < count; i++) {
        gate[i] = clamped(gate[i], -INFINITY, limit);
        up[i] = clamped(up[i], -limit, limit) + shift;
    }
}

// An index that a program keeps as a float. Broken weights can make it anything, so it is held to 0..count.
PYDFLASH_INLINE int as_index(float value, int count) {
    return value >= 0 && value < count ? static_cast<int>(value) : 0;
}

// Element i of a kAngles.
PYDFLASH_INLINE float rope_angle(const Step& step, const BatchRow& row, int i) {
    const int pairs = step.angles.pairs, pair = i % pairs;
    const int axis = step.angles.has_axes ? static_cast<int>(step.x.data[pairs + pair]) : 0;
    const float angle = row.rope[axis] * step.x.data[pair];
    return step.angles.gain * (i < pairs ? cosf(angle) : sinf(angle));
}

// A channel of the convolution's input, `back` tokens before a visit: a row of its path, or the slot's state.
PYDFLASH_INLINE float conv_input(const DeltaLaunch& layer, const Walk& walk, const Visit* visit, int back,
                                 int channel) {
    if (back <= visit->depth) return layer.mixed.data[visit[-back].row * layer.mixed.row_stride + channel];
    return walk.empty ? 0 : layer.conv_state(walk.state, channel)[layer.taps - 1 + visit->depth - back];
}

// Leaves the last inputs of a replayed path in the state, oldest first.
PYDFLASH_INLINE void advance_conv_state(const DeltaLaunch& layer, const Batch& batch, const Walk& walk,
                                        int channel) {
    const Visit* last = batch[batch.visits] + walk.first_visit + walk.visits - 1;
    for (int i = 0; i < layer.taps - 1; i++)
        layer.conv_state(walk.state, channel)[i] = conv_input(layer, walk, last, layer.taps - 2 - i, channel);
}

}  // namespace pydflash
