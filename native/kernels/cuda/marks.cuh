// How the parts of a scan help each other to skip logits.
#pragma once

#include "kernels/cuda/launchers.cuh"

namespace pydflash::cuda {

// A row has k marks, and part p raises mark p % k to its own best value. So they are the values of k
// different tokens, and nothing below the lowest is among the best k. Marks may be read at any time: an old
// one only lets more through.
class Marks {
public:
    __device__ Marks(const Pass& pass, int row) : marks_(pass.marks + row * kMaxTopK), k_(pass.k) {}

    // By a whole block, before the scan.
    __device__ void clear() const {
        if (threadIdx.x < kMaxTopK) marks_[threadIdx.x] = threadIdx.x < k_ ? 0 : UINT32_MAX;
    }

    __device__ void raise(Key key) const { atomicMax(marks_ + blockIdx.x % k_, key >> 32); }

    // Below every key that has the lowest mark's value. 0 until all are set.
    __device__ __forceinline__ Key lowest() const {
        uint32_t lowest = UINT32_MAX;
#pragma unroll 1
        for (int first = 0; first < k_; first += 16) {
#pragma unroll
            for (int i = 0; i < 16; i += 4) {
                uint4 four;
                asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                             : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w)
                             : "l"(marks_ + first + i));
                lowest = min(min(lowest, min(four.x, four.y)), min(four.z, four.w));
            }
        }
        return static_cast<Key>(lowest) << 32;
    }

private:
    uint32_t* marks_;
    int k_;
};

}  // namespace pydflash::cuda
