// The scan over logits that the caller already has. Each warp is a part.
#include "kernels/cuda/fold.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kEach = 8;  // logits that a lane takes at once
constexpr int kSpan = 32 * kEach;

__global__ void __launch_bounds__(32 * kWarps, 8) scan(const __grid_constant__ Pass pass) {
    take_turn();
    const Rows& base = pass.args.base;
    const int row = blockIdx.y, part = blockIdx.x * kWarps + warp_id();
    const uint8_t* from = base.row(pass.first + row);
    const auto fetch = [&](int span, float (&out)[kEach]) {
        load_run(from, base.type, span * kSpan + lane_id() * kEach, pass.args.vocab, out);
    };

    WarpList list(pass.k);
    ExpSum sum;
    float logits[kEach], next[kEach];
    fetch(part, next);
    for (int span = part; span * kSpan < pass.args.vocab; span += pass.parts) {
        memcpy(logits, next, sizeof(next));
        if ((span + pass.parts) * kSpan < pass.args.vocab) fetch(span + pass.parts, next);
        Key keys[kEach];
        const float bar = fmaxf(-INFINITY, key_value(list.last()));
        if (rank(pass, row, logits, {span * kSpan + lane_id() * kEach, 1}, bar, sum, keys)) list.offer(keys);
    }
    list.store(pass.lists + (row * pass.parts + part) * pass.k);
    if (lane_id() == 0) pass.sums[row * pass.parts + part] = sum;
}

}  // namespace

int scan_logits(const Queue& queue, Pass pass) {
    // A few rows leave room for the kernels that follow to start beside this one.
    const int wanted = std::min({ceil_div(pass.args.vocab, kSpan),
                                 ceil_div((pass.count <= 16 ? 12 : 24) * queue.sms, pass.count), kMaxParts});
    pass.parts = ceil_div(wanted, kWarps) * kWarps;
    queue.launch(scan, dim3(pass.parts / kWarps, pass.count), 32 * kWarps, 0, pass);
    return pass.parts;
}

}  // namespace pydflash::cuda
