// Convolutions, Mamba's scan and the delta rule with a decay for each column, over a slot's tree.
#include "kernels/cpu/isa/vectors.h"
#include "kernels/functions.h"

namespace pydflash::PYDFLASH_ISA {
namespace {

// One token's step on one row of a state. `before` and `after` may be the same.
struct StateStep {
    const RecurrenceLaunch& layer;
    const View* inputs;
    int row, head;

    const float* input(int i, int token) const { return inputs[i].data + token * inputs[i].row_stride; }

    float convolution(int token, const float* before, float* after) const {
        const int width = layer.width;
        const float *weights = layer.weights + row * (width + 1), x = input(0, token)[row];
        float sum = 0;
        for (int i = 0; i < width; i++) {
            sum += weights[i] * before[i];
            after[i] = i + 1 < width ? before[i + 1] : x;
        }
        return sum + weights[width] * x;
    }

    float selective_scan(int token, const float* before, float* after) const {
        const int width = layer.width, group = head / (layer.heads / layer.groups);
        const float step = input(1, token)[head], x = step * input(0, token)[row];
        const float* b = input(2, token) + group * width;
        if (layer.decay_per_column) {
            const float* rates = layer.weights + head * width;
#pragma omp simd
            for (int i = 0; i < width; i++)
                after[i] = before[i] * power_of_two(kLog2E * step * rates[i]) + b[i] * x;
        } else {
            const float decay = power_of_two(kLog2E * step * layer.weights[head]);
#pragma omp simd
            for (int i = 0; i < width; i++) after[i] = before[i] * decay + b[i] * x;
        }
        return dot(after, input(3, token) + group * width, width);
    }

    float delta_rule(int token, const float* before, float* after) const {
        const int width = layer.width;
        const float *k = input(1, token) + head * width, *decay = input(3, token) + head * width;
#pragma omp simd
        for (int i = 0; i < width; i++) after[i] = before[i] * decay[i];
        const float change = input(4, token)[head] * (input(2, token)[row] - dot(after, k, width));
#pragma omp simd
        for (int i = 0; i < width; i++) after[i] += k[i] * change;
        return dot(after, input(0, token) + head * width, width) / sqrtf(width);
    }
};

// Each row goes through the tree alone, with a copy for each depth.
template <auto kStep>
void walk_rows(const Worker& worker, const RecurrenceLaunch& layer, const Walk& walk, int first, int end,
               bool advance) {
    const Visit* visits = worker.batch[worker.batch.visits] + walk.first_visit;
    const int width = layer.width;
    for (int row = first; row < end; row++) {
        const StateStep step{layer, layer.inputs.data(), row, row / layer.head_rows};
        float* state = layer.states + walk.state * layer.slot_stride + int64_t{row} * width;
        if (walk.empty) __builtin_memset(state, 0, width * sizeof(float));
        for (const Visit* visit = visits; visit < visits + walk.visits; visit++) {
            if (!visit->first && !advance) continue;
            float* after = advance ? state : worker.scratch + visit->depth * width;
            const float* before = advance || visit->depth == 0 ? state : after - width;
            const float out = (step.*kStep)(visit->row, before, after);
            if (visit->first) layer.out.data[visit->row * layer.out.row_stride + row] = out;
        }
    }
}

}  // namespace

void recurrence(const Worker& worker, const RecurrenceLaunch& layer, const Walk& walk, int first, int end,
                bool advance) {
    switch (layer.kind) {
        case RecurrenceLaunch::kConvolution:
            return walk_rows<&StateStep::convolution>(worker, layer, walk, first, end, advance);
        case RecurrenceLaunch::kSelectiveScan:
            return walk_rows<&StateStep::selective_scan>(worker, layer, walk, first, end, advance);
        case RecurrenceLaunch::kDeltaRule:
            return walk_rows<&StateStep::delta_rule>(worker, layer, walk, first, end, advance);
    }
}

}  // namespace pydflash::PYDFLASH_ISA
