// Attention with Hopper's wgmma, which gives the bits of mma.sync. A block's last warpgroup only fetches keys
// and values, and each of the others takes 64 queries. They meet in a ring of tiles in shared memory.
#include "kernels/cuda/pass/attention_cache.cuh"
#include "kernels/cuda/pass/attention_softmax.cuh"

namespace pydflash::cuda::attention {
namespace {

constexpr int kMaxTileStages = 8;

// Shared memory holds the ring, then the queries or the totals, the barriers, and the raw stages.
template <int kWidth, bool kPromptOf>
struct Shape : Layout<kWidth, kTile, 4> {
    static constexpr bool kPrompt = kPromptOf;
    static constexpr int kQueries = kPrompt ? kQueriesPerPromptTask : kQueriesPerTask;
    static constexpr int kConsumers = 2 * kQueries, kThreads = kConsumers + 128;
    static constexpr int kBlocksPerSm = !kPrompt && kWidth == 128 ? 2 : 1;
    static constexpr int kBlocksAtOnce = 2;  // of a quantised cache, in a lane's registers

    static constexpr bool kQueriesInRegisters = kWidth == 128;
    static constexpr int kOwnBytes = kQueries * kWidth * (!kQueriesInRegisters ? 2 : kPrompt ? 4 : 0);
    static constexpr int kFixedBytes = kOwnBytes + 2 * kMaxTileStages * sizeof(Mbarrier);

    // The producer hands all but 56 of its registers over to the consumers, where an SM has too few for all.
    static constexpr int kConsumerRegisters = kPrompt ? 224 : kBlocksPerSm == 2 ? 200 : 0;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Describes a matrix in panels with the 128-byte swizzle, whose rows are in groups of 8.
__device__ __forceinline__ uint64_t descriptor(uint32_t address) {
    constexpr uint32_t kPanelBytes = 128 * kTile, kGroupBytes = 1024;
    return (address / 16 | kPanelBytes / 16 << 16) | (kGroupBytes / 16 | 1ull << 30) << 32;
}

// clang-format off
#define PYDFLASH_EIGHT(as, i) \
    as(c[i]), as(c[i + 1]), as(c[i + 2]), as(c[i + 3]), as(c[i + 4]), as(c[i + 5]), as(c[i + 6]), as(c[i + 7])
#define PYDFLASH_THIRTY_TWO(as, i) \
    PYDFLASH_EIGHT(as, i), PYDFLASH_EIGHT(as, i + 8), PYDFLASH_EIGHT(as, i + 16), PYDFLASH_EIGHT(as, i + 24)
#define PYDFLASH_FIRST_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PYDFLASH_SECOND_32 \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

#define PYDFLASH_MULTIPLY_KEYS(operands, last, ...)                                                    \
    if (adds) {                                                                                        \
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" PYDFLASH_FIRST_32 "}, "    \
                     operands ", 1, 1, 1, " last ";" : PYDFLASH_THIRTY_TWO("+f", 0) : __VA_ARGS__);    \
    } else {                                                                                           \
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" PYDFLASH_FIRST_32 "}, "    \
                     operands ", 0, 1, 1, " last ";" : PYDFLASH_THIRTY_TWO("=f", 0) : __VA_ARGS__);    \
    }

// 16 columns of the queries times those of a tile's keys. The product is added to c, or else replaces it.
__device__ __forceinline__ void multiply_keys(Scores& c, const uint32_t (&a)[4], uint64_t keys, bool adds) {
    PYDFLASH_MULTIPLY_KEYS("{%32, %33, %34, %35}, %36", "0", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(keys))
}

__device__ __forceinline__ void multiply_keys(Scores& c, uint64_t queries, uint64_t keys, bool adds) {
    PYDFLASH_MULTIPLY_KEYS("%32, %33", "0, 0", "l"(queries), "l"(keys))
}

// Adds the weights of 16 keys times 128 columns of their values.
__device__ __forceinline__ void multiply_values(float* c, const uint32_t (&a)[4], uint64_t values) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" PYDFLASH_FIRST_32 ", "
                 PYDFLASH_SECOND_32 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : PYDFLASH_THIRTY_TWO("+f", 0), PYDFLASH_THIRTY_TWO("+f", 32)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(values));
}
// clang-format on

// Keeps the compiler from moving work on these registers across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&values)[kCount]) {
    PYDFLASH_UNROLLED(i, kCount) asm volatile("" : "+f"(values[i]));
}

template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&fragments)[kCount][4]) {
    PYDFLASH_UNROLLED(i, 4 * kCount) asm volatile("" : "+r"(fragments[i / 4][i % 4]));
}

__device__ __forceinline__ void fence_registers() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void fence_shared_memory() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void commit_matmuls() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
__device__ __forceinline__ void wait_for_matmuls() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Each side's place in the ring, whose stages hold a tile's keys and its values by turns.
template <class S>
class TileRing {
public:
    __device__ __forceinline__ TileRing(const Args& args, uint8_t* memory) : args_(args), memory_(memory) {}

    __device__ __forceinline__ uint8_t* tile(int stage) const { return memory_ + stage * S::kUnitBytes; }
    __device__ __forceinline__ uint8_t* own_memory() const { return tile(args_.stages); }
    __device__ __forceinline__ uint8_t* raw_memory() const { return own_memory() + S::kFixedBytes; }

    __device__ __forceinline__ Mbarrier& filled(int stage) const {
        return reinterpret_cast<Mbarrier*>(own_memory() + S::kOwnBytes)[stage];
    }
    __device__ __forceinline__ Mbarrier& emptied(int stage) const { return filled(kMaxTileStages + stage); }

    // Both wait for the next stage, and return it.
    __device__ __forceinline__ int next_empty() { return emptied(stage_).wait(parity_ ^ 1), advance(); }
    __device__ __forceinline__ int next_full() { return filled(stage_).wait(parity_), advance(); }

    // The same, but only once a sum that is never negative has been computed. The assembler would otherwise
    // put the softmax after the wait for the matmul that should run beside it.
    __device__ __forceinline__ int next_full_after(float sum) {
        return filled(stage_).wait(parity_ ^ (sum < 0)), advance();
    }

    __device__ __forceinline__ void publish(int stage) const {
        __syncwarp();
        if (lane_id() == 0) filled(stage).arrive();
    }

    __device__ __forceinline__ void release(int stage) const {
        if (lane_id() == 0) emptied(stage).arrive();
    }

private:
    __device__ __forceinline__ int advance() {
        const int stage = stage_;
        if (++stage_ == args_.stages) stage_ = 0, parity_ ^= 1;
        return stage;
    }

    const Args& args_;
    uint8_t* const memory_;
    int stage_ = 0, parity_ = 0;
};

template <class S>
__device__ __forceinline__ void produce(const Args& args, const Item& item, TileRing<S>& ring) {
    CacheReader<S> reader(args, item, ring.raw_memory());
    const int units = 2 * ceil_div(item.task.end - first_tile(item.task), kTile);
#pragma unroll 1
    for (int i = -args.raw_stages; i < units; i++) {
        const int stage = i < 0 ? 0 : ring.next_empty();
        if (args.raw_stages && i >= 0) {
            reader.convert(ring.tile(stage), i % 2);
            ring.publish(stage);
        }
        reader.fetch(ring.tile(stage));
        if (!args.raw_stages) ring.filled(stage).expect_own_copies(), ring.publish(stage);
    }
}

// A warpgroup's 64 queries, where wgmma reads them.
template <class S>
class QueryOperand {
public:
    __device__ __forceinline__ QueryOperand(const Args& args, const Queries<S::kPrompt>& queries,
                                            uint8_t* memory) {
        queries.read(args.launch, fragments_);
        if constexpr (!S::kQueriesInRegisters) {
            const int warpgroup = uniform(warp_id() / 4);
            const auto sync = [&] { asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory"); };
            memory += warpgroup * S::kUnitBytes, address_ = shared_address(memory);
            const int row = warp_id() % 4 * 16 + lane_id() / 4;
            sync();
            PYDFLASH_UNROLLED(i, S::kKeyWidth / 4) {
                uint8_t* run = memory + S::offset(row, i / 2) + i % 2 * 1024;
                reinterpret_cast<uint32_t*>(run)[lane_id() % 4] = fragments_[i / 4][i % 4];
            }
            fence_shared_memory();
            sync();
        } else {
            pin(fragments_);
        }
    }

    __device__ __forceinline__ void start_scores(const uint8_t* tile, Scores& scores) const {
        const uint64_t keys = descriptor(shared_address(tile));
        fence_registers();
        PYDFLASH_UNROLLED(i, S::kKeyWidth / 16) {
            const int offset = S::offset(0, 2 * i) / 16;
            if constexpr (S::kQueriesInRegisters) {
                multiply_keys(scores, fragments_[i], keys + offset, i > 0);
            } else {
                multiply_keys(scores, descriptor(address_) + offset, keys + offset, i > 0);
            }
        }
        commit_matmuls();
    }

private:
    uint32_t fragments_[S::kKeyWidth / 16][4];
    uint32_t address_;
};

template <class S>
__device__ __forceinline__ void start_sums(Weights& weights, const uint8_t* tile,
                                           float (&sums)[S::kValueWidth / 2]) {
    const uint64_t values = descriptor(shared_address(tile));
    pin(weights), pin(sums), fence_registers();
    PYDFLASH_UNROLLED(step, kTile / 16) PYDFLASH_UNROLLED(i, S::kValueWidth / 128) {
        multiply_values(sums + 64 * i, weights[step], values + S::offset(16 * step, 16 * i) / 16);
    }
    commit_matmuls();
}

// A tile's softmax runs while the tensor cores add the values of the tile before it.
template <class S>
__device__ __forceinline__ void consume(const Args& args, const Item& item, TileRing<S>& ring) {
    const int begin = first_tile(item.task), end = item.task.end;
    Queries<S::kPrompt> queries(args, item);
    pdl_wait();
    const QueryOperand<S> operand(args, queries, ring.own_memory());

    SpanSoftmax softmax;
    Scores scores;
    Weights weights;
    float sums[S::kValueWidth / 2] = {};
    bool is_first = true;
    const auto finish_span = [&](const SpanSoftmax& finished, bool is_last) {
        const SpanResult<S::kValueWidth> result(finished, sums);
        if constexpr (!S::kPrompt) {
            result.store(args, item, queries);
        } else if constexpr (S::kQueriesInRegisters) {
            TotalsInSharedMemory<S::kConsumers> totals{reinterpret_cast<float4*>(ring.own_memory())};
            result.merge(args, item, queries, totals, is_first, is_last);
        } else {
            TotalsInOutput totals;
            result.merge(args, item, queries, totals, is_first, is_last);
        }
        is_first = false;
    };

    int keys = ring.next_full();
    fence_shared_memory();
    operand.start_scores(ring.tile(keys), scores);
    wait_for_matmuls<0>(), pin(scores);
    ring.release(keys);
    queries.cap_and_mask(args.launch, begin, scores);
    softmax.weigh(scores);
    round_weights(scores, weights);

    int values = ring.next_full(), span_end = end_of_partition(begin);

#pragma unroll 1
    for (int tile = begin + kTile; tile < end; tile += kTile) {
        keys = ring.next_full();
        fence_shared_memory();
        operand.start_scores(ring.tile(keys), scores);
        start_sums<S>(weights, ring.tile(values), sums);
        const bool new_span = S::kPrompt && tile == span_end;
        const SpanSoftmax before = softmax;
        if (new_span) softmax = {};

        wait_for_matmuls<1>(), pin(scores);
        ring.release(keys);
        queries.cap_and_mask(args.launch, tile, scores);
        const Fades fades = softmax.weigh(scores);

        const int next_values = ring.next_full_after(softmax.weight_sums[0] + softmax.weight_sums[1]);
        wait_for_matmuls<0>(), pin(sums), pin(scores);
        ring.release(values), values = next_values;
        round_weights(scores, weights);
        if (new_span) {
            finish_span(before, false);
            PYDFLASH_UNROLLED(i, S::kValueWidth / 2) sums[i] = 0;
            span_end = end_of_partition(tile);
        } else {
            fades.apply(sums);
        }
    }

    fence_shared_memory();
    start_sums<S>(weights, ring.tile(values), sums);
    wait_for_matmuls<0>(), pin(sums);
    ring.release(values);
    finish_span(softmax, true);
}

#endif

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kBlocksPerSm)
    attention_wgmma(const __grid_constant__ Args args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) uint8_t shared[];
    pdl_trigger();
    TileRing<S> ring(args, shared);
    if (threadIdx.x < args.stages)
        ring.filled(threadIdx.x).init(S::kWarps), ring.emptied(threadIdx.x).init(S::kConsumers / 32);
    __syncthreads();
    if (uniform(threadIdx.x) < S::kConsumers) {
        if constexpr (S::kConsumerRegisters)
            asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::kConsumerRegisters));
        for_each_item<S::kPrompt, false>(args, [&](const Item& item) { consume(args, item, ring); });
    } else {
        if constexpr (S::kConsumerRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(56));
        for_each_item<S::kPrompt, false>(args, [&](const Item& item) { produce(args, item, ring); });
        commit_copies(), wait_for_copies<0>(0);
    }
#endif
}

template <class S>
bool launch_shape(const Target& target, const AttentionLaunch& launch) {
    const Queue& queue = target.queue;
    Args args = S::describe(target, launch);
    const int raw_bytes = S::kWarps * args.raw_stage_bytes;
    const int room =
        std::min(queue.shared_per_block, queue.shared_per_sm / S::kBlocksPerSm - 1024) - S::kFixedBytes;
    constexpr int kLeastStages = 4;
    if (room < kLeastStages * S::kUnitBytes + raw_bytes) return false;
    if (raw_bytes)
        args.raw_stages = std::min((room - kLeastStages * S::kUnitBytes) / raw_bytes, kMaxRawStages);
    args.stages = std::min((room - args.raw_stages * raw_bytes) / S::kUnitBytes, kMaxTileStages);
    queue.launch(attention_wgmma<S>, S::kBlocksPerSm * queue.sms, S::kThreads,
                 args.stages * S::kUnitBytes + S::kFixedBytes + args.raw_stages * raw_bytes, args);
    return true;
}

}  // namespace

bool launch_with_wgmma(const Target& target, const AttentionLaunch& launch, bool prompt) {
    const int width = std::max(launch.keys.cols, launch.values.cols);
    if (!target.queue.wgmma || width <= 64 || width > 256) return false;
    if (width <= 128)
        return (prompt ? launch_shape<Shape<128, true>> : launch_shape<Shape<128, false>>)(target, launch);
    return (prompt ? launch_shape<Shape<256, true>> : launch_shape<Shape<256, false>>)(target, launch);
}

}  // namespace pydflash::cuda::attention
