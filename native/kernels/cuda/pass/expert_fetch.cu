#include "kernels/cuda/pass/expert_fetch.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 4;  // of each thread. PCIe needs many, since each takes microseconds

__global__ void __launch_bounds__(kThreads)
    place_experts(const Batch* batch, int most_rows, const Choices choices, const ExpertFetch fetch,
                  bool for_prompt) {
    extern __shared__ uint8_t chosen[];
    const int vectors = min(batch->rows.size, most_rows) * choices.used;
    for (int expert = threadIdx.x; expert < fetch.experts; expert += kThreads)
        chosen[expert] = ExpertFetch::kNotChosen;
    pdl_wait_and_trigger();
    __syncthreads();
    for (int vector = threadIdx.x; vector < vectors; vector += kThreads)
        chosen[choices.expert(vector)] = ExpertFetch::kCached;
    __syncthreads();
    bool missing = false;
    for (int expert = threadIdx.x; expert < fetch.experts; expert += kThreads) {
        if (!chosen[expert] || fetch.note_choice(expert, for_prompt)) continue;
        chosen[expert] = ExpertFetch::kMissing;
        missing = true;
    }
    const bool any_missing = __syncthreads_or(missing);
    if (threadIdx.x != 0) return;
    if (any_missing) {
        fetch.place_misses(chosen, for_prompt);
    } else {
        fetch.pool.counters->misses = 0;
    }
}

// Each row of the grid copies one matrix of all missing experts, straight from host memory.
__global__ void __launch_bounds__(kThreads) copy_experts(const __grid_constant__ ExpertFetch fetch) {
    pdl_wait_and_trigger();
    const ExpertFetch::Part& part = fetch.parts[blockIdx.y];
    const size_t words = part.bytes / sizeof(uint4), all_words = words * fetch.pool.counters->misses;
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
