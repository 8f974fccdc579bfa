// What the attention kernels share: their arguments, the shape of a block, and how blocks share the tasks
// out.
#pragma once

#include "kernels/cuda/pass/attention.cuh"

namespace pydflash::cuda::attention {

#define PYDFLASH_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

constexpr int kTile = 64;  // keys in one step of the online softmax. Every span is a whole number of tiles.

// The keys or the values of a layer.
struct CacheSide {
    const uint8_t* data;
    uint32_t stride;  // between cells
    ggml_type type;
    int cols, head_bytes;
};

// How keys and values reach shared memory as float16.
enum class Fetch {
    kCopied,  // They are float16 already.
    kStaged,  // Quantised blocks are copied to shared memory, and decoded from there.
    kDirect,  // Any type is converted straight from L2, which is slower.
};

struct Args {
    AttentionLaunch launch;
    const Batch* batch;
    CacheSide sides[2];  // keys, then values
    Fetch fetch;
    int value_parts;
    int stages;  // in the ring
};

// A block's first warps are consumers, which take 16 queries each. The others are producers, which fetch keys
// and values into a ring in shared memory. A stage of the ring holds a unit: kUnitKeys keys, or their values.
template <bool kPromptOf, int kWidth, int kUnitKeysOf, int kConsumersOf, int kProducersOf, int kBlocksPerSmOf>
struct Shape {
    static constexpr bool kPrompt = kPromptOf;
    static constexpr int kConsumers = kConsumersOf, kProducers = kProducersOf;
    static constexpr int kThreads = 32 * (kConsumers + kProducers), kBlocksPerSm = kBlocksPerSmOf;

    // For want of registers, several blocks may share out a task's queries, or very wide values.
    static constexpr int kQueries = 16 * kConsumers;
    static constexpr int kQueryParts = (kPrompt ? kQueriesPerPromptTask : kQueriesPerTask) / kQueries;
    static constexpr int kKeyWidth = kWidth, kValueWidth = kWidth <= 256 ? kWidth : 128;

    // A unit is made of panels of 64 columns. A panel has a row of 128 bytes for each key, in the 128-byte
    // swizzle of wgmma.
    static constexpr int kUnitKeys = kUnitKeysOf, kUnits = kTile / kUnitKeys;
    static constexpr int kPanelBytes = 128 * kUnitKeys, kUnitBytes = kWidth / 64 * kPanelBytes;

    __host__ __device__ static constexpr int width(int side) { return side ? kValueWidth : kKeyWidth; }

    // Where the run of 8 columns from 8 * `run` on lies in a unit.
    __device__ __forceinline__ static int offset(unsigned row, unsigned run) {
        return run / 8 * kPanelBytes + 128 * row + 16 * ((run ^ row) % 8);
    }
};

// Tells the compiler that all lanes have the same value, so that it can take one of the warp's own registers.
template <class T>
__device__ __forceinline__ T uniform(T value) {
    return __shfl_sync(kAllLanes, value, 0);
}

// What a block works on at a time.
struct Item {
    AttentionTask task;
    unsigned key_head, value_part;

    __device__ __forceinline__ int first_tile() const { return task.begin & -kTile; }
};

// A launch does not know the number of tasks, so blocks loop over them. The longest tasks come first, and
// every second round deals them out backwards, which gives the blocks about equal work.
template <class S, class F>
__device__ __forceinline__ void for_each_item(const Args& args, F work) {
    const Batch& batch = *args.batch;
    const auto tasks = (S::kPrompt ? batch.prompt_tasks : batch.tasks)[args.launch.mask];
    const unsigned value_parts = S::kValueWidth < S::kKeyWidth ? args.value_parts : 1;
    const unsigned per_task = args.launch.key_heads * value_parts * S::kQueryParts;
    unsigned index = blockIdx.x, step = 2 * (gridDim.x - blockIdx.x) - 1;
#pragma unroll 1
    for (; index < tasks.size * per_task; index += step, step = 2 * gridDim.x - step) {
        const unsigned part = index % per_task / S::kQueryParts,
                       skipped = index % S::kQueryParts * S::kQueries;
        Item item{batch[tasks][index / per_task], part / value_parts, part % value_parts};
        item.task.first_query += skipped, item.task.queries -= skipped;
        if (S::kQueryParts == 1 || item.task.queries > 0) work(item);
    }
    if (blockIdx.x == 0) pdl_wait();  // even if there was no task
}

// Hopper's kernels. They launch nothing and give false for heads that they do not serve.
bool launch_with_wgmma(const Target& target, const AttentionLaunch& launch, bool prompt);

}  // namespace pydflash::cuda::attention
