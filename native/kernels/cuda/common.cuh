// Launching, and the warp-level pieces that every kernel uses.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "kernels/kernels.h"

namespace pydflash::cuda {

constexpr unsigned kAllLanes = 0xffffffffu;

#if __CUDA_ARCH__ >= 900
constexpr bool kHopper = true;  // or newer
#else
constexpr bool kHopper = false;
#endif

inline void check(cudaError_t error, const std::string_view what) {
    if (error == cudaSuccess) return;
    cudaGetLastError();
    throw std::runtime_error("CUDA could not " + std::string(what) + ": " + cudaGetErrorString(error));
}

__host__ __device__ constexpr int ceil_div(int a, int b) {
    return (a + b - 1) / b;
}

// A device and the stream that its kernels go to.
struct Queue {
    cudaStream_t stream = nullptr;
    int sms = 0;
    int arch = 0;  // of the code that runs: 75, 80, 90, ...
    bool wgmma = false;
    int shared_per_block = 0;
    int shared_per_sm = 0;

    // If set, the per cent of an SM's L1 that every kernel takes as shared memory. Kernels that split it
    // differently cannot run side by side.
    int carveout = 0;

    void limit_shared_memory(int per_block, int per_sm) {
        shared_per_block = std::min(shared_per_block, per_block);
        shared_per_sm = std::min(shared_per_sm, per_sm);
    }

    template <class... Params, class... Args>
    void launch(void (*kernel)(Params...), dim3 grid, int threads, size_t shared, const Args&... args) const {
        launch_clusters(kernel, grid, 1, threads, shared, args...);
    }

    // `cluster` neighbours along x make a thread block cluster. More than one needs Hopper.
    template <class... Params, class... Args>
    void launch_clusters(void (*kernel)(Params...), dim3 grid, unsigned cluster, int threads, size_t shared,
                         const Args&... args) const {
        if (shared > 40 << 10) {
            cudaFuncAttributes attributes;
            check(cudaFuncGetAttributes(&attributes, kernel), "find a kernel");
            const int most = shared_per_block - static_cast<int>(attributes.sharedSizeBytes);
            check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
                  "raise a kernel's shared memory");
        }
        if (carveout) {
            check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, carveout),
                  "set a kernel's share of shared memory");
        }
        cudaLaunchAttribute options[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                          {cudaLaunchAttributeClusterDimension}};
        options[0].val.programmaticStreamSerializationAllowed = 1;
        options[1].val.clusterDim = {cluster, 1, 1};
        const cudaLaunchConfig_t config{grid,   dim3(threads), shared,
                                        stream, options,       arch < 90 ? 0u : cluster > 1 ? 2u : 1u};
        check(cudaLaunchKernelEx(&config, kernel, args...), "launch a kernel");
    }
};

// Programmatic dependent launch (PDL): from Hopper on, a kernel may start while the one before it still runs.
// Until it has waited, it may touch only weights. Every kernel waits before it ends, so the order is
// transitive.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ void pdl_wait_and_trigger() {
    pdl_wait();
    pdl_trigger();
}

__device__ __forceinline__ void prefetch(const void* address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ __forceinline__ int lane_id() {
    return threadIdx.x % 32;
}

__device__ __forceinline__ int warp_id() {
    return threadIdx.x / 32;
}

__device__ __forceinline__ float warp_sum(float x) {
    for (int step = 16; step; step /= 2) x += __shfl_xor_sync(kAllLanes, x, step);
    return x;
}

template <class T>
__device__ __forceinline__ T warp_max(T x) {
    for (int step = 16; step; step /= 2) x = max(x, __shfl_xor_sync(kAllLanes, x, step));
    return x;
}

#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ uint32_t warp_max(uint32_t x) {
    return __reduce_max_sync(kAllLanes, x);
}

__device__ __forceinline__ Key warp_max(Key key) {
    const uint32_t high = warp_max(static_cast<uint32_t>(key >> 32));
    return static_cast<Key>(high) << 32 | warp_max(static_cast<uint32_t>(key >> 32 == high ? key : 0));
}
#endif

__device__ __forceinline__ ExpSum warp_sum(ExpSum x) {
    const float top = warp_max(x.max);
    return {top, warp_sum(x.sum * __expf(x.max - top))};
}

// Barriers for a block's first kThreads threads, which leave its others to their own work.
template <int kThreads>
__device__ __forceinline__ void sync_first() {
    asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

template <int kThreads>
__device__ __forceinline__ bool all_of_first(bool mine) {
    uint32_t all;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.and.pred p, 1, %2, p; selp.u32 %0, 1, 0, p; }"
                 : "=r"(all)
                 : "r"(static_cast<uint32_t>(mine)), "n"(kThreads)
                 : "memory");
    return all;
}

// The sum and the largest of the block's values, in every thread.
__device__ __forceinline__ float2 block_sum_and_max(float sum, float largest) {
    __shared__ float2 partial[32];
    const float2 mine = {warp_sum(sum), warp_max(largest)};
    __syncthreads();
    if (lane_id() == 0) partial[warp_id()] = mine;
    __syncthreads();
    const float2 other = lane_id() < blockDim.x / 32 ? partial[lane_id()] : float2{0, -INFINITY};
    return {warp_sum(other.x), warp_max(other.y)};
}

template <class To, class From>
__device__ __forceinline__ To bits_as(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof(to));
    return to;
}

__device__ __forceinline__ float load_float(const uint8_t* row, ggml_type type, int i) {
    if (type == GGML_TYPE_F32) return reinterpret_cast<const float*>(row)[i];
    const uint16_t bits = reinterpret_cast<const uint16_t*>(row)[i];
    return type == GGML_TYPE_F16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(bits << 16);
}

__device__ __forceinline__ void store_float(uint8_t* row, ggml_type type, int i, float x) {
    if (type == GGML_TYPE_F32) {
        reinterpret_cast<float*>(row)[i] = x;
    } else if (type == GGML_TYPE_F16) {
        reinterpret_cast<half*>(row)[i] = __float2half(x);
    } else {
        reinterpret_cast<nv_bfloat16*>(row)[i] = __float2bfloat16(x);
    }
}

// Elements first..first + N of a row that starts on 16 bytes and has them all. Both are multiples of 8.
template <int N>
__device__ __forceinline__ void load_whole_run(const uint8_t* row, ggml_type type, int first, float* out) {
    if (type == GGML_TYPE_F32) {
#pragma unroll
        for (int i = 0; i < N; i += 4) {
            const float4 four = reinterpret_cast<const float4*>(row)[first / 4 + i / 4];
            memcpy(out + i, &four, sizeof(four));
        }
        return;
    }
    uint32_t pairs[N / 2];
#pragma unroll
    for (int i = 0; i < N; i += 8) {
        const uint4 eight = reinterpret_cast<const uint4*>(row)[first / 8 + i / 8];
        memcpy(pairs + i / 2, &eight, sizeof(eight));
    }
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
        const float2 pair = type == GGML_TYPE_F16 ? __half22float2(bits_as<half2>(pairs[i]))
                                                  : float2{__uint_as_float(pairs[i] << 16),
                                                           __uint_as_float(pairs[i] & 0xffff0000u)};
        out[2 * i] = pair.x;
        out[2 * i + 1] = pair.y;
    }
}

// The same for any row, with zeros past its end.
template <int N = 8>
__device__ __forceinline__ void load_run(const uint8_t* row, ggml_type type, int first, int cols,
                                         float* out) {
    if (first + N <= cols && reinterpret_cast<uintptr_t>(row) % 16 == 0) [[likely]]
        return load_whole_run<N>(row, type, first, out);
#pragma unroll
    for (int i = 0; i < N; i++) out[i] = first + i < cols ? load_float(row, type, first + i) : 0;
}

}  // namespace pydflash::cuda
