#include "kernels/cuda/pass/expert_fetch.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = ExpertFetch::kStripes;
constexpr int kLoadsInFlight = 4;  // of each thread. PCIe needs many, since each takes microseconds

__global__ void __launch_bounds__(kThreads)
    place_experts(const Batch* batch, int most_rows, const Choices choices, const ExpertFetch fetch,
                  bool for_prompt) {
    extern __shared__ uint8_t chosen[];
    __shared__ uint64_t offers[kThreads];
    __shared__ int misses;
    const int vectors = min(batch->rows.size, most_rows) * choices.used;
    for (int expert = threadIdx.x; expert < fetch.experts; expert += kThreads) chosen[expert] = false;
    if (threadIdx.x == 0) misses = 0;
    pdl_wait_and_trigger();
    __syncthreads();
    for (int vector = threadIdx.x; vector < vectors; vector += kThreads)
        chosen[choices.expert(vector)] = true;
    __syncthreads();
    for (int expert = threadIdx.x; expert < fetch.experts; expert += kThreads) {
        if (fetch.is_missed(expert, chosen[expert], for_prompt))
            fetch.pool.missing[atomicAdd(&misses, 1)] = expert;
    }
    __syncthreads();
    if (threadIdx.x == 0) *fetch.pool.misses = misses;
    for (int placed = 0; placed < misses;) {
        const uint64_t own = offers[threadIdx.x] = fetch.offer(threadIdx.x, chosen);
        const int offered = __syncthreads_count(own != ExpertFetch::kNoOffer);
        int turn = placed;
        for (const uint64_t other : offers) turn += other < own;
        if (own != ExpertFetch::kNoOffer && turn < misses) fetch.accept(own, fetch.pool.missing[turn]);
        placed += offered;
        __syncthreads();
    }
}

// Each row of the grid copies one matrix of all missing experts, straight from host memory.
__global__ void __launch_bounds__(kThreads) copy_experts(const __grid_constant__ ExpertFetch fetch) {
    pdl_wait_and_trigger();
    const ExpertFetch::Part& part = fetch.parts[blockIdx.y];
    const size_t words = part.bytes / sizeof(uint4), all_words = words * *fetch.pool.misses;
    const size_t threads = static_cast<size_t>(gridDim.x) * kThreads;
    for (size_t first = blockIdx.x * kThreads + threadIdx.x; first < all_words;
         first += kLoadsInFlight * threads) {
        uint4 values[kLoadsInFlight];
        size_t targets[kLoadsInFlight];
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; i++) {
            const size_t index = first + i * threads;
            if (index >= all_words) break;
            const size_t expert = fetch.pool.missing[index / words], word = index % words;
            targets[i] = fetch.places()[expert] * words + word;
            values[i] = reinterpret_cast<const uint4*>(part.all)[expert * words + word];
        }
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; i++) {
            if (first + i * threads < all_words)
                reinterpret_cast<uint4*>(part.cached)[targets[i]] = values[i];
        }
    }
}

}  // namespace

void launch_expert_fetch(const Target& target, const Choices& choices, const ExpertFetch& fetch) {
    target.queue.launch(place_experts, 1, kThreads, fetch.experts, target.batch, target.rows, choices, fetch,
                        target.prompts != nullptr);
    target.queue.launch(copy_experts, dim3(ceil_div(target.queue.sms, fetch.part_count), fetch.part_count),
                        kThreads, 0, fetch);
}

}  // namespace pydflash::cuda
