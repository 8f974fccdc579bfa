// Which matrices the product on tensor cores takes, and how a launch of it is shared out over a GPU.
#pragma once

#include "kernels/cuda/chunks.cuh"
#include "kernels/cuda/pass/k_quants.cuh"
#include "kernels/cuda/pass/launches.cuh"

namespace pydflash::cuda {

template <class D>
using ChunksOf = Chunks<D, kChunk / kSlab / D::kBlockSlabs * D::kBlockBytes>;

#pragma nv_exec_check_disable
template <class F>
__host__ __device__ __forceinline__ void with_product_decoder(ggml_type type, F&& f) {
    switch (type) {
        case GGML_TYPE_Q4_K: return f(ProductQ4_K{});
        case GGML_TYPE_Q6_K: return f(ProductQ6_K{});
        case GGML_TYPE_Q8_0: return f(Q8_0{});
        case GGML_TYPE_Q5_K: return f(ProductQ5_K{});
        case GGML_TYPE_Q4_0: return f(Q4_0{});
        case GGML_TYPE_Q4_1: return f(Q4_1{});
        case GGML_TYPE_Q5_0: return f(Q5_0{});
        case GGML_TYPE_Q5_1: return f(Q5_1{});
        case GGML_TYPE_IQ4_NL: return f(IQ4_NL{});
        case GGML_TYPE_IQ4_XS: return f(IQ4_XS{});
        case GGML_TYPE_MXFP4: return f(MXFP4{});
        case GGML_TYPE_F16: return f(Dense<GGML_TYPE_F16>{});
        case GGML_TYPE_BF16: return f(Dense<GGML_TYPE_BF16>{});
        default: return;
    }
}

// Nothing in a plan changes a product's arithmetic.
struct ProductPlan {
    static constexpr int kMaxFragments = 8, kBarrierBytes = 128;

    int fragments;  // of 8 vectors, which a block multiplies at once
    int sweeps;     // over the weights, each for that many vectors or for one group of an expert's
    int blocks;     // for each sweep and part of split-K
    int tiles;      // of 16 rows, in a block
    int warps, rounds;
    int warp_bytes, operand_stages, shared_bytes;

    int stages(int stage_bytes) const {
        return std::min(kMaxStages, (warp_bytes - kBarrierBytes) / stage_bytes);
    }
};

ProductPlan plan_product(const Queue& queue, const ProductLaunch& product, int split, int rows);

}  // namespace pydflash::cuda
