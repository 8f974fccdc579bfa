// The best k keys so far, in one warp's registers.
#pragma once

#include "kernels/cuda/common.cuh"

namespace pydflash::cuda {

// Lane i holds ranks i and i + 32.
class WarpList {
public:
    __device__ explicit WarpList(int k) : k_(k) {}

    __device__ void load(const Key* from) {
        if (lane_id() < k_) low_ = from[lane_id()];
        if (lane_id() + 32 < k_) high_ = from[lane_id() + 32];
    }

    __device__ void store(Key* to) const {
        if (lane_id() < k_) to[lane_id()] = low_;
        if (lane_id() + 32 < k_) to[lane_id() + 32] = high_;
    }

    __device__ Key best_in_first_lane() const { return low_; }
    __device__ Key last() const { return __shfl_sync(kAllLanes, k_ > 32 ? high_ : low_, k_ - 1); }

    // Each lane's best goes in first. That lifts the bar at once, so that few of the others pass it.
    template <int N>
    __device__ void offer(Key (&keys)[N]) {
        while (true) {
            Key best = 0;
#pragma unroll
            for (int i = 0; i < N; i++) best = max(best, keys[i]);
            unsigned passing = __ballot_sync(kAllLanes, best > last());
            if (!passing) return;
            if (k_ == 1) return insert(warp_max(best));
            if (k_ <= 32 && __popc(passing) > 5) {
                insert_all(best);
            } else {
                for (; passing; passing &= passing - 1)
                    insert(__shfl_sync(kAllLanes, best, __ffs(passing) - 1));
            }
#pragma unroll
            for (int i = 0; i < N; i++) keys[i] = keys[i] == best ? 0 : keys[i];
        }
    }

private:
    __device__ void insert(Key key) {
        if (k_ > 32) {
            const Key above = __shfl_sync(kAllLanes, lane_id() == 31 ? low_ : high_, lane_id() + 31);
            high_ = max(high_, min(key, above));
        }
        const Key above = __shfl_up_sync(kAllLanes, low_, 1);
        low_ = max(low_, lane_id() ? min(key, above) : key);
    }

    // A bitonic sort puts every lane's key in rising order, and a bitonic merge joins them to the falling
    // list.
    __device__ void insert_all(Key key) {
        const auto trade = [](Key mine, int step, bool rising) {
            const Key other = __shfl_xor_sync(kAllLanes, mine, step);
            return (other > mine) == (static_cast<bool>(lane_id() & step) == rising) ? other : mine;
        };
#pragma unroll
        for (int level = 1; level <= 5; level++) {
#pragma unroll
            for (int bit = level - 1; bit >= 0; bit--) key = trade(key, 1 << bit, !(lane_id() >> level & 1));
        }
        low_ = max(low_, key);
#pragma unroll
        for (int bit = 4; bit >= 0; bit--) low_ = trade(low_, 1 << bit, false);
    }

    int k_;
    Key low_ = 0, high_ = 0;
};

}  // namespace pydflash::cuda
