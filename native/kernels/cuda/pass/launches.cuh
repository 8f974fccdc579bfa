// What each kind of launch offers the executor.
//
// A launch is made for a number of `rows`, and serves any batch with no more. The batch reaches the device
// before the first kernel starts, so kernels may read it, like weights, before their PDL wait.
#pragma once

#include "kernels/cuda/common.cuh"

namespace pydflash::cuda {

struct Eight {
    float v[8];
};

struct Target {
    const Queue& queue;
    const Batch* batch;  // on the device
    int rows;

    // The batch on the host, if it has prompts. Such a pass is launched anew each time, and so can fit its
    // grids to the batch. All others are CUDA graphs.
    const Batch* prompts = nullptr;

    int first_row = 0;  // only fused kernels can leave rows out
};

// `steps` is a copy on the device of all the fused kernels' steps, in order.
void launch_elementwise(const Target& target, const ElementwiseLaunch& launch, const Step* steps);

// The quicker way, which launches nothing and gives false if one of the fused kernels has no fast path.
bool launch_fast_elementwise(const Target& target, const ElementwiseLaunch& launch);

// For a round's rows. `layers` is on the device, and all are shaped like `shape`. Any number of `walks`
// works, and the true one is quickest.
void launch_delta_rule(const Target& target, const DeltaLaunch& shape, const DeltaLaunch* layer, int walks);
void launch_replay(const Target& target, const DeltaLaunch& shape, const DeltaLaunch* layers, int count);

void launch_prompt_delta_rule(const Target& target, const DeltaLaunch& layer);

// Whether a matmul must add up the parts of split-K itself.
inline bool adds_parts(const MatmulLaunch& product) {
    return product.segments[0].out.parts < product.split;
}

__device__ __forceinline__ void prefetch_l2(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// One value, with its partial sums added up.
__device__ __forceinline__ float read_value(const View& view, int row, int element) {
    const float* at = view.at(row, element);
    float sum = *at;
    for (int part = 1; part < view.parts; part++) sum += at[part * view.part_stride];
    return sum;
}

// The first chunk of a part of split-K.
__host__ __device__ constexpr int first_chunk(int chunks, int part, int split) {
    return chunks * part / split;
}

}  // namespace pydflash::cuda
