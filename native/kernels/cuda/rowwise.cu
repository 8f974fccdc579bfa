// The small steps between scans, a block a row.
#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/launchers.cuh"

namespace pydflash::cuda {
namespace {

struct BlockTeam {
    int first, step;

    __device__ float sum(float x) const { return block_sum_and_max(x, 0).x; }
    __device__ float load(const uint8_t* row, ggml_type type, int i) const {
        return load_float(row, type, i);
    }
};

__global__ void __launch_bounds__(1024) activate_rows(const __grid_constant__ Activation args) {
    pdl_wait_and_trigger();
    args.apply(blockIdx.x, BlockTeam{static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x)});
}

template <bool kAnyType>
__global__ void gather_rows(const __grid_constant__ Gather args) {
    pdl_wait_and_trigger();
    gather_row<kAnyType>(args, blockIdx.x);
}

__global__ void take_ints(const Take args) {
    pdl_wait_and_trigger();
    for (int i = threadIdx.x; i < args.count; i += blockDim.x) args.apply(i);
}

int threads_for(int items, int most) {
    return std::min(ceil_div(items, 32) * 32, most);
}

}  // namespace

void activate(const Queue& queue, const Activation& args) {
    queue.launch(activate_rows, args.out.count, threads_for(args.out.cols, 1024), 0, args);
}

void gather(const Queue& queue, const Gather& args) {
    queue.launch(has_own_kernels(args.table.type) ? gather_rows<false> : gather_rows<true>, args.out.count,
                 threads_for(piece_count(args.table.cols), 256), 0, args);
}

void take(const Queue& queue, const Take& args) {
    queue.launch(take_ints, 1, threads_for(args.count, 1024), 0, args);
}

}  // namespace pydflash::cuda
