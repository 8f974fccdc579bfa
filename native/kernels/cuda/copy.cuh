// Copies from global to shared memory that run while a thread works on.
#pragma once

#include <cuda.h>

#include "kernels/cuda/common.cuh"

// Where bulk copies go. Naming the cluster's shared memory costs about 3.5 GB of device memory on sm_120, but
// toolkits before 12.8 know no other destination.
#if CUDART_VERSION >= 12080
#define PYDFLASH_BULK_DESTINATION "shared::cta"
#else
#define PYDFLASH_BULK_DESTINATION "shared::cluster"
#endif

namespace pydflash::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* p) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(p));
}

// Both copy the first `bytes` of 16, and fill the rest with zeros. This one touches no other byte of `from`.
__device__ __forceinline__ void copy_now(uint8_t* to, const uint8_t* from, int bytes) {
    *reinterpret_cast<uint4*>(to) = bytes == 16 ? *reinterpret_cast<const uint4*>(from) : uint4{};
#pragma unroll 1
    for (int i = 0; i < bytes % 16; i++) to[i] = from[i];
}

__device__ __forceinline__ void copy_async(uint8_t* to, const uint8_t* from, int bytes) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes)
                 : "memory");
#else
    copy_now(to, from, bytes);
#endif
}

// These two take no branch for their condition.
__device__ __forceinline__ void copy_async_if(bool wanted, uint8_t* to, const uint8_t* from) {
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::256B [%0], [%1], 16; }" ::"r"(
            shared_address(to)),
        "l"(from), "r"(int{wanted})
        : "memory");
#else
    if (wanted) copy_now(to, from, 16);
#endif
}

__device__ __forceinline__ void copy_word_async(float* to, const uint8_t* from, bool wanted = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(int{wanted})
                 : "memory");
#else
    if (wanted) *to = *reinterpret_cast<const float*>(from);
#endif
}

__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

constexpr int kMaxStages = 4;

// Waits until at most `groups` of this thread's committed groups are under way.
template <int kMost = kMaxStages - 1>
__device__ __forceinline__ void wait_for_copies(int groups) {
#if __CUDA_ARCH__ >= 800
    if constexpr (kMost > 0) {
        if (groups < kMost) return wait_for_copies<kMost - 1>(groups);
    }
    asm volatile("cp.async.wait_group %0;" ::"n"(kMost) : "memory");
#endif
}

#if __CUDA_ARCH__ >= 900
// True in one lane of the warp.
__device__ __forceinline__ bool elected() {
    uint32_t chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
    return chosen;
}

// TMA and wgmma reach shared memory by another way than loads and stores do, and an mbarrier does not order
// the two. So this comes between a thread's stores and wgmma's reads, and between its loads and TMA's next
// copy.
__device__ __forceinline__ void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
#endif

// How L2 treats a matrix that TMA reads. A streamed one is fetched in smaller pieces and evicted first, so
// that the small arrays of the kernels around it stay.
enum class Caching { kNormal, kStreamed };

// Tells when copies by Hopper's TMA have landed. They take no load instructions, which would queue in
// front of the decoders' own. Whoever copies calls expect() first, and arrive() last.
struct Mbarrier {
    uint64_t state;

#if __CUDA_ARCH__ >= 900
    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(
                         shared_address(this)),
                     "r"(arrivals)
                     : "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    __device__ void expect(int bytes) {
        asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    __device__ void arrive_and_expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(bytes)
                     : "memory");
    }

    // Also waits for the copies that this thread has started with copy_async().
    __device__ void expect_own_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }

    __device__ void copy(uint8_t* to, const uint8_t* from, int bytes) {
        asm volatile("cp.async.bulk." PYDFLASH_BULK_DESTINATION
                     ".global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::"r"(shared_address(this)),
                     "r"(shared_address(to)), "l"(from), "r"(bytes)
                     : "memory");
    }

    // A normal copy takes no cache hint. The policy evict_normal is not L2's default: it also demotes lines.
    template <Caching kCaching>
    __device__ void copy(uint8_t* to, const CUtensorMap& map, int x, int y, int z) {
        if constexpr (kCaching == Caching::kNormal) {
            asm volatile("cp.async.bulk.tensor.3d." PYDFLASH_BULK_DESTINATION
                         ".global.mbarrier::complete_tx::bytes [%1], [%2, {%3, %4, %5}], [%0];" ::"r"(
                             shared_address(this)),
                         "r"(shared_address(to)), "l"(&map), "r"(x), "r"(y), "r"(z)
                         : "memory");
        } else {
            uint64_t policy;
            asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
            asm volatile("cp.async.bulk.tensor.3d." PYDFLASH_BULK_DESTINATION
                         ".global.mbarrier::complete_tx::bytes.L2::cache_hint "
                         "[%1], [%2, {%3, %4, %5}], [%0], %6;" ::"r"(shared_address(this)),
                         "r"(shared_address(to)), "l"(&map), "r"(x), "r"(y), "r"(z), "l"(policy)
                         : "memory");
        }
    }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    // Copies to the same place in both blocks of a cluster of two, and tells this barrier in each.
    __device__ void copy_to_pair(uint8_t* to, const uint8_t* from, int bytes) {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
            "[%1], [%2], %3, [%0], %4;" ::"r"(shared_address(this)),
            "r"(shared_address(to)), "l"(from), "r"(bytes), "h"(uint16_t{3})
            : "memory");
    }

    // Arrives at this barrier in a block of the cluster.
    __device__ void arrive_in_block(int rank) {
        asm volatile(
            "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; "
            "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(this)),
            "r"(rank)
            : "memory");
    }
#endif

    __device__ void wait(int parity) {
        uint32_t done;
        do {
            asm volatile(
                "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; "
                "}"
                : "=r"(done)
                : "r"(shared_address(this)), "r"(parity)
                : "memory");
        } while (!done);
    }
#else
    __device__ void init(int) {}
    __device__ void arrive() {}
    __device__ void expect_own_copies() {}
    __device__ void wait(int) {}
#endif
};

// Describes an array of 4-byte words with three axes, and the box of it that one copy takes.
inline CUtensorMap tensor_map(const void* data, const cuuint64_t (&sizes)[3], const cuuint64_t (&strides)[2],
                              const cuuint32_t (&box)[3], Caching caching) {
    static const auto encode = [] {
        const char* name = "cuTensorMapEncodeTiled";
        void* function;
#if CUDART_VERSION >= 12050
        check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), "find TMA");
#else
        check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), "find TMA");
#endif
        return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    CUtensorMap map;
    const cuuint32_t steps[3] = {1, 1, 1};
    const CUresult result =
        encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 3, const_cast<void*>(data), sizes, strides, box, steps,
               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
               caching == Caching::kStreamed ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                                             : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    check(static_cast<cudaError_t>(result), "describe a matrix to TMA");
    return map;
}

}  // namespace pydflash::cuda
