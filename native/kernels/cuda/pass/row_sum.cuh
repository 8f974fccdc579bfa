// The sum of a value from each thread of a block, or of a thread block cluster.
#pragma once

#include "kernels/cuda/copy.cuh"

namespace pydflash::cuda {

// Warps write their sums to every block with st.async, which needs no fence. A kernel can take two sums.
class RowSum {
public:
    static int most_blocks(const Queue& queue) { return queue.arch >= 90 && queue.arch < 120 ? 8 : 1; }

    // By all threads of the cluster.
    __device__ __forceinline__ explicit RowSum(int blocks) : blocks_(blocks) {
        __shared__ Slots slots[2];
        slots_ = slots;
#if __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200
        if (blocks == 1) return;
        if (threadIdx.x < 2) {
            Mbarrier& barrier = slots[threadIdx.x].barrier;
            barrier.init(1), barrier.expect(sizeof(float) * warps()), barrier.arrive();
        }
        asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
    }

    __device__ __forceinline__ float operator()(float value) {
        Slots& own = *slots_++;
        value = warp_sum(value);
        if (blocks_ == 1) {
            if (lane_id() == 0) own.sums[warp_id()] = value;
            __syncthreads();
        } else {
            send(own, value);
            own.barrier.wait(0);
        }
        return warp_sum(lane_id() < warps() ? own.sums[lane_id()] : 0);
    }

private:
    struct Slots {
        Mbarrier barrier;
        float sums[32];
    };

    __device__ __forceinline__ int warps() const { return blocks_ * blockDim.x / 32; }

    // Lane i writes to block i. The cluster is the grid's whole width.
    __device__ __forceinline__ void send(Slots& own, float value) const {
#if __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200
        if (lane_id() >= blocks_) return;
        asm volatile(
            "{ .reg .b32 sum, barrier; mapa.shared::cluster.u32 sum, %0, %2; "
            "mapa.shared::cluster.u32 barrier, %1, %2; "
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [sum], %3, [barrier]; }" ::"r"(
                shared_address(own.sums + blockIdx.x * blockDim.x / 32 + warp_id())),
            "r"(shared_address(&own.barrier)), "r"(lane_id()), "r"(__float_as_uint(value))
            : "memory");
#endif
    }

    const int blocks_;
    Slots* slots_;
};

}  // namespace pydflash::cuda
