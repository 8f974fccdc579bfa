// The screen's second step: the best of its rough logits are scored with the true head.
#include "kernels/cuda/dot.cuh"
#include "kernels/cuda/row_scan.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = BlockBest::kThreads;

// A block takes the best k of every gridDim.x-th run of tokens, so a stretch of likely ones is shared out. A
// warp scores each.
template <class D>
__global__ void __launch_bounds__(kThreads, 2) rescore_part(const __grid_constant__ Pass pass, const Rows x) {
    __shared__ Key exact[kMaxTopK];
    BlockBest rough(pass.k);
    const TopK& args = pass.args;
    const int row = blockIdx.y, part = blockIdx.x, out = row * pass.parts + part, k = pass.k,
              me = threadIdx.x;
    pdl_wait_and_trigger();
    ExpSum sum =
        scan_row(rough, pass, row, pass.rough.row(row), pass.rough.type,
                 {part, pass.parts, pass.parts * kThreads}, pass.info[row].scale, pass.info[row].bias);

#pragma unroll 1
    for (int i = warp_id(); i < k; i += kThreads / 32) {
        float product[1] = {};
        if (rough[i]) add_products<D, 1, 1>(args.head, key_id(rough[i]), x, row, lane_id(), 32, product);
        const float logit = warp_totals(product) * args.transform.multiplier;
        if (lane_id() == 0) exact[i] = rough[i] ? make_key(logit, key_id(rough[i])) : 0;
    }
    __syncthreads();
    if (me < k) {
        int above = 0;
        for (int i = 0; i < k; i++) above += exact[i] > exact[me];
        pass.lists[out * k + (exact[me] ? above : me)] = exact[me];
    }
    if (args.log_sums && me == kThreads - 1) {
        for (int i = 0; i < k && rough[i]; i++) sum.remove(args.final_value(rough[i]) / args.temperature);
        for (int i = 0; i < k && exact[i]; i++) sum.add(args.final_value(exact[i]) / args.temperature);
        pass.sums[out] = sum;
    }
}

}  // namespace

int rescore(const Queue& queue, Pass pass) {
    pass.parts = kScreenParts;
    with_decoder(pass.args.head.type, [&](auto decoder) {
        queue.launch(rescore_part<decltype(decoder)>, dim3(pass.parts, pass.count), kThreads, 0, pass,
                     pass.prepared());
    });
    return pass.parts;
}

}  // namespace pydflash::cuda
