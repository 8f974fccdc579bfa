// Attention with Hopper's wgmma, which gives the bits of mma.sync. Each warpgroup of consumers takes 64
// queries.
#include "kernels/cuda/pass/attention_producer.cuh"
#include "kernels/cuda/pass/attention_softmax.cuh"

namespace pydflash::cuda::attention {
namespace {

// The producers hand most of their registers over to the consumers.
template <bool kPrompt, int kWidth, int kProducers, int kBlocksPerSm, int kConsumerRegistersOf,
          int kProducerRegistersOf>
struct WgmmaShape : Shape<kPrompt, kWidth, kTile, kPrompt ? 8 : 4, kProducers, kBlocksPerSm> {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    static constexpr int kConsumerRegisters = kConsumerRegistersOf, kProducerRegisters = kProducerRegistersOf;
#endif

    // Shared memory holds wide queries. Narrow ones are in registers, which leaves room for a prompt's
    // totals.
    static constexpr bool kQueriesInRegisters = kWidth == 128;
    static constexpr int kOwnBytes = WgmmaShape::kQueries * kWidth *
                                     (!kQueriesInRegisters ? 2
                                      : kPrompt            ? 4
                                                           : 0);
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

__device__ __forceinline__ void commit_matmuls() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
__device__ __forceinline__ void wait_for_matmuls() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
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
            fence_async_proxy();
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
__device__ __forceinline__ void consume(const Args& args, const Item& item, Ring<S>& ring) {
    const int begin = item.first_tile(), end = item.task.end;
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
            TotalsInSharedMemory<32 * S::kConsumers> totals{reinterpret_cast<float4*>(ring.own_memory())};
            result.merge(args, item, queries, totals, is_first, is_last);
        } else {
            TotalsInOutput totals;
            result.merge(args, item, queries, totals, is_first, is_last);
        }
        is_first = false;
    };

    int keys = ring.next_full();
    fence_async_proxy();
    operand.start_scores(ring.unit(keys), scores);
    wait_for_matmuls<0>(), pin(scores);
    ring.release(keys);
    queries.cap_and_mask(args.launch, item, begin, scores);
    softmax.weigh(scores);
    round_weights(scores, weights);

    int values = ring.next_full(), span_end = end_of_partition(begin);

#pragma unroll 1
    for (int tile = begin + kTile; tile < end; tile += kTile) {
        keys = ring.next_full();
        fence_async_proxy();
        operand.start_scores(ring.unit(keys), scores);
        start_sums<S>(weights, ring.unit(values), sums);
        const bool new_span = S::kPrompt && tile == span_end;
        const SpanSoftmax before = softmax;
        if (new_span) softmax = {};

        wait_for_matmuls<1>(), pin(scores);
        ring.release(keys);
        queries.cap_and_mask(args.launch, item, tile, scores);
        const Fades fades = softmax.weigh(scores);

        // The softmax must not be put after the wait for the matmul that runs beside it.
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

    fence_async_proxy();
    start_sums<S>(weights, ring.unit(values), sums);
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
    Ring<S> ring(args, shared, S::kOwnBytes);
    if (uniform(warp_id()) < S::kConsumers) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::kConsumerRegisters));
        for_each_item<S>(args, [&](const Item& item) { consume(args, item, ring); });
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(S::kProducerRegisters));
        Producer<S>::run(args, ring);
    }
#endif
}

template <class... Shapes>
bool launch_first_that_fits(const Target& target, const AttentionLaunch& launch, int width) {
    return (... || (width <= Shapes::kKeyWidth &&
                    launch_blocks<Shapes>(attention_wgmma<Shapes>, target, launch, Shapes::kOwnBytes, 4)));
}

}  // namespace

bool launch_with_wgmma(const Target& target, const AttentionLaunch& launch, bool prompt) {
    const int width = std::max(launch.keys.cols, launch.values.cols);
    if (!target.queue.wgmma || width <= 64) return false;
    if (prompt)
        return launch_first_that_fits<WgmmaShape<true, 128, 4, 1, 224, 56>,
                                      WgmmaShape<true, 256, 4, 1, 224, 56>>(target, launch, width);
    return launch_first_that_fits<WgmmaShape<false, 128, 4, 2, 184, 72>,
                                  WgmmaShape<false, 256, 8, 1, 232, 104>>(target, launch, width);
}

}  // namespace pydflash::cuda::attention
