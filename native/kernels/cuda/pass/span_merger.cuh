// Merges the partial results of attention's spans.
#pragma once

#include "kernels/cuda/pass/row_values.cuh"

namespace pydflash::cuda {

// A kMergeSpans: an online softmax over the spans' partial results, which are fetched kAtOnce at a time.
class SpanMerger {
public:
    SpanMerger() = default;

    // Reads nothing that the pass writes.
    __device__ __forceinline__ SpanMerger(const View& partials, const View& sinks, int width,
                                          const BatchRow::Visible& visible, int row, int first)
        : stride_(partials.part_stride),
          count_(visible.end_span - visible.first_span),
          rest_(width - first % width / 2) {
        at_ = partials.at(row, first) - first % width / 2 + visible.first_span * partials.part_stride;
        top_ = sinks.data ? kLog2E * *sinks.at(0, first / width) : -kHuge, weights_ = sinks.data ? 1 : 0;
    }

    template <int kAtOnce>
    __device__ __forceinline__ Eight merge() {
        Eight sum{};
#pragma unroll 1
        for (int first = 0; first < count_; first += kAtOnce) {
            uint4 means[kAtOnce];
            float2 softmaxes[kAtOnce];
            float top = top_;
#pragma unroll
            for (int j = 0; j < kAtOnce; j++) {
                const float* at = at_ + (first + j) * stride_;
                means[j] = {}, softmaxes[j] = {-INFINITY, 0};
                if (first + j < count_)
                    means[j] = *reinterpret_cast<const uint4*>(at),
                    softmaxes[j] = *reinterpret_cast<const float2*>(at + rest_);
            }
#pragma unroll
            for (int j = 0; j < kAtOnce; j++) {
                top = fmaxf(top, softmaxes[j].x);
            }
            const float fade = power_of_two(top_ - top);
            top_ = top, weights_ *= fade;
            PYDFLASH_EACH(i) sum.v[i] *= fade;
#pragma unroll
            for (int j = 0; j < kAtOnce; j++) {
                if (j % 4 == 0 && first + j >= count_) break;
                const float share = power_of_two(softmaxes[j].x - top) * softmaxes[j].y;
                __half mean[8];
                memcpy(mean, &means[j], sizeof(mean));
                weights_ += share;
                PYDFLASH_EACH(i) sum.v[i] += share * __half2float(mean[i]);
            }
        }
        const float inverse = __fdividef(1, weights_);
        PYDFLASH_EACH(i) sum.v[i] *= inverse;
        return sum;
    }

private:
    const float* at_;
    int stride_, count_, rest_;
    float top_, weights_;
};

}  // namespace pydflash::cuda
