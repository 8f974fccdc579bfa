// The last step of attention: an online softmax over the spans' results, which takes them one by one, in
// order.
#pragma once

#include "kernels/cuda/pass/launches.cuh"
#include "kernels/functions.h"

namespace pydflash::cuda {

__device__ __forceinline__ float reciprocal(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// One query's softmax over the spans so far. A sink counts as a first span with the value 0.
class MergedSoftmax {
public:
    // What the sums so far and a span's means are multiplied by.
    struct Shares {
        float earlier, span;

        __device__ __forceinline__ void add(float& first, float& second, uint32_t two_means) const {
            const float2 means = __half22float2(bits_as<half2>(two_means));
            first = fmaf(span, means.x, __fmul_rn(earlier, first));
            second = fmaf(span, means.y, __fmul_rn(earlier, second));
        }
    };

    MergedSoftmax() = default;

    __device__ __forceinline__ MergedSoftmax(const View& sinks, int head) {
        reference_ = sinks.data ? __fmul_rn(kLog2E, *sinks.at(0, head)) : -kHuge;
        weight_sum_ = sinks.data ? 1 : 0;
    }

    // Takes a span's reference score and sum of weights. {-kHuge, 0} changes nothing.
    __device__ __forceinline__ Shares add(float2 span) {
        const float reference = fmaxf(reference_, span.x);
        const Shares shares{power_of_two(reference_ - reference),
                            __fmul_rn(power_of_two(span.x - reference), span.y)};
        reference_ = reference, weight_sum_ = fmaf(weight_sum_, shares.earlier, shares.span);
        return shares;
    }

    // The sums times this are the result.
    __device__ __forceinline__ float inverse() const { return reciprocal(weight_sum_); }

private:
    float reference_, weight_sum_;
};

// A kMergePartitions for a thread's 8 values. The partial results are fetched kAtOnce at a time, which does
// not change the rounding.
class SpanMerger {
public:
    SpanMerger() = default;

    // Reads nothing that the pass writes.
    __device__ __forceinline__ SpanMerger(const View& partials, const View& sinks, int width,
                                          const BatchRow::Visible& visible, int row, int first)
        : at_(partials.at(row, first) - first % width / 2 + visible.first_partition * partials.part_stride),
          stride_(partials.part_stride),
          count_(visible.end_partition - visible.first_partition),
          rest_(width - first % width / 2),
          softmax_(sinks, first / width) {}

    template <int kAtOnce>
    __device__ __forceinline__ Eight merge() {
        // Each group's registers are loaded again as soon as it has been added, which hides the wait for
        // them.
        constexpr int kGroups = kAtOnce % 12 == 0 ? 3 : 1, kGroup = kAtOnce / kGroups;
        Partial partials[kGroups][kGroup];
#pragma unroll
        for (auto& group : partials) fetch(group);
        Eight sum{};
#pragma unroll 1
        for (int left = count_; left > 0; left -= kAtOnce) {
#pragma unroll
            for (int i = 0; i < kAtOnce; i++) {
                if (i % 4 == 0 && i >= left) break;
                const auto& [means, softmax] = partials[i / kGroup][i % kGroup];
                const MergedSoftmax::Shares shares = softmax_.add(softmax);
                shares.add(sum.v[0], sum.v[1], means.x), shares.add(sum.v[2], sum.v[3], means.y);
                shares.add(sum.v[4], sum.v[5], means.z), shares.add(sum.v[6], sum.v[7], means.w);
                if (i % kGroup == kGroup - 1) fetch(partials[i / kGroup]);
            }
        }
        // A plain product could be fused into the caller's next addition, which would round otherwise.
        const float inverse = softmax_.inverse();
#pragma unroll
        for (float& value : sum.v) value = __fmul_rn(inverse, value);
        return sum;
    }

private:
    struct Partial {
        uint4 means;
        float2 softmax;
    };

    // Past the last span, a group is filled up with spans that change nothing.
    template <int kCount>
    __device__ __forceinline__ void fetch(Partial (&group)[kCount]) {
        const int left = count_ - fetched_;
        const float* at = at_ + fetched_ * stride_;
        fetched_ += kCount;
        if (left <= 0) return;
#pragma unroll
        for (int i = 0; i < kCount; i++, at += stride_) {
            group[i] = {{}, {-kHuge, 0}};
            if (i < left)
                group[i] = {*reinterpret_cast<const uint4*>(at),
                            *reinterpret_cast<const float2*>(at + rest_)};
        }
    }

    const float* at_;
    int stride_, count_, rest_, fetched_ = 0;
    MergedSoftmax softmax_;
};

}  // namespace pydflash::cuda
