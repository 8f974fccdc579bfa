// The arguments of the attention kernels, and how their blocks share the tasks out.
#pragma once

#include "kernels/cuda/pass/attention.cuh"

namespace pydflash::cuda::attention {

constexpr int kTile = 64;  // keys in one step of the online softmax. Every span is a whole number of tiles.

// The keys or the values of a layer.
struct CacheSide {
    const uint8_t* data;
    uint32_t stride;  // between cells
    ggml_type type;
    int cols, head_bytes;
    int part_bytes;  // between the parts of a head's values
    int raw_bytes;   // that a key takes in a raw stage; 0 unless it is quantised
};

struct Args {
    AttentionLaunch launch;
    const Batch* batch;
    CacheSide sides[2];   // keys, then values
    int value_parts = 1;  // very wide values are shared out among blocks, for want of registers
    int stages = 0;       // in the ring of float16 keys and values

    // A cache that is not all float16 first goes through a ring that each warp has to itself.
    int raw_stages = 0, raw_stage_bytes = 0;
};

// Tells the compiler that all lanes have the same value, so that it can take one of the warp's own registers.
template <class T>
__device__ __forceinline__ T uniform(T value) {
    return __shfl_sync(kAllLanes, value, 0);
}

// What a block works on at a time.
struct Item {
    const AttentionTask& task;
    unsigned key_head, value_part;
};

// A launch does not know the number of tasks, so blocks loop over them. The longest tasks come first, and
// every second round deals them out backwards, which gives the blocks about equal work.
template <bool kPrompt, bool kHasParts, class F>
__device__ __forceinline__ void for_each_item(const Args& args, F work) {
    const Batch& batch = *args.batch;
    const auto tasks = (kPrompt ? batch.prompt_tasks : batch.tasks)[args.launch.mask];
    const unsigned parts = kHasParts ? args.value_parts : 1, per_task = args.launch.key_heads * parts;
    unsigned index = blockIdx.x, step = 2 * (gridDim.x - blockIdx.x) - 1;
#pragma unroll 1
    for (; index < tasks.size * per_task; index += step, step = 2 * gridDim.x - step) {
        const unsigned rest = index % per_task;
        work(Item{batch[tasks][index / per_task], rest / parts, rest % parts});
    }
    if (blockIdx.x == 0) pdl_wait();  // even if there was no task
}

__device__ __forceinline__ int first_tile(const AttentionTask& task) {
    return task.begin & -kTile;
}

// Hopper's kernels. They launch nothing and give false for heads that they do not serve.
bool launch_with_wgmma(const Target& target, const AttentionLaunch& launch, bool prompt);

}  // namespace pydflash::cuda::attention
