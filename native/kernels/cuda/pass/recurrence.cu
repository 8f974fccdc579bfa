// Convolutions, Mamba's scan and the delta rule with a decay for each column. A row of a state stays in
// registers while it goes down each path of a slot's tree. Rounds, prompts and replays run the same loop, and
// so get the same bits.
#include "kernels/cuda/pass/recurrence.cuh"
#include "kernels/functions.h"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerRow = 8;  // except in a convolution, where a thread has a row to itself
constexpr int kVisitsAhead = 8;  // whose inputs are prefetched

enum class Walks { kRound, kPrompts, kReplay };

__host__ __device__ int count_blocks(const RecurrentLayer& layer) {
    return ceil_div(layer.rows * (layer.kind == RecurrenceLaunch::kConvolution ? 1 : kLanesPerRow), kThreads);
}

// Where a row's part of an input starts, for each token.
struct RowInput {
    const float* first;
    int64_t stride;

    __device__ __forceinline__ RowInput(const RecurrentLayer& layer, int input, int offset)
        : first(layer.inputs[input].data + offset), stride(layer.inputs[input].row_stride) {}

    __device__ __forceinline__ const float* operator()(int token) const { return first + token * stride; }
};

// A channel's last inputs. The newest is the last of kMaxConvolutionWidth.
class Convolution {
public:
    using State = float[kMaxConvolutionWidth];
    static constexpr int kLanes = 1;

    __device__ __forceinline__ Convolution(const RecurrentLayer& layer, int row)
        : skipped_(kMaxConvolutionWidth - layer.width), x_(layer, 0, row) {
#pragma unroll
        for (int i = 0; i <= kMaxConvolutionWidth; i++)
            weights_[i] = has(i) ? layer.weights[row * (layer.width + 1) + column(i)] : 0;
    }

    __device__ __forceinline__ bool has(int i) const { return i >= skipped_; }
    __device__ __forceinline__ int column(int i) const { return i - skipped_; }
    __device__ __forceinline__ void fetch_ahead(int token) const { prefetch(x_(token)); }

    __device__ __forceinline__ float step(int token, State& state) const {
        const float x = *x_(token);
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kMaxConvolutionWidth; i++) {
            if (has(i)) sum = fmaf(weights_[i], state[i], sum);
            state[i] = i + 1 < kMaxConvolutionWidth ? state[i + 1] : x;
        }
        return fmaf(weights_[kMaxConvolutionWidth], x, sum);
    }

private:
    const int skipped_;
    const RowInput x_;
    float weights_[kMaxConvolutionWidth + 1];
};

// A row of up to 8 * kEach columns, of which a lane holds every eighth.
template <int kEach>
class SharedRow {
public:
    using State = float[kEach];
    static constexpr int kLanes = kLanesPerRow;

    __device__ __forceinline__ explicit SharedRow(int width) : width_(width) {}

    __device__ __forceinline__ bool has(int i) const { return column(i) < width_; }
    __device__ __forceinline__ int column(int i) const { return kLanes * i + threadIdx.x % kLanes; }

protected:
    __device__ __forceinline__ float read(const float* vector, int i) const {
        return has(i) ? vector[column(i)] : 0;
    }

    __device__ __forceinline__ void prefetch_vector(const float* vector) const {
        prefetch(vector + threadIdx.x % kLanes * width_ / kLanes);
    }

    __device__ __forceinline__ float dot(const State& state, const float* vector) const {
        float sums[2] = {};
#pragma unroll
        for (int i = 0; i < kEach; i++) sums[i % 2] = fmaf(state[i], read(vector, i), sums[i % 2]);
        float sum = sums[0] + sums[1];
        for (int step = 1; step < kLanes; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
        return sum;
    }

    const int width_;
};

template <int kEach>
class SelectiveScan : public SharedRow<kEach> {
public:
    __device__ __forceinline__ SelectiveScan(const RecurrentLayer& layer, int row)
        : SelectiveScan(layer, row, row / layer.head_rows) {}

    __device__ __forceinline__ void fetch_ahead(int token) const {
        prefetch(x_(token));
        prefetch(steps_(token));
        this->prefetch_vector(b_(token));
        this->prefetch_vector(c_(token));
    }

    __device__ __forceinline__ float step(int token, float (&state)[kEach]) const {
        const float step = *steps_(token), x = step * *x_(token);
        const auto advance = [&](auto decay) {
#pragma unroll
            for (int i = 0; i < kEach; i++) state[i] = fmaf(this->read(b_(token), i), x, state[i] * decay(i));
        };
        if (per_column_) {
            advance([&](int i) { return power_of_two(kLog2E * step * this->read(rates_, i)); });
        } else {
            advance([decay = power_of_two(kLog2E * step * *rates_)](int) { return decay; });
        }
        return this->dot(state, c_(token));
    }

private:
    __device__ __forceinline__ SelectiveScan(const RecurrentLayer& layer, int row, int head)
        : SharedRow<kEach>(layer.width),
          x_(layer, 0, row),
          steps_(layer, 1, head),
          b_(layer, 2, head / layer.heads_per_group * layer.width),
          c_(layer, 3, head / layer.heads_per_group * layer.width),
          rates_(layer.weights + head * (layer.decay_per_column ? layer.width : 1)),
          per_column_(layer.decay_per_column) {}

    const RowInput x_, steps_, b_, c_;
    const float* const rates_;
    const bool per_column_;
};

template <int kEach>
class DeltaRule : public SharedRow<kEach> {
public:
    __device__ __forceinline__ DeltaRule(const RecurrentLayer& layer, int row)
        : DeltaRule(layer, row, row / layer.head_rows) {}

    __device__ __forceinline__ void fetch_ahead(int token) const {
        this->prefetch_vector(query_(token));
        this->prefetch_vector(key_(token));
        this->prefetch_vector(decay_(token));
        prefetch(value_(token));
        prefetch(beta_(token));
    }

    __device__ __forceinline__ float step(int token, float (&state)[kEach]) const {
#pragma unroll
        for (int i = 0; i < kEach; i++) state[i] *= this->read(decay_(token), i);
        const float change = *beta_(token) * (*value_(token) - this->dot(state, key_(token)));
#pragma unroll
        for (int i = 0; i < kEach; i++) state[i] = fmaf(this->read(key_(token), i), change, state[i]);
        return this->dot(state, query_(token)) * rsqrtf(this->width_);
    }

private:
    __device__ __forceinline__ DeltaRule(const RecurrentLayer& layer, int row, int head)
        : SharedRow<kEach>(layer.width),
          query_(layer, 0, head * layer.width),
          key_(layer, 1, head * layer.width),
          value_(layer, 2, row),
          decay_(layer, 3, head * layer.width),
          beta_(layer, 4, head) {}

    const RowInput query_, key_, value_, decay_, beta_;
};

// A round only reads a slot's state. The other walks are one path each, and leave its end in the state.
template <class Row>
__device__ __forceinline__ void walk_row(const RecurrentLayer& layer, const Batch& batch, Walks walks) {
    // Threads past the last row repeat it, since the shuffles need whole warps.
    const int own_row = (blockIdx.x * kThreads + threadIdx.x) / Row::kLanes,
              index = min(own_row, layer.rows - 1);
    const bool real = own_row < layer.rows;
    const Row row(layer, index);
    const Batch::List<Walk> list = walks == Walks::kPrompts ? batch.prompt_walks : batch.walks;
    float* const out = layer.out.data + index;
    const int64_t out_stride = layer.out.row_stride;
    for (int w = blockIdx.y; w < list.size; w += gridDim.y) {
        const Walk walk = batch[list][w];
        const Visit* visits = batch[batch.visits] + walk.first_visit;
        float* stored = layer.states + walk.state * layer.slot_stride + int64_t{index} * layer.width;
        typename Row::State root, state;
        constexpr int kEach = sizeof(root) / sizeof(float);
#pragma unroll
        for (int i = 0; i < kEach; i++)
            state[i] = root[i] = real && row.has(i) && !walk.empty ? stored[row.column(i)] : 0;
        pdl_wait();
#pragma unroll 1
        for (int v = -kVisitsAhead; v < walk.visits; v++) {
            if (v + kVisitsAhead < walk.visits) row.fetch_ahead(visits[v + kVisitsAhead].row);
            if (v < 0) continue;
            const Visit visit = visits[v];
#pragma unroll
            for (int i = 0; i < kEach; i++) state[i] = visit.depth ? state[i] : root[i];
            const float result = row.step(visit.row, state);
            if (visit.first && real && threadIdx.x % Row::kLanes == 0) out[visit.row * out_stride] = result;
        }
#pragma unroll
        for (int i = 0; i < kEach; i++) {
            if (walks != Walks::kRound && real && row.has(i)) stored[row.column(i)] = state[i];
        }
    }
    pdl_wait();
}

template <template <int> class Row>
__device__ __forceinline__ void walk_shared_row(const RecurrentLayer& layer, const Batch& batch,
                                                Walks walks) {
    if (layer.width <= 16) return walk_row<Row<16 / kLanesPerRow>>(layer, batch, walks);
    if (layer.width <= 128) return walk_row<Row<128 / kLanesPerRow>>(layer, batch, walks);
    walk_row<Row<kMaxRecurrenceWidth / kLanesPerRow>>(layer, batch, walks);
}

// Copies a column of a round's inputs for the replay. Further blocks do that beside the walks.
__device__ __forceinline__ void keep_inputs(const RecurrentLayer& layer, int kept_column, int rows) {
    constexpr int kAtOnce = 8;
    if (kept_column >= layer.kept_width) return;
    int column = kept_column;
    const RecurrentLayer::Input* input = layer.inputs;
    while (column >= input->width) column -= input++->width;
    const RowInput from(layer, input - layer.inputs, column);
    pdl_wait();
    for (int first = kAtOnce * blockIdx.y; first < rows; first += kAtOnce * gridDim.y) {
        float values[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; i++) values[i] = *from(min(first + i, rows - 1));
#pragma unroll
        for (int i = 0; i < kAtOnce; i++) {
            if (first + i < rows) layer.kept[(first + i) * layer.kept_width + kept_column] = values[i];
        }
    }
}

__global__ void __launch_bounds__(kThreads)
    recurrence(const RecurrentLayer* __restrict__ layers, const Batch* __restrict__ batch, Walks walks) {
    pdl_trigger();
    const RecurrentLayer& layer = layers[blockIdx.z];
    if (const int further = blockIdx.x - count_blocks(layer); further >= 0) {
        if (walks == Walks::kRound) keep_inputs(layer, further * kThreads + threadIdx.x, batch->round_rows);
        return;
    }
    switch (layer.kind) {
        case RecurrenceLaunch::kConvolution: walk_row<Convolution>(layer, *batch, walks); break;
        case RecurrenceLaunch::kSelectiveScan: walk_shared_row<SelectiveScan>(layer, *batch, walks); break;
        case RecurrenceLaunch::kDeltaRule: walk_shared_row<DeltaRule>(layer, *batch, walks); break;
    }
}

}  // namespace

RecurrentLayer RecurrentLayer::of(const RecurrenceLaunch& launch) {
    RecurrentLayer layer{.kind = launch.kind,
                         .states = launch.states,
                         .slot_stride = launch.slot_stride,
                         .width = launch.width,
                         .rows = launch.rows(),
                         .head_rows = launch.head_rows,
                         .heads_per_group = launch.heads / launch.groups,
                         .weights = launch.weights,
                         .decay_per_column = launch.decay_per_column,
                         .out = launch.out,
                         .kept = launch.kept};
    for (const View& input : launch.inputs) {
        layer.inputs[layer.input_count++] = {input.data, input.row_stride, input.width};
        layer.kept_width += input.width;
    }
    return layer;
}

RecurrentLayer RecurrentLayer::reading_kept() const {
    RecurrentLayer layer = *this;
    for (int i = 0, offset = 0; i < input_count; offset += inputs[i++].width)
        layer.inputs[i] = {kept + offset, kept_width, inputs[i].width};
    return layer;
}

void launch_recurrence(const Target& target, const RecurrentLayer& layer, const RecurrentLayer* on_device,
                       int walks) {
    const auto launch = [&](int count, Walks which) {
        const int blocks =
            count_blocks(layer) + (which == Walks::kRound ? ceil_div(layer.kept_width, kThreads) : 0);
        if (count)
            target.queue.launch(recurrence, dim3(blocks, count), kThreads, 0, on_device, target.batch, which);
    };
    launch(walks, Walks::kRound);
    if (target.prompts) launch(target.prompts->prompt_walks.size, Walks::kPrompts);
}

void launch_recurrence_replay(const Target& target, std::span<const RecurrentLayer> layers,
                              const RecurrentLayer* on_device) {
    const int blocks = count_blocks(std::ranges::max(layers, {}, count_blocks));
    target.queue.launch(recurrence, dim3(blocks, target.rows, layers.size()), kThreads, 0, on_device,
                        target.batch, Walks::kReplay);
}

}  // namespace pydflash::cuda
