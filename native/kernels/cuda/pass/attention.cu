// Attention with mma.sync, for any GPU. A block takes one task and key head, and each of its warps 16 of the
// queries. For a few rows, a task is one span (split-KV). For a prompt, it is all spans (flash attention).
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/pass/attention_cache.cuh"
#include "kernels/cuda/pass/attention_softmax.cuh"

namespace pydflash::cuda {
namespace attention {
namespace {

template <int kWidth, bool kPrompt>
struct Shape : Layout<kWidth, std::min(kTile, 8192 / kWidth),
                      (kPrompt ? kQueriesPerPromptTask : kQueriesPerTask) / 16> {
    static constexpr int kBlocksPerSm = kPrompt ? 1 : kWidth <= 64 ? 4 : kWidth <= 128 ? 3 : 2;
    static constexpr int kBlocksAtOnce = 1;  // of a quantised cache, in a lane's registers
};

constexpr int kMaxUnitStages = 6;

// Four 8 x 8 matrices of float16. Each lane names one of their rows.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t row, uint32_t (&out)[4]) {
#define PYDFLASH_LDMATRIX(mode)                                                             \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])                   \
                 : "r"(row))
    if constexpr (kTransposed) {
        PYDFLASH_LDMATRIX(".trans");
    } else {
        PYDFLASH_LDMATRIX("");
    }
}

// Gives the whole block the units of an item, one after another.
template <class L>
class UnitRing {
public:
    __device__ __forceinline__ UnitRing(const Args& args, const Item& item, uint8_t* memory)
        : args_(args), reader_(args, item, memory + args.stages * L::kUnitBytes), memory_(memory) {}

    __device__ __forceinline__ void start() {
        if (!args_.raw_stages) __syncthreads();  // for the last item's readers
        const int ahead = args_.raw_stages ? args_.raw_stages : args_.stages - 1;
#pragma unroll 1
        for (int i = 0; i < ahead; i++) reader_.fetch(memory_ + i * L::kUnitBytes);
    }

    // Returns the unit's address in shared memory. The unit before it may be overwritten from now on.
    __device__ __forceinline__ uint32_t next(int side) {
        uint8_t* unit = memory_ + stage_ * L::kUnitBytes;
        if (args_.raw_stages) {
            reader_.convert(unit, side);
        } else {
            wait_for_copies<kMaxUnitStages - 2>(args_.stages - 2);
        }
        __syncthreads();
        reader_.fetch(memory_ + ((stage_ ? stage_ : args_.stages) - 1) * L::kUnitBytes);
        if (++stage_ == args_.stages) stage_ = 0;
        return shared_address(unit);
    }

private:
    const Args& args_;
    CacheReader<L> reader_;
    uint8_t* const memory_;
    int stage_ = 0;
};

// Moves the earlier units' scores down, and puts this unit's last. So a loop over units need not be unrolled.
template <class L>
__device__ __forceinline__ void append_scores(const uint32_t (&queries)[L::kKeyWidth / 16][4], uint32_t keys,
                                              Scores& scores) {
    constexpr int kEights = L::kUnitKeys / 8, kKept = kTile / 2 - 4 * kEights;
    PYDFLASH_UNROLLED(i, kTile / 2) scores[i] = i < kKept ? scores[i + 4 * kEights] : 0;
    keys += L::offset(lane_id() % 8, lane_id() / 8);
    PYDFLASH_UNROLLED(run, L::kKeyWidth / 32) PYDFLASH_UNROLLED(eight, kEights) {
        uint32_t b[4];
        load_matrices<false>((keys ^ run % 2 * 64) + run / 2 * L::kPanelBytes + 1024 * eight, b);
        mma(scores + kKept + 4 * eight, queries[2 * run], b[0], b[1]);
        mma(scores + kKept + 4 * eight, queries[2 * run + 1], b[2], b[3]);
    }
}

// Uses the first weights, and moves the later units' down.
template <class L>
__device__ __forceinline__ void add_values(Weights& weights, uint32_t values,
                                           float (&sums)[L::kValueWidth / 2]) {
    constexpr int kSteps = L::kUnitKeys / 16;
    values += L::offset(lane_id() % 16, lane_id() / 16);
    PYDFLASH_UNROLLED(step, kSteps) PYDFLASH_UNROLLED(i, L::kValueWidth / 16) {
        uint32_t b[4];
        load_matrices<true>((values ^ i % 4 * 32) + i / 4 * L::kPanelBytes + 2048 * step, b);
        mma(sums + 8 * i, weights[step], b[0], b[1]);
        mma(sums + 8 * i + 4, weights[step], b[2], b[3]);
    }
    PYDFLASH_UNROLLED(i, 4 * (kTile / 16 - kSteps)) weights[i / 4][i % 4] = weights[kSteps + i / 4][i % 4];
}

template <class L, bool kPrompt>
__device__ __forceinline__ void attend(const Args& args, const Item& item) {
    extern __shared__ __align__(1024) uint8_t shared[];
    const bool works = 16 * uniform(warp_id()) < item.task.queries;
    const int end = item.task.end;
    UnitRing<L> ring(args, item, shared);
    Queries<kPrompt> queries(args, item);
    ring.start();
    pdl_wait();
    uint32_t fragments[L::kKeyWidth / 16][4];
    if (works) queries.read(args.launch, fragments);

    std::conditional_t<L::kKeyWidth <= 128, TotalsInRegisters<L::kValueWidth>, TotalsInOutput> totals;
    int tile = first_tile(item.task);
    bool is_first = true;
#pragma unroll 1
    do {
        SpanSoftmax softmax;
        float sums[L::kValueWidth / 2] = {};
        const int span_end = kPrompt ? min(end, end_of_partition(tile)) : end;
#pragma unroll 1
        for (; tile < span_end; tile += kTile) {
            Scores scores = {};
#pragma unroll 1
            for (int i = 0; i < L::kUnits; i++) {
                const uint32_t keys = ring.next(0);
                if (works) append_scores<L>(fragments, keys, scores);
            }
            if (works) {
                queries.cap_and_mask(args.launch, tile, scores);
                softmax.weigh(scores).apply(sums);
            }
            Weights weights;
            round_weights(scores, weights);
#pragma unroll 1
            for (int i = 0; i < L::kUnits; i++) {
                const uint32_t values = ring.next(1);
                if (works) add_values<L>(weights, values, sums);
            }
        }
        if (!works) continue;
        const SpanResult<L::kValueWidth> result(softmax, sums);
        if constexpr (kPrompt) {
            result.merge(args, item, queries, totals, is_first, tile >= end);
        } else {
            result.store(args, item, queries);
        }
        is_first = false;
    } while (kPrompt && tile < end);
}

template <class L, bool kPrompt>
__global__ void __launch_bounds__(32 * L::kWarps, L::kBlocksPerSm)
    attention_mma(const __grid_constant__ Args args) {
    pdl_trigger();
    for_each_item<kPrompt, L::kHasParts>(args, [&](const Item& item) { attend<L, kPrompt>(args, item); });
}

template <int kWidth, bool kPrompt>
void launch_with_mma(const Target& target, const AttentionLaunch& launch) {
    using L = Shape<kWidth, kPrompt>;
    const Queue& queue = target.queue;
    Args args = L::describe(target, launch);

    // A block needs two units, and a third or a raw stage to fetch into meanwhile.
    const int raw_bytes = L::kWarps * args.raw_stage_bytes;
    const int least = 2 * L::kUnitBytes + (raw_bytes ? raw_bytes : L::kUnitBytes);
    const int reserved = queue.arch >= 80 ? 1024 : 0;  // by CUDA, for each block
    const int blocks = std::clamp(queue.shared_per_sm / (least + reserved), 1, L::kBlocksPerSm);
    const int room = std::min(queue.shared_per_block, queue.shared_per_sm / blocks - reserved);
    args.stages = raw_bytes ? 2 : std::min(room / L::kUnitBytes, kMaxUnitStages);
    if (raw_bytes) args.raw_stages = std::min((room - 2 * L::kUnitBytes) / raw_bytes, kMaxRawStages);
    queue.launch(attention_mma<L, kPrompt>, blocks * queue.sms, 32 * L::kWarps,
                 args.stages * L::kUnitBytes + args.raw_stages * raw_bytes, args);
}

template <bool kPrompt>
void launch_any(const Target& target, const AttentionLaunch& launch) {
    if (launch_with_wgmma(target, launch, kPrompt)) return;
    const int width = std::max(launch.keys.cols, launch.values.cols);
    (width <= 64    ? launch_with_mma<64, kPrompt>
     : width <= 128 ? launch_with_mma<128, kPrompt>
     : width <= 256 ? launch_with_mma<256, kPrompt>
                    : launch_with_mma<512, kPrompt>)(target, launch);
}

}  // namespace
}  // namespace attention

void launch_attention(const Target& target, const AttentionLaunch& launch) {
    attention::launch_any<false>(target, launch);
}

void launch_prompt_attention(const Target& target, const AttentionLaunch& launch) {
    attention::launch_any<true>(target, launch);
}

}  // namespace pydflash::cuda
