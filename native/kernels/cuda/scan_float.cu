// The scan without tensor cores: float32 heads, and rows of odd length or address.
#include "kernels/cuda/dot.cuh"
#include "kernels/cuda/fold.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kTokens = 4 * kWarps;

using Lists = BlockLists<kWarps, kTokens>;

template <class D>
__global__ void __launch_bounds__(32 * kWarps)
    scan(const Matrix matrix, const Rows x, const __grid_constant__ Pass pass) {
    extern __shared__ __align__(128) uint8_t shared[];
    pdl_wait_and_trigger();
    Lists lists(pass, shared, pass.width);
    for (int first = blockIdx.x * kTokens; first < matrix.rows; first += gridDim.x * kTokens) {
        for (int row = 0; row < pass.count; row += Lists::kBatch) {
            float sums[4 * Lists::kBatch] = {};
            add_products<D, 4, Lists::kBatch>(matrix, first + 4 * warp_id(), x, row, lane_id(), 32, sums);
            lists.logit_at(lane_id() / 4, 4 * warp_id() + lane_id() % 4) = warp_totals(sums);
            lists.fold_batch(row, {first + lane_id(), 0}, false);
        }
    }
    lists.publish();
}

}  // namespace

int scan_float(const Queue& queue, const Matrix& matrix, Pass pass) {
    pass.parts = std::min({ceil_div(matrix.rows, kTokens), 2 * queue.sms, kMaxParts});
    with_decoder(matrix.type, [&](auto decoder) {
        queue.launch(scan<decltype(decoder)>, pass.parts, 32 * kWarps, Lists::bytes(pass.width, pass.k),
                     matrix, pass.prepared(), pass);
    });
    return pass.parts;
}

}  // namespace pydflash::cuda
