// From the parts' lists to one list a row.
#include "kernels/cuda/block_best.cuh"
#include "kernels/cuda/launchers.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = BlockBest::kThreads;
static_assert(kThreads >= kMaxParts);

// Offers `parts` sorted lists of k keys. The threads that share a list take its keys in turn.
__device__ __forceinline__ void offer_lists(BlockBest& best, const Key* lists, int parts, int k) {
    const int step = kThreads / parts, first = threadIdx.x / parts;
    const Key* list = lists + threadIdx.x % parts * k;
    const Key top = first < min(step, k) ? list[first] : 0;
    best.offer(top, [&](Key bar, auto take) {
        Key key = top;
        for (int next = first + step; key >= bar; next += step) {
            take(key);
            key = next < k ? list[next] : 0;
        }
    });
}

// The total of `parts` sums, in every lane of the calling warp.
__device__ ExpSum merge_sums(const ExpSum* sums, int parts) {
    ExpSum total;
#pragma unroll 4
    for (int i = lane_id(); i < parts; i += 32) total.add(sums[i]);
    return warp_sum(total);
}

__global__ void __launch_bounds__(kThreads) merge_row(const __grid_constant__ Pass pass) {
    BlockBest best(pass.k);
    const TopK& args = pass.args;
    const int row = blockIdx.x, out = pass.first + row;
    pdl_wait_and_trigger();
    if (args.log_sums && warp_id() == kThreads / 32 - 1) {
        const ExpSum total = merge_sums(pass.sums + row * pass.parts, pass.parts);
        if (lane_id() == 0) args.log_sums[out] = total.log();
    }
    offer_lists(best, pass.lists + row * pass.parts * pass.k, pass.parts, pass.k);
    if (threadIdx.x >= args.k) return;
    args.ids.set(out * args.k + threadIdx.x, args.final_id(out, best[threadIdx.x]));
    if (args.values) args.values[out * args.k + threadIdx.x] = args.final_value(best[threadIdx.x]);
}

}  // namespace

void merge(const Queue& queue, const Pass& pass) {
    queue.launch(merge_row, pass.count, kThreads, 0, pass);
}

}  // namespace pydflash::cuda
