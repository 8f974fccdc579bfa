#include <utility>

#include "kernels/cuda/pass/expert_fetch.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = ExpertFetch::kStripes;
constexpr int kLoadsInFlight = 4;    // of each thread. PCIe needs many, since each takes microseconds
constexpr int kPrefetchBlocks = 48;  // Fewer do not keep PCIe busy.

// Experts that are to get places. There are none if `fetch` has no experts.
struct Placing {
    const Batch* batch;
    int most_rows;
    Choices choices;
    ExpertFetch fetch;
    ExpertFetch::Demand demand;
};

size_t shared_bytes(const Placing& placing) {
    return 2 * sizeof(int32_t) * placing.fetch.experts;
}

// By one block, which it takes past its PDL wait.
__device__ __forceinline__ void place(const Placing& placing) {
    extern __shared__ int32_t chosen[];  // the higher, the earlier an expert comes among some row's choices
    __shared__ uint64_t offers[kThreads];
    __shared__ int missed;
    const auto& [batch, most_rows, choices, fetch, demand] = placing;
    const ExpertFetch::Misses& misses = fetch.misses(demand);
    const int vectors = min(batch->rows.size, most_rows) * choices.used;
    for (int expert = threadIdx.x; expert < fetch.experts; expert += kThreads) chosen[expert] = 0;
    if (threadIdx.x == 0) missed = 0;
    pdl_wait_and_trigger();
    const int guesses = demand == ExpertFetch::kPrefetch ? 0 : *fetch.of_guesses.count;
    __syncthreads();
    for (int vector = threadIdx.x; vector < vectors; vector += kThreads)
        atomicMax(chosen + choices.expert(vector), choices.used - vector % choices.used);
    __syncthreads();
    // The block's last threads do this, while its first go on.
    for (int guess = kThreads - 1 - threadIdx.x; guess < guesses; guess += kThreads)
        fetch.check_guess(guess, chosen);

    int32_t* const unsorted = chosen + fetch.experts;
    for (int expert = threadIdx.x; expert < fetch.experts; expert += kThreads) {
        if (fetch.is_missed(expert, chosen[expert], demand)) unsorted[atomicAdd(&missed, 1)] = expert;
    }
    __syncthreads();
    for (int miss = threadIdx.x; miss < missed; miss += kThreads) {
        const int own = chosen[unsorted[miss]];
        int turn = 0;
        for (int other = 0; other < missed; other++) turn += chosen[unsorted[other]] + (other < miss) > own;
        misses.experts[turn] = unsorted[miss];
    }

    int placed = 0;
    for (int offered = kThreads; offered && placed < missed; placed += offered) {
        const uint64_t own = offers[threadIdx.x] = fetch.offer(threadIdx.x, chosen, demand);
        offered = __syncthreads_count(own != ExpertFetch::kNoOffer);
        int turn = placed;
#pragma unroll 16
        for (const uint64_t other : offers) turn += other < own;
        if (own != ExpertFetch::kNoOffer && turn < missed) fetch.accept(own, misses, turn);
        __syncthreads();
    }
    if (threadIdx.x == 0) *misses.count = min(placed, missed);
}

__global__ void __launch_bounds__(kThreads) place_experts(const __grid_constant__ Placing placing) {
    place(placing);
}

// Each row of the grid copies one matrix of all missing experts, straight from host memory. A further row
// gives places to the `next` layer's meanwhile.
__global__ void __launch_bounds__(kThreads)
    copy_experts(const __grid_constant__ ExpertFetch fetch, const ExpertFetch::Misses misses,
                 const __grid_constant__ Placing next) {
    if (blockIdx.y == fetch.part_count) return blockIdx.x == 0 ? place(next) : pdl_wait_and_trigger();
    pdl_wait_and_trigger();
    const ExpertFetch::Part& part = fetch.parts[blockIdx.y];
    const size_t words = part.bytes / sizeof(uint4), all_words = words * *misses.count;
    const auto* from = reinterpret_cast<const uint4*>(part.all);
    auto* to = reinterpret_cast<uint4*>(part.cached);
    const size_t threads = static_cast<size_t>(gridDim.x) * kThreads;
    for (size_t first = blockIdx.x * kThreads + threadIdx.x; first < all_words;
         first += kLoadsInFlight * threads) {
        uint4 values[kLoadsInFlight];
        int places[kLoadsInFlight];
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; i++) {
            const size_t index = first + i * threads;  // The next layer may cancel a prefetch at any time.
            places[i] = index < all_words ? static_cast<volatile int32_t*>(misses.places)[index / words] : -1;
        }
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; i++) {
            const size_t index = first + i * threads;
            if (places[i] >= 0) values[i] = from[misses.experts[index / words] * words + index % words];
        }
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; i++) {
            if (places[i] >= 0) to[places[i] * words + (first + i * threads) % words] = values[i];
        }
    }
}

void launch_copy(const Queue& queue, int blocks, const ExpertFetch& fetch, ExpertFetch::Demand demand,
                 const Placing& next) {
    const dim3 grid(ceil_div(blocks, fetch.part_count), fetch.part_count + (next.fetch.experts > 0));
    queue.launch(copy_experts, grid, kThreads, shared_bytes(next), fetch, fetch.misses(demand), next);
}

}  // namespace

void ExpertFetcher::fetch(const Target& target, const MatmulLaunch& product) {
    const ExpertFetch& own = *product.fetch;
    const ExpertFetch::Demand demand = target.prompts ? ExpertFetch::kPrompt : ExpertFetch::kRound;
    const Placing placing{target.batch, target.rows, Choices::of(product), own, demand};
    target.queue.launch(place_experts, 1, kThreads, shared_bytes(placing), placing);

    // A wrong guess has just lost its place, and its copy must not land after the right expert's.
    wait_for_prefetch(target.queue);
    Placing next{};
    if (const std::optional<ExpertPrefetch>& guess = product.prefetch) {
        next = {target.batch, target.rows, Choices{guess->ids, guess->fetch.experts, guess->guessed},
                guess->fetch, ExpertFetch::kPrefetch};
    }
    launch_copy(target.queue, target.queue.sms, own, demand, next);
    if (product.prefetch) record(fetched_, target.queue.stream);
}

void ExpertFetcher::prefetch(const Target& target, const ExpertPrefetch& next) {
    Queue beside = target.queue;
    beside.stream = stream_.get();
    follow(beside.stream, fetched_);
    launch_copy(beside, kPrefetchBlocks, next.fetch, ExpertFetch::kPrefetch, {});
    record(prefetched_, beside.stream);
    prefetching_ = true;
}

void ExpertFetcher::wait_for_prefetch(const Queue& queue) {
    if (std::exchange(prefetching_, false)) follow(queue.stream, prefetched_);
}

}  // namespace pydflash::cuda
