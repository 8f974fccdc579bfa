// The ring in shared memory through which attention's producers hand keys and values to its consumers.
#pragma once

#include "kernels/cuda/copy.cuh"
#include "kernels/cuda/pass/attention_args.cuh"

namespace pydflash::cuda::attention {

// An mbarrier, by its address in shared memory. Turing has none, so there a counter stands in for it.
class StageBarrier {
public:
    static constexpr int kBytes = 8;

    __device__ __forceinline__ explicit StageBarrier(uint32_t address) : address_(address) {}

#if __CUDA_ARCH__ >= 800
    __device__ __forceinline__ void init(int arrivals) const {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address_), "r"(arrivals) : "memory");
    }

    __device__ __forceinline__ void arrive() const {
        asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address_)
                     : "memory");
    }

    // Arrives once the copies that this thread has started have landed.
    __device__ __forceinline__ void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address_) : "memory");
    }

    __device__ __forceinline__ bool has_passed(int parity) const {
#if __CUDA_ARCH__ >= 900
#define PYDFLASH_WAIT "try_wait"
#else
#define PYDFLASH_WAIT "test_wait"
#endif
        uint32_t passed;
        asm volatile("{ .reg .pred p; mbarrier." PYDFLASH_WAIT
                     ".parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                     : "=r"(passed)
                     : "r"(address_), "r"(parity)
                     : "memory");
        return passed;
    }
#else
    // The arrivals are a power of two. Together they add 2^31 to the first word, by steps of the second.
    __device__ __forceinline__ void init(int arrivals) const {
        words()[0] = 0, words()[1] = (1u << 31) / arrivals;
    }
    __device__ __forceinline__ void arrive() const { __threadfence_block(), atomicAdd(words(), words()[1]); }
    __device__ __forceinline__ void arrive_after_copies() const { arrive(); }

    __device__ __forceinline__ bool has_passed(int parity) const {
        const bool passed = *static_cast<volatile uint32_t*>(words()) >> 31 != parity;
        __threadfence_block();
        return passed;
    }

    __device__ __forceinline__ uint32_t* words() const {
        return static_cast<uint32_t*>(__cvta_shared_to_generic(address_));
    }
#endif

    __device__ __forceinline__ void wait(int parity) const {
        while (!has_passed(parity)) {
            if (!kHopper) __nanosleep(20);
        }
    }

private:
    uint32_t address_;
};

constexpr int kMaxRingStages = 8, kRingBarrierBytes = 2 * kMaxRingStages * StageBarrier::kBytes;

// One warp's place in the ring. A tile's units of keys come first, and then its units of values.
template <class S>
class Ring {
public:
    // Shared memory holds the stages, then `own_bytes` for the kernel, the barriers, and any staged blocks.
    // All threads of the block construct the ring together.
    __device__ __forceinline__ Ring(const Args& args, uint8_t* memory, int own_bytes)
        : stages_(args.stages), memory_(memory), barriers_(unit(stages_) + own_bytes) {
        if (threadIdx.x < stages_) {
            filled(threadIdx.x).init(S::kProducers * (args.fetch == Fetch::kCopied ? 32 : 1));
            emptied(threadIdx.x).init(S::kConsumers);
        }
        __syncthreads();
    }

    __device__ __forceinline__ uint8_t* unit(int stage) const { return memory_ + stage * S::kUnitBytes; }
    __device__ __forceinline__ uint8_t* own_memory() const { return unit(stages_); }
    __device__ __forceinline__ uint8_t* staging_memory() const { return barriers_ + kRingBarrierBytes; }

    // A producer waits for the next stage, fills it, and publishes it in one of two ways.
    __device__ __forceinline__ int next_empty() { return emptied(stage_).wait(parity_ ^ 1), advance(); }
    __device__ __forceinline__ void publish_copies(int stage) const { filled(stage).arrive_after_copies(); }
    __device__ __forceinline__ void publish_stores(int stage) const { arrive_once(filled(stage)); }

    // A consumer waits for the next stage, reads it, and releases it.
    __device__ __forceinline__ int next_full() { return filled(stage_).wait(parity_), advance(); }
    __device__ __forceinline__ void release(int stage) const { arrive_once(emptied(stage)); }

    // Like next_full(), but only once a sum that is never negative has been computed. That keeps the
    // assembler from putting the work behind that sum any later.
    __device__ __forceinline__ int next_full_after(float sum) {
        return filled(stage_).wait(parity_ ^ (sum < 0)), advance();
    }

private:
    __device__ __forceinline__ StageBarrier filled(int stage) const {
        return StageBarrier(shared_address(barriers_) + stage * StageBarrier::kBytes);
    }

    __device__ __forceinline__ StageBarrier emptied(int stage) const {
        return filled(kMaxRingStages + stage);
    }

    __device__ __forceinline__ static void arrive_once(StageBarrier barrier) {
        __syncwarp();
        if (lane_id() == 0) barrier.arrive();
    }

    __device__ __forceinline__ int advance() {
        const int stage = stage_;
        if (++stage_ == stages_) stage_ = 0, parity_ ^= 1;
        return stage;
    }

    const int stages_;
    uint8_t *const memory_, *const barriers_;
    int stage_ = 0, parity_ = 0;
};

}  // namespace pydflash::cuda::attention
