// Attention with mma.sync, for any GPU. For a few rows, a task is one span (split-KV). For a prompt, it is
// all spans (flash attention).
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/pass/attention_producer.cuh"
#include "kernels/cuda/pass/attention_softmax.cuh"

namespace pydflash::cuda {
namespace attention {
namespace {

// Four 8 x 8 matrices of float16. Each lane names one of their rows.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t row, uint32_t (&out)[4]) {
#define PYDFLASH_LDMATRIX(mode)                                                             \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])                   \
                 : "r"(row)                                                                 \
                 : "memory")
    if constexpr (kTransposed) {
        PYDFLASH_LDMATRIX(".trans");
    } else {
        PYDFLASH_LDMATRIX("");
    }
}

// Gives `use` each square of 16 keys and 16 columns of the next unit, as two fragments. `first` is where the
// lane's row of the first square lies. The loads run a few squares ahead.
template <class S, int kSide, class F>
__device__ __forceinline__ void for_each_square(Ring<S>& ring, int first, F use) {
    constexpr int kDown = S::kUnitKeys / 16, kAcross = S::width(kSide) / 16, kAhead = 3;
    // Squares that follow each other add to different sums.
    const auto down = [](int i) { return kSide ? i / kAcross : i % kDown; };
    const auto across = [](int i) { return kSide ? i % kAcross : i / kDown; };
    const int stage = ring.next_full();
    const uint32_t row = shared_address(ring.unit(stage)) + first;
    uint32_t squares[kAhead][4];
    const auto load = [&](int i) {
        load_matrices<kSide>((row ^ across(i) % 4 * 32) + across(i) / 4 * S::kPanelBytes + 2048 * down(i),
                             squares[i % kAhead]);
    };
    PYDFLASH_UNROLLED(i, kAhead) load(i);
    PYDFLASH_UNROLLED(i, kDown * kAcross) {
        use(down(i), across(i), squares[i % kAhead]);
        if (i + kAhead < kDown * kAcross) load(i + kAhead);
    }
    ring.release(stage);
}

template <class S>
__device__ __forceinline__ void add_tile(const Args& args, const Item& item,
                                         const Queries<S::kPrompt>& queries,
                                         const uint32_t (&fragments)[S::kKeyWidth / 16][4], int tile,
                                         Ring<S>& ring, SpanSoftmax& softmax,
                                         float (&sums)[S::kValueWidth / 2]) {
    const unsigned lane = lane_id();
    Scores scores = {};
    PYDFLASH_UNROLLED(unit, S::kUnits) {
        for_each_square<S, 0>(ring, S::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2),
                              [&](int down, int across, const uint32_t (&keys)[4]) {
                                  float* own = scores + unit * S::kUnitKeys / 2 + 8 * down;
                                  mma(own, fragments[across], keys[0], keys[1]);
                                  mma(own + 4, fragments[across], keys[2], keys[3]);
                              });
    }
    queries.cap_and_mask(args.launch, item, tile, scores);
    const Fades fades = softmax.weigh(scores);
    Weights weights;
    round_weights(scores, weights);
    fades.apply(sums);
    PYDFLASH_UNROLLED(unit, S::kUnits) {
        for_each_square<S, 1>(ring, S::offset(lane % 16, lane / 16),
                              [&](int down, int across, const uint32_t (&values)[4]) {
                                  const auto& own = weights[unit * S::kUnitKeys / 16 + down];
                                  mma(sums + 8 * across, own, values[0], values[1]);
                                  mma(sums + 8 * across + 4, own, values[2], values[3]);
                              });
    }
}

template <class S>
__device__ __forceinline__ void consume(const Args& args, const Item& item, Ring<S>& ring) {
    const int end = item.task.end;
    int tile = item.first_tile();
    if (16 * uniform(warp_id()) >= item.task.queries) {
#pragma unroll 1
        for (int i = 2 * S::kUnits * ceil_div(end - tile, kTile); i > 0; i--) ring.release(ring.next_full());
        return;
    }
    Queries<S::kPrompt> queries(args, item);
    pdl_wait();
    uint32_t fragments[S::kKeyWidth / 16][4];
    queries.read(args.launch, fragments);

    std::conditional_t<S::kKeyWidth == 64, TotalsInRegisters<S::kValueWidth>, TotalsInOutput> totals;
    bool is_first = true;
#pragma unroll 1
    do {
        SpanSoftmax softmax;
        float sums[S::kValueWidth / 2] = {};
        const int span_end = S::kPrompt ? min(end, end_of_partition(tile)) : end;
#pragma unroll 1
        do {
            add_tile(args, item, queries, fragments, tile, ring, softmax, sums);
        } while ((tile += kTile) < span_end);
        const SpanResult<S::kValueWidth> result(softmax, sums);
        if constexpr (S::kPrompt) {
            result.merge(args, item, queries, totals, is_first, tile >= end);
        } else {
            result.store(args, item, queries);
        }
        is_first = false;
    } while (S::kPrompt && tile < end);
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kBlocksPerSm)
    attention_mma(const __grid_constant__ Args args) {
    extern __shared__ __align__(1024) uint8_t shared[];
    pdl_trigger();
    Ring<S> ring(args, shared, 0);
    if (uniform(warp_id()) < S::kConsumers) {
        for_each_item<S>(args, [&](const Item& item) { consume(args, item, ring); });
    } else {
        Producer<S>::run(args, ring);
    }
}

// Takes the first shape that is wide enough for the heads.
template <class... Shapes>
void launch_with_mma(const Target& target, const AttentionLaunch& launch) {
    const int width = std::max(launch.keys.cols, launch.values.cols);
    const bool launched = (... || (width <= Shapes::kKeyWidth &&
                                   launch_blocks<Shapes>(attention_mma<Shapes>, target, launch, 0, 3)));
    if (!launched) throw std::runtime_error("the GPU has too little shared memory for attention");
}

}  // namespace
}  // namespace attention

// A Shape gives the width, the keys in a unit, the consumers, the producers, and the blocks on an SM.
void launch_attention(const Target& target, const AttentionLaunch& launch) {
    using namespace attention;
    if (launch_with_wgmma(target, launch, false)) return;
    launch_with_mma<Shape<false, 64, 64, 4, 2, 3>, Shape<false, 128, 32, 4, 2, 2>,
                    Shape<false, 256, 32, 4, 4, 1>, Shape<false, 512, 16, 4, 4, 1>,
                    Shape<false, 576, 16, 4, 4, 1>>(target, launch);
}

void launch_prompt_attention(const Target& target, const AttentionLaunch& launch) {
    using namespace attention;
    if (launch_with_wgmma(target, launch, true)) return;
    launch_with_mma<Shape<true, 64, 64, 8, 4, 1>, Shape<true, 128, 64, 8, 4, 1>,
                    Shape<true, 256, 32, 4, 4, 1>, Shape<true, 512, 16, 4, 4, 1>,
                    Shape<true, 576, 16, 4, 4, 1>>(target, launch);
}

}  // namespace pydflash::cuda
