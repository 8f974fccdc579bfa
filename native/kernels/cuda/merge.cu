// From the parts' lists to one list a row, directly or through the screen's exact second look.
#include "kernels/cuda/dot.cuh"
#include "kernels/cuda/launchers.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = kMaxParts;

__device__ __forceinline__ int count_above(const Key* keys, int count, Key key) {
    int above = 0;
#pragma unroll 8
    for (int i = 0; i < count; i++) above += keys[i] > key;
    return above;
}

// Puts the best k keys of `parts` sorted lists, `stride` keys apart, in order. Only the k lists with the best
// heads can hold them, the i-th of those has at most k - i, and none is below the k-th head.
__device__ __forceinline__ void merge_lists(const Key* lists, int parts, int stride, int k, Key* best) {
    __shared__ Key keys[kMaxTopK * (kMaxTopK + 1) / 2];
    __shared__ int chosen[kMaxTopK], count;
    __shared__ Key leaders[kMaxTopK], bar;
    const int me = threadIdx.x;
    const Key head = me < parts ? lists[me * stride] : 0;
    if (me < k) chosen[me] = -1, best[me] = 0;
    if (me == 0) count = 0, bar = 1;

    // Few heads need ranking: most are below the best of each of k teams of lists.
    const int team = k == 1 ? 32 : parts >= 16 * k ? 16 : parts >= 8 * k ? 8 : 1;
    Key leader = head;
    for (int step = 1; step < team; step *= 2) leader = max(leader, __shfl_xor_sync(kAllLanes, leader, step));
    if (me % team == 0 && me / team < kMaxTopK) leaders[me / team] = leader;
    __syncthreads();
    if (k == 1) {
        const Key top = warp_max(lane_id() < kThreads / 32 ? leaders[lane_id()] : 0);
        if (me == 0) best[0] = top;
        return __syncthreads();
    }
    Key lowest = ~0ull;
#pragma unroll 8
    for (int i = 0; i < k; i++) lowest = min(lowest, leaders[i]);
    const bool ranked = head && head >= lowest;
    if (ranked) keys[atomicAdd(&count, 1)] = head;
    __syncthreads();
    if (ranked) {
        const int rank = count_above(keys, count, head);
        if (rank < k) chosen[rank] = me;
        if (rank == k - 1) bar = head;
    }
    __syncthreads();
    if (me == 0) count = 0;
    __syncthreads();
    for (int i = me; i < k * k; i += kThreads) {
        const int rank = i / k, place = i % k;
        if (rank + place >= k || chosen[rank] < 0) continue;
        const Key key = lists[chosen[rank] * stride + place];
        if (key >= bar) keys[atomicAdd(&count, 1)] = key;
    }
    __syncthreads();
    for (int i = me; i < count; i += kThreads) {
        const int rank = count_above(keys, count, keys[i]);
        if (rank < k) best[rank] = keys[i];
    }
    __syncthreads();
}

// The total of `parts` sums, `stride` apart, in every lane of the calling warp.
__device__ ExpSum merge_sums(const ExpSum* sums, int parts, int stride) {
    ExpSum total;
#pragma unroll 4
    for (int i = lane_id(); i < parts; i += 32) total.add(sums[i * stride]);
    return warp_sum(total);
}

__global__ void __launch_bounds__(kThreads) merge_row(const __grid_constant__ Pass pass) {
    __shared__ Key best[kMaxTopK];
    const TopK& args = pass.args;
    const int row = blockIdx.x, out = pass.first + row;
    take_turn();
    if (args.log_sums && warp_id() == kThreads / 32 - 1) {
        const ExpSum total = merge_sums(pass.sums + row * pass.parts, pass.parts, 1);
        if (lane_id() == 0) args.log_sums[out] = total.log();
    }
    merge_lists(pass.lists + row * pass.parts * pass.k, pass.parts, pass.k, pass.k, best);
    if (threadIdx.x >= args.k) return;
    args.ids.set(out * args.k + threadIdx.x, args.final_id(out, best[threadIdx.x]));
    if (args.values) args.values[out * args.k + threadIdx.x] = args.final_value(best[threadIdx.x]);
}

// A block takes the best of every gridDim.x-th part, and a warp scores each of them with the true head.
template <class D>
__global__ void __launch_bounds__(kThreads)
    rescore_group(const __grid_constant__ Pass pass, const Rows x, Key* lists, ExpSum* sums) {
    __shared__ Key rough[kMaxTopK], exact[kMaxTopK];
    const TopK& args = pass.args;
    const int group = blockIdx.x, groups = gridDim.x, row = blockIdx.y, k = pass.k;
    const int first = row * pass.parts + group, parts = ceil_div(pass.parts - group, groups);
    take_turn();
    merge_lists(pass.lists + first * k, parts, groups * k, k, rough);
    for (int i = warp_id(); i < k; i += kThreads / 32) {
        float product[1] = {};
        if (rough[i]) add_products<D, 1, 1>(args.head, key_id(rough[i]), x, row, lane_id(), 32, product);
        const float logit = warp_totals(product) * args.transform.multiplier;
        if (lane_id() == 0) exact[i] = rough[i] ? make_key(logit, key_id(rough[i])) : 0;
    }
    __syncthreads();
    const int out = row * groups + group, me = threadIdx.x;
    if (me < k) lists[out * k + (exact[me] ? count_above(exact, k, exact[me]) : me)] = exact[me];
    if (args.log_sums && warp_id() == 2) {
        ExpSum total = merge_sums(pass.sums + first, parts, groups);
        for (int i = 0; i < k && rough[i]; i++) total.remove(args.final_value(rough[i]) / args.temperature);
        for (int i = 0; i < k && exact[i]; i++) total.add(args.final_value(exact[i]) / args.temperature);
        if (lane_id() == 0) sums[out] = total;
    }
}

}  // namespace

Pass rescore(const Queue& queue, const Pass& pass, Key* lists, ExpSum* sums) {
    Pass next = pass;
    next.parts = std::min(pass.parts, kScreenGroups);
    next.lists = lists;
    next.sums = sums;
    const Rows x = Rows::floats(pass.x, pass.count, pass.padded_cols);
    with_decoder(pass.args.head.type, [&](auto decoder) {
        queue.launch(rescore_group<decltype(decoder)>, dim3(next.parts, pass.count), kThreads, 0, pass, x,
                     lists, sums);
    });
    return next;
}

void merge(const Queue& queue, const Pass& pass) {
    queue.launch(merge_row, pass.count, kThreads, 0, pass);
}

}  // namespace pydflash::cuda
