// Sorts a pass's vectors by expert, for the grouped GEMM.
#include "kernels/cuda/pass/experts.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = 1024;

// The sum of `value` over the warp's lanes up to this one.
__device__ int sum_up_to_lane(int value) {
    for (int step = 1; step < 32; step *= 2) {
        const int lower = __shfl_up_sync(kAllLanes, value, step);
        value += lane_id() >= step ? lower : 0;
    }
    return value;
}

// A counting sort by one block. The order among an expert's vectors is left to chance, since no result
// depends on it.
__global__ void __launch_bounds__(kThreads)
    sort_choices(const Batch* batch, int most_rows, const Choices choices, const SortedChoices sorted) {
    extern __shared__ int counters[];  // each expert's vectors, and then where its next one goes
    const int vectors = min(batch->rows.size, most_rows) * choices.used;
    for (int expert = threadIdx.x; expert < choices.experts; expert += kThreads) counters[expert] = 0;
    pdl_wait_and_trigger();
    __syncthreads();
#pragma unroll 4
    for (int vector = threadIdx.x; vector < vectors; vector += kThreads)
        atomicAdd(&counters[choices.expert(vector)], 1);
    __syncthreads();

    if (warp_id() == 0) {
        int placed = 0, tiles = 0;
        for (int first = 0; first < choices.experts; first += 32) {
            const int expert = first + lane_id(), count = expert < choices.experts ? counters[expert] : 0;
            const int own_tiles = ceil_div(count, kGemmVectors);
            const int end = placed + sum_up_to_lane(count), end_tile = tiles + sum_up_to_lane(own_tiles);
            if (expert < choices.experts) counters[expert] = end - count;
            for (int i = 0, done = 0; i < own_tiles; i++, done += kGemmVectors)
                sorted.tiles[end_tile - own_tiles + i] = {choices.place(expert), end - count + done,
                                                          min(kGemmVectors, count - done)};
            placed = __shfl_sync(kAllLanes, end, 31);
            tiles = __shfl_sync(kAllLanes, end_tile, 31);
        }
        if (lane_id() == 0) *sorted.tile_count = tiles;
    }
    __syncthreads();
#pragma unroll 4
    for (int vector = threadIdx.x; vector < vectors; vector += kThreads)
        sorted.vectors[atomicAdd(&counters[choices.expert(vector)], 1)] = vector;
}

}  // namespace

void launch_sort_choices(const Target& target, const Choices& choices, const SortedChoices& sorted) {
    target.queue.launch(sort_choices, 1, kThreads, sizeof(int) * choices.experts, target.batch, target.rows,
                        choices, sorted);
}

}  // namespace pydflash::cuda
