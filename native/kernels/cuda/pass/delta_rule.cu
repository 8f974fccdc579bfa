// The gated delta rule. A value's row of a head's state depends on no other, so a block takes 32 of them,
// each in the registers of 8 lanes. It goes down each path of a lane's tree from the lane's state, which a
// pass only reads. The same kernel replays the accepted path into the state, so that it gets the bits that
// the pass had.
#include "kernels/cuda/pass/launches.cuh"
#include "kernels/functions.h"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = 256, kValues = 32;
constexpr int kVisitsAtOnce = 16;
constexpr int kMaxWalksAtOnce = 8;

template <int kWidth>
struct alignas(16) Inputs {
    float query[kWidth], key[kWidth], value[kValues];
    float decay, beta;
    Visit visit;
};

// What a block knows before the PDL wait. Its channels are a head's queries, its keys, and kValues values.
template <int kWidth>
struct Known {
    static constexpr int kChannels = 2 * kWidth + kValues, kEarlier = kMaxConvTaps - 1;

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

// The convolution and the norms of one visit, by a whole warp.
template <int kWidth>
__device__ __forceinline__ void prepare(const DeltaLaunch& layer, const Known<kWidth>& known,
                                        const Visit* visit, int head, const int (&firsts)[3],
                                        Inputs<kWidth>& inputs) {
    constexpr int kOwn = Known<kWidth>::kChannels / 32;
    float taps[kMaxConvTaps][kOwn], own[kOwn] = {};
    const int depth = visit->depth;
#pragma unroll
    for (int back = 0; back < kMaxConvTaps; back++) {
        const bool in_pass = back <= depth;
        const float* from = in_pass ? layer.mixed.data + visit[-back].row * layer.mixed.row_stride
                                    : known.earlier[back - depth - 1];
#pragma unroll
        for (int i = 0; i < kOwn; i++)
            taps[back][i] = from[(in_pass ? firsts[32 * i / kWidth] + 32 * i % kWidth : 32 * i) + lane_id()];
    }
    const float decay = power_of_two(kLog2E * *layer.log_decay.at(visit->row, head)),
                beta = *layer.beta.at(visit->row, head);
#pragma unroll
    for (int i = 0; i < kOwn; i++) {
#pragma unroll
        for (int back = kMaxConvTaps - 1; back >= 0; back--)
            own[i] = fmaf(known.weights[back][32 * i + lane_id()], taps[back][i], own[i]);
        own[i] = __fmul_rn(own[i], logistic(own[i]));
    }
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const float* vector = own + side * kWidth / 32;
        float squares = 0;
#pragma unroll
        for (int i = 0; i < kWidth / 32; i++) squares = fmaf(vector[i], vector[i], squares);
        const float scale = rsqrtf((warp_sum(squares) + layer.epsilon) * (side ? 1 : kWidth));
#pragma unroll
        for (int i = 0; i < kWidth / 32; i++)
            (side ? inputs.key : inputs.query)[32 * i + lane_id()] = vector[i] * scale;
    }
    inputs.value[lane_id()] = own[kOwn - 1];
    if (lane_id() == 0) inputs.decay = decay, inputs.beta = beta, inputs.visit = *visit;
}

// A lane's share of a vector: four columns of every 32.
template <int kWidth>
struct Share {
    float4 parts[kWidth / 32];

    __device__ __forceinline__ static Share of(const float* vector) {
        Share share;
#pragma unroll
        for (int i = 0; i < kWidth / 32; i++)
            share.parts[i] = reinterpret_cast<const float4*>(vector)[8 * i + lane_id() % 8];
        return share;
    }

    __device__ __forceinline__ float dot(const Share& other) const {
        float4 sums{};
#pragma unroll
        for (int i = 0; i < kWidth / 32; i++) {
            const float4 a = parts[i], b = other.parts[i];
            sums = {fmaf(a.x, b.x, sums.x), fmaf(a.y, b.y, sums.y), fmaf(a.z, b.z, sums.z),
                    fmaf(a.w, b.w, sums.w)};
        }
        float sum = (sums.x + sums.y) + (sums.z + sums.w);
        for (int step = 1; step < 8; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
        return sum;
    }

    __device__ __forceinline__ void update(float decay, const Share& key, float change) {
        const auto next = [&](float state, float k) { return fmaf(k, change, __fmul_rn(state, decay)); };
#pragma unroll
        for (int i = 0; i < kWidth / 32; i++) {
            const float4 s = parts[i], k = key.parts[i];
            parts[i] = {next(s.x, k.x), next(s.y, k.y), next(s.z, k.z), next(s.w, k.w)};
        }
    }
};

template <int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    delta_rule(const DeltaLaunch* layers, const Batch* batch, bool replay) {
    pdl_trigger();
    __shared__ Inputs<kWidth> inputs[kVisitsAtOnce];
    __shared__ Known<kWidth> known;
    const DeltaLaunch layer = layers[blockIdx.z];
    const int head = blockIdx.x / (kWidth / kValues), first_value = blockIdx.x % (kWidth / kValues) * kValues;
    const int own_value = threadIdx.x / 8;
    const int firsts[3] = {layer.key_head(head) * kWidth, (layer.key_heads + layer.key_head(head)) * kWidth,
                           (2 * layer.key_heads + head) * kWidth + first_value};
    if (replay) pdl_wait();
    for (int index = blockIdx.y; index < batch->walks.size; index += gridDim.y) {
        const Walk walk = (*batch)[batch->walks][index];
        float* stored = layer.state(walk.state, head) + (first_value + own_value) * kWidth;
        const Share<kWidth> root = walk.empty ? Share<kWidth>{} : Share<kWidth>::of(stored);
        const Visit* visits = (*batch)[batch->visits] + walk.first_visit;
        known.read_channels(layer, walk, firsts);

        Share<kWidth> state = root;
        for (int first = 0; first < walk.visits; first += kVisitsAtOnce) {
            const int count = min(kVisitsAtOnce, walk.visits - first);
            known.read_visits(visits, first, count);
            __syncthreads();
            if (index == blockIdx.y && !first) pdl_wait();
#pragma unroll 1
            for (int i = warp_id(); i < count; i += kThreads / 32)
                prepare(layer, known, known.visits + known.kEarlier + i, head, firsts, inputs[i]);
            __syncthreads();
#pragma unroll 2
            for (int i = 0; i < count; i++) {
                const Inputs<kWidth>& own = inputs[i];
                const Share<kWidth> key = Share<kWidth>::of(own.key);
                if (own.visit.depth == 0) state = root;
                state.update(own.decay, key,
                             fmaf(-own.decay, state.dot(key), own.value[own_value]) * own.beta);
                const float result = state.dot(Share<kWidth>::of(own.query));
                float* out =
                    layer.out.data + own.visit.row * layer.out.row_stride + head * kWidth + first_value;
                if (own.visit.first && lane_id() % 8 == 0) out[own_value] = result;
            }
        }
#pragma unroll
        for (int i = 0; i < kWidth / 32 && replay; i++)
            reinterpret_cast<float4*>(stored)[8 * i + lane_id() % 8] = state.parts[i];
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
    target.queue.launch(kernel, dim3(shape.heads * shape.width / kValues, walks, count), kThreads, 0, layers,
                        target.batch, replay);
}

}  // namespace

// Blocks loop over the lanes, whose number a launch does not know.
void launch_delta_rule(const Target& target, const DeltaLaunch& shape, const DeltaLaunch* layer) {
    launch(target, shape, layer, 1, std::min(kMaxWalksAtOnce, ceil_div(target.rows, 32)), /*replay=*/false);
}

void launch_replay(const Target& target, const DeltaLaunch& shape, const DeltaLaunch* layers, int count) {
    launch(target, shape, layers, count, target.rows, /*replay=*/true);
    target.queue.launch(advance_conv_states, dim3(ceil_div(shape.channels(), kThreads), target.rows, count),
                        kThreads, 0, layers, target.batch);
}

}  // namespace pydflash::cuda
