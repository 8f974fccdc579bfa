// The best k of the many keys that a block's threads hold, in few dependent steps.
#pragma once

#include "kernels/cuda/common.cuh"

namespace pydflash::cuda {

// The threads form k teams, each marked with its best value. Nothing below the lowest mark is among the best
// k, which leaves about k ln k keys. These go into a queue, and each counts those above it.
class BlockBest {
public:
    static constexpr int kThreads = 512;

    __device__ explicit BlockBest(int k) : k_(k), team_(threadIdx.x % k) {
        if (threadIdx.x < kMaxTopK) {
            shared().best[threadIdx.x] = 0;
            shared().marks[threadIdx.x] = threadIdx.x < k ? 0 : UINT32_MAX;
        }
        if (threadIdx.x == 0) shared().queued = 0;
        __syncthreads();
    }

    // 0 where fewer keys than that were offered.
    __device__ Key operator[](int rank) const { return shared().best[rank]; }

    // `top` has the value of this thread's best key. each(bar, take) calls take() on its keys from `bar` up.
    template <class Each>
    __device__ __forceinline__ void offer(Key top, Each each) {
        Shared& s = shared();
        atomicMax(&s.marks[team_], static_cast<uint32_t>(top >> 32));
        __syncthreads();
        const uint32_t lowest = ~warp_max(~min(s.marks[lane_id()], s.marks[lane_id() + 32]));
        const Key kept = threadIdx.x < k_ ? s.best[threadIdx.x] : 0;
        const auto take = [&](Key key) {
            if (const int at = atomicAdd(&s.queued, 1) - seen_; at < kRoom) s.queue[at] = key;
        };
        // If the queue overflows, the best of those that did fit set a higher bar for another try.
        for (int count = kRoom + 1; count > kRoom;) {
            const Key bar = max(s.best[k_ - 1], max(static_cast<Key>(lowest) << 32, Key{1}));
            if (kept >= bar) take(kept);
            each(bar, take);
            __syncthreads();
            count = s.queued - seen_;
            seen_ += count;
            sort_queue(min(count, kRoom));
            __syncthreads();
        }
    }

private:
    static constexpr int kRoom = 512;

    struct Shared {
        Key best[kMaxTopK], queue[kRoom];
        uint32_t marks[kMaxTopK];
        int queued;  // ever
    };

    __device__ static Shared& shared() {
        __shared__ Shared one;
        return one;
    }

    // Eight threads share the counting for each key.
    __device__ __forceinline__ void sort_queue(int count) const {
        Shared& s = shared();
#pragma unroll 1
        for (int first = 4 * warp_id(); first < count; first += kThreads / 8) {
            const int mine = first + lane_id() / 8;
            const Key key = s.queue[min(mine, count - 1)];
            int above = 0;
#pragma unroll 4
            for (int i = lane_id() % 8; i < count; i += 8) above += s.queue[i] > key;
            for (int step = 4; step; step /= 2) above += __shfl_xor_sync(kAllLanes, above, step);
            if (lane_id() % 8 == 0 && mine < count && above < k_) s.best[above] = key;
        }
    }

    const int k_, team_;
    int seen_ = 0;
};

}  // namespace pydflash::cuda
