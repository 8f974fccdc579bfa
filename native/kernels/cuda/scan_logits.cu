// The scan over logits that the caller already has. Each block is a part of one row.
#include "kernels/cuda/row_scan.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = BlockBest::kThreads;
constexpr int kBlocksPerSm = 2;

__global__ void __launch_bounds__(kThreads, kBlocksPerSm) scan(const __grid_constant__ Pass pass) {
    BlockBest best(pass.k);
    const Rows& base = pass.args.base;
    const int row = blockIdx.y, part = blockIdx.x, out = row * pass.parts + part;
    const uint8_t* logits = base.row(pass.first + row);
    pdl_wait_and_trigger();
    const ExpSum sum =
        scan_row(best, pass, row, logits, base.type, {part * kThreads, 1, pass.parts * kThreads});
    if (threadIdx.x < pass.k) pass.lists[out * pass.k + threadIdx.x] = best[threadIdx.x];
    if (threadIdx.x == 0) pass.sums[out] = sum;
}

}  // namespace

int scan_logits(const Queue& queue, Pass pass) {
    const int room = std::clamp(kBlocksPerSm * queue.sms / pass.count, 1, kMaxParts);
    pass.parts = std::min(ceil_div(pass.args.vocab, kThreads * kRun), room);
    queue.launch(scan, dim3(pass.parts, pass.count), kThreads, 0, pass);
    return pass.parts;
}

}  // namespace pydflash::cuda
