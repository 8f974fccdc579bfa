// A matrix times a few rows, with the products written out.
#include "kernels/cuda/dot.cuh"
#include "kernels/cuda/launchers.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kRows = 4;

// A block splits the columns among its threads, so that even a small matrix has many loads in flight.
template <class D, int kInputs>
__global__ void __launch_bounds__(32 * kWarps)
    multiply(const Matrix matrix, const Rows x, float* out, const bool beside) {
    __shared__ float partial[kWarps][32];
    if (!beside) wait_for_previous_kernel();
    start_next_kernel();
    const int row = blockIdx.x * kRows, input = blockIdx.y * kInputs;
    float sums[kRows * kInputs] = {};
    add_products<D, kRows, kInputs>(matrix, row, x, input, threadIdx.x, 32 * kWarps, sums);
    partial[warp_id()][lane_id()] = warp_totals(sums);
    __syncthreads();
    const int i = row + threadIdx.x % kRows, j = input + threadIdx.x / kRows;
    if (threadIdx.x < kRows * kInputs && i < matrix.rows && j < x.count) {
        float total = 0;
        for (int warp = 0; warp < kWarps; warp++) total += partial[warp][threadIdx.x];
        out[static_cast<size_t>(j) * matrix.rows + i] = total;
    }
    // Whoever waits for this kernel must thereby wait for the one beside it too.
    if (beside && blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y) wait_for_previous_kernel();
}

}  // namespace

void project(const Queue& queue, const Matrix& matrix, const Rows& x, float* out, bool beside) {
    with_decoder(matrix.type, [&](auto decoder) {
        using D = decltype(decoder);
        const dim3 grid(ceil_div(matrix.rows, kRows), ceil_div(x.count, 8));
        queue.launch(x.count == 1 ? multiply<D, 1> : multiply<D, 8>, grid, 32 * kWarps, 0, matrix, x, out, beside);
    });
}

}  // namespace pydflash::cuda
