// The gated delta rule for prompts. It stays recurrent, since its chunked form rounds differently. One kernel
// does the convolution and the norms of all rows side by side, and the next streams them through the
// recurrence.
#include "kernels/cuda/copy.cuh"
#include "kernels/cuda/pass/delta_rule.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / 32;
constexpr int kRowsAtOnce = 16, kStages = 3;

// A warp takes one head's queries, keys or values, for some rows of a prompt.
template <int kWidth>
__global__ void __launch_bounds__(kThreads)
    convolve(const __grid_constant__ DeltaLaunch layer, const Batch* batch) {
    constexpr int kOwn = kWidth / 32, kEarlier = kMaxConvTaps - 1;
    const Walk walk = (*batch)[batch->prompt_walks][blockIdx.z];
    const int vector = blockIdx.x * kWarps + warp_id(), head = vector - 2 * layer.key_heads;
    const int first = blockIdx.y * kRowsAtOnce, count = min(kRowsAtOnce, walk.visits - first);
    pdl_wait_and_trigger();
    if (count <= 0 || head >= layer.heads) return;

    const int row = (*batch)[batch->visits][walk.first_visit].row + first,
              channel = vector * kWidth + lane_id();
    float weights[kMaxConvTaps][kOwn], inputs[kEarlier + kRowsAtOnce][kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; i++) {
#pragma unroll
        for (int back = 0; back < kMaxConvTaps; back++)
            weights[back][i] =
                back < layer.taps ? layer.conv_weights[(channel + 32 * i + 1) * layer.taps - 1 - back] : 0;
#pragma unroll
        for (int step = -kEarlier; step < kRowsAtOnce; step++) {
            float& input = inputs[kEarlier + step][i];
            if (step >= 0 || first > 0) {
                input = layer.mixed
                            .data[(row + min(step, count - 1)) * layer.mixed.row_stride + channel + 32 * i];
            } else {
                input = walk.empty || -step >= layer.taps
                            ? 0
                            : layer.conv_state(walk.state, channel + 32 * i)[layer.taps - 1 + step];
            }
        }
    }

    const DeltaLaunch prepared = layer.reading(layer.prepared);
#pragma unroll
    for (int step = 0; step < kRowsAtOnce; step++) {
        float own[kOwn];
#pragma unroll
        for (int i = 0; i < kOwn; i++)
            own[i] = convolved([&](int back) { return weights[back][i]; },
                               [&](int back) { return inputs[kEarlier + step - back][i]; });
        const float factor = head < 0 ? norm_factor<kWidth>(own, layer.epsilon, vector < layer.key_heads) : 1;
#pragma unroll
        for (int i = 0; i < kOwn && step < count; i++)
            prepared.mixed.data[(row + step) * prepared.mixed.row_stride + channel + 32 * i] =
                own[i] * factor;
    }
    if (head >= 0 && lane_id() < count) {
        *prepared.log_decay.at(row + lane_id(), head) =
            decay_of(*layer.log_decay.at(row + lane_id(), head));  // no longer a logarithm
        *prepared.beta.at(row + lane_id(), head) = *layer.beta.at(row + lane_id(), head);
    }
}

// Eight threads copy each row's inputs.
template <int kWidth>
__device__ __forceinline__ void fetch(const DeltaLaunch& layer, const DeltaChannels& own, int row,
                                      DeltaInputs<kWidth>& to) {
    const float* from = layer.prepared + static_cast<size_t>(row) * layer.input_width();
    const int at = 4 * (threadIdx.x % 8);
    const auto copy = [&](float* into, int channel) {
        copy_async(reinterpret_cast<uint8_t*>(into + at),
                   reinterpret_cast<const uint8_t*>(from + channel + at), 16);
    };
#pragma unroll
    for (int i = 0; i < kWidth; i += 32) {
        copy(to.query + i, own.firsts[0] + i);
        copy(to.key + i, own.firsts[1] + i);
    }
    copy(to.value, own.firsts[2]);
    const auto* gates = reinterpret_cast<const uint8_t*>(from + layer.channels() + own.head);
    if (at == 0) copy_word_async(&to.decay, gates);
    if (at == 4) copy_word_async(&to.beta, gates + sizeof(float) * layer.heads);
}

// Eight lanes hold two rows of the state, which share what they read of shared memory.
template <int kWidth>
__global__ void __launch_bounds__(kThreads)
    recur(const __grid_constant__ DeltaLaunch layer, const Batch* batch) {
    extern __shared__ __align__(16) uint8_t shared[];
    auto* const stages = reinterpret_cast<DeltaInputs<kWidth>(*)[kRowsAtOnce]>(shared);
    const Walk walk = (*batch)[batch->prompt_walks][blockIdx.y];
    const DeltaChannels own = DeltaChannels::of_block<kWidth>(layer);
    const int first_row = (*batch)[batch->visits][walk.first_visit].row, value = threadIdx.x / 8 * 2;
    float* const stored = layer.state(walk.state, own.head) + (own.first_value + value) * kWidth;
    Share<kWidth> states[2] = {};
#pragma unroll
    for (int i = 0; i < 2 && !walk.empty; i++) states[i] = Share<kWidth>::of(stored + i * kWidth);
    pdl_wait_and_trigger();

    const auto fill = [&](int tile) {
        if (const int step = tile * kRowsAtOnce + threadIdx.x / 8; step < walk.visits)
            fetch(layer, own, first_row + step, stages[tile % kStages][threadIdx.x / 8]);
        commit_copies();
    };
    for (int tile = 0; tile < kStages - 1; tile++) fill(tile);
    for (int channel = blockIdx.x * kThreads + threadIdx.x; channel < layer.channels();
         channel += gridDim.x * kThreads)
        advance_conv_state(layer, *batch, walk, channel);

    float* out =
        layer.out.data + first_row * layer.out.row_stride + own.head * kWidth + own.first_value + value;
    for (int tile = 0; tile * kRowsAtOnce < walk.visits; tile++) {
        wait_for_copies<kStages - 2>(kStages - 2);
        __syncthreads();
        fill(tile + kStages - 1);
        const int count = min(kRowsAtOnce, walk.visits - tile * kRowsAtOnce);
        const DeltaInputs<kWidth>* inputs = stages[tile % kStages];

        // A token's output and the next token's recall read the same state, so their shuffles overlap.
        Share<kWidth> key = Share<kWidth>::of(inputs[0].key);
        float recalled[2] = {states[0].times(key), states[1].times(key)};
        add_shares(recalled);
#pragma unroll 4
        for (int i = 0; i < count; i++, out += layer.out.row_stride) {
            const Share<kWidth> query = Share<kWidth>::of(inputs[i].query);
            const Share<kWidth> next_key = Share<kWidth>::of(inputs[min(i + 1, count - 1)].key);
            const float2 values = *reinterpret_cast<const float2*>(inputs[i].value + value);
            states[0].update(key, recalled[0], values.x, inputs[i].decay, inputs[i].beta);
            states[1].update(key, recalled[1], values.y, inputs[i].decay, inputs[i].beta);
            key = next_key;
            float dots[4] = {states[0].times(key), states[1].times(key), states[0].times(query),
                             states[1].times(query)};
            add_shares(dots);
            recalled[0] = dots[0];
            recalled[1] = dots[1];
            // All 8 lanes store the same values, which saves a branch.
            *reinterpret_cast<float2*>(out) = {dots[2], dots[3]};
        }
    }
#pragma unroll
    for (int i = 0; i < 2; i++) states[i].store(stored + i * kWidth);
}

template <int kWidth>
void launch_for(const Target& target, const DeltaLaunch& layer) {
    const Batch& batch = *target.prompts;
    const int walks = batch.prompt_walks.size;
    int longest = 0;
    for (int i = 0; i < walks; i++) longest = std::max(longest, batch[batch.prompt_walks][i].visits);
    target.queue.launch(
        convolve<kWidth>,
        dim3(ceil_div(layer.channels() / kWidth, kWarps), ceil_div(longest, kRowsAtOnce), walks), kThreads, 0,
        layer, target.batch);
    target.queue.launch(recur<kWidth>, dim3(layer.heads * kWidth / kDeltaValues, walks), kThreads,
                        kStages * kRowsAtOnce * sizeof(DeltaInputs<kWidth>), layer, target.batch);
}

}  // namespace

void launch_prompt_delta_rule(const Target& target, const DeltaLaunch& layer) {
    (layer.width == 32   ? launch_for<32>
     : layer.width == 64 ? launch_for<64>
                         : launch_for<128>)(target, layer);
}

}  // namespace pydflash::cuda
