// The gated delta rule for a round. A block takes 32 values of a head, and goes down each path of a slot's
// tree from the slot's state, which the pass only reads. The same kernel replays the accepted path into the
// state, so that it gets the bits that the pass had.
#include "kernels/cuda/pass/delta_rule.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = 8 * kDeltaValues;
constexpr int kVisitsAtOnce = 16;

// What a block knows before the PDL wait. Its channels are a head's queries, its keys, and kDeltaValues
// values.
template <int kWidth>
struct Known {
    static constexpr int kChannels = 2 * kWidth + kDeltaValues, kEarlier = kMaxConvTaps - 1;

    float weights[kMaxConvTaps][kChannels];  // by how far back they look
    float earlier[kEarlier][kChannels];      // the lane's last inputs, newest first
    Visit visits[kEarlier + kVisitsAtOnce];  // from a few before those at hand

    __device__ __forceinline__ void read_channels(const DeltaLaunch& layer, const Walk& walk,
                                                  const int (&firsts)[3]) {
        for (int i = threadIdx.x; i < kChannels; i += kThreads) {
            const int channel = (i < kWidth       ? firsts[0]
                                 : i < 2 * kWidth ? firsts[1]
                                                  : firsts[2]) +
                                i % kWidth;
#pragma unroll
            for (int back = 0; back < kMaxConvTaps; back++) {
                const bool real = back < layer.taps;
                weights[back][i] = real ? layer.conv_weights[(channel + 1) * layer.taps - 1 - back] : 0;
                if (back)
                    earlier[back - 1][i] = real && !walk.empty
                                               ? layer.conv_state(walk.state, channel)[layer.taps - 1 - back]
                                               : 0;
            }
        }
    }

    __device__ __forceinline__ void read_visits(const Visit* all, int first, int count) {
        const int i = first + threadIdx.x - kEarlier;
        if (i >= 0 && i < first + count) visits[threadIdx.x] = all[i];
    }
};

// The convolution and the norms of one visit, by a whole warp. On a row's first visit, it also keeps the
// row's inputs for the replay.
template <int kWidth>
__device__ __forceinline__ void prepare(const DeltaLaunch& layer, const Known<kWidth>& known,
                                        const Visit* visit, const DeltaChannels& block,
                                        DeltaInputs<kWidth>& inputs) {
    constexpr int kOwn = Known<kWidth>::kChannels / 32;
    const auto channel = [&](int i) { return block.firsts[32 * i / kWidth] + 32 * i % kWidth + lane_id(); };
    float taps[kMaxConvTaps][kOwn], own[kOwn];
    const int depth = visit->depth;
#pragma unroll
    for (int back = 0; back < kMaxConvTaps; back++) {
        const bool in_pass = back <= depth;
        const float* from = in_pass ? layer.mixed.data + visit[-back].row * layer.mixed.row_stride
                                    : known.earlier[back - depth - 1];
#pragma unroll
        for (int i = 0; i < kOwn; i++) taps[back][i] = from[in_pass ? channel(i) : 32 * i + lane_id()];
    }
    const float log_decay = *layer.log_decay.at(visit->row, block.head),
                beta = *layer.beta.at(visit->row, block.head);
#pragma unroll
    for (int i = 0; i < kOwn; i++)
        own[i] = convolved([&](int back) { return known.weights[back][32 * i + lane_id()]; },
                           [&](int back) { return taps[back][i]; });
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const float* vector = own + side * kWidth / 32;
        const float factor = norm_factor<kWidth>(vector, layer.epsilon, /*query=*/side == 0);
#pragma unroll
        for (int i = 0; i < kWidth / 32; i++)
            (side ? inputs.key : inputs.query)[32 * i + lane_id()] = vector[i] * factor;
    }
    inputs.value[lane_id()] = own[kOwn - 1];
    if (lane_id() == 0) {
        inputs.decay = decay_of(log_decay);
        inputs.beta = beta;
        inputs.visit = *visit;
    }

    if (!visit->first) return;
    float* const kept = layer.kept + static_cast<size_t>(visit->row) * layer.input_width();
#pragma unroll
    for (int i = 0; i < kOwn; i++) {
        if (i == kOwn - 1 || block.first_value == 0) kept[channel(i)] = taps[0][i];
    }
    if (lane_id() < 2)
        kept[layer.channels() + lane_id() * layer.heads + block.head] = lane_id() ? beta : log_decay;
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    delta_rule(const DeltaLaunch* layers, const Batch* batch, bool replay) {
    pdl_trigger();
    __shared__ DeltaInputs<kWidth> inputs[kVisitsAtOnce];
    __shared__ Known<kWidth> known;
    const DeltaLaunch layer = layers[blockIdx.z];
    const DeltaChannels block = DeltaChannels::of_block<kWidth>(layer);
    const int head = block.head, first_value = block.first_value, own_value = threadIdx.x / 8;
    if (replay) pdl_wait();
    for (int index = blockIdx.y; index < batch->walks.size; index += gridDim.y) {
        const Walk walk = (*batch)[batch->walks][index];
        float* stored = layer.state(walk.state, head) + (first_value + own_value) * kWidth;
        const Share<kWidth> root = walk.empty ? Share<kWidth>{} : Share<kWidth>::of(stored);
        const Visit* visits = (*batch)[batch->visits] + walk.first_visit;
        known.read_channels(layer, walk, block.firsts);

        Share<kWidth> state = root;
        for (int first = 0; first < walk.visits; first += kVisitsAtOnce) {
            const int count = min(kVisitsAtOnce, walk.visits - first);
            known.read_visits(visits, first, count);
            __syncthreads();
            if (index == blockIdx.y && !first) pdl_wait();
#pragma unroll 1
            for (int i = warp_id(); i < count; i += kThreads / 32)
                prepare(layer, known, known.visits + known.kEarlier + i, block, inputs[i]);
            __syncthreads();
#pragma unroll 2
            for (int i = 0; i < count; i++) {
                const DeltaInputs<kWidth>& own = inputs[i];
                const Share<kWidth> key = Share<kWidth>::of(own.key);
                if (own.visit.depth == 0) state = root;
                state.update(key, state.dot(key), own.value[own_value], own.decay, own.beta);
                const float result = state.dot(Share<kWidth>::of(own.query));
                float* out =
                    layer.out.data + own.visit.row * layer.out.row_stride + head * kWidth + first_value;
                if (own.visit.first && lane_id() % 8 == 0) out[own_value] = result;
            }
        }
        if (replay) state.store(stored);
    }
}

// Heads share the convolution's channels, so its states move on only when all heads are done.
__global__ void advance_conv_states(const DeltaLaunch* layers, const Batch* batch) {
    const DeltaLaunch& layer = layers[blockIdx.z];
    const int channel = blockIdx.x * blockDim.x + threadIdx.x;
    pdl_wait();
    if (channel < layer.channels())
        advance_conv_state(layer, *batch, (*batch)[batch->walks][blockIdx.y], channel);
}

void launch(const Target& target, const DeltaLaunch& shape, const DeltaLaunch* layers, int count, int walks,
            bool replay) {
    const auto kernel = shape.width == 32   ? delta_rule<32>
                        : shape.width == 64 ? delta_rule<64>
                                            : delta_rule<128>;
    target.queue.launch(kernel, dim3(shape.heads * shape.width / kDeltaValues, walks, count), kThreads, 0,
                        layers, target.batch, replay);
}

}  // namespace

void launch_delta_rule(const Target& target, const DeltaLaunch& shape, const DeltaLaunch* layer, int walks) {
    launch(target, shape, layer, 1, walks, /*replay=*/false);
}

void launch_replay(const Target& target, const DeltaLaunch& shape, const DeltaLaunch* layers, int count) {
    launch(target, shape, layers, count, target.rows, /*replay=*/true);
    target.queue.launch(advance_conv_states, dim3(ceil_div(shape.channels(), kThreads), target.rows, count),
                        kThreads, 0, layers, target.batch);
}

}  // namespace pydflash::cuda
