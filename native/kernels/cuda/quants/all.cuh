// The list of weight types that the matmul takes on tensor cores.
#pragma once

#include "kernels/cuda/quants/codebooks.cuh"
#include "kernels/cuda/quants/floats.cuh"
#include "kernels/cuda/quants/k_quants.cuh"
#include "kernels/cuda/quants/levels.cuh"
#include "kernels/cuda/quants/linear.cuh"
#include "kernels/cuda/quants/ternary.cuh"

namespace pydflash::cuda {

// Calls f with the decoder of `type`, if it has one.
#pragma nv_exec_check_disable
template <class F>
__host__ __device__ __forceinline__ void with_matmul_decoder(ggml_type type, F&& f) {
    switch (type) {
        case GGML_TYPE_Q4_K: return f(Q4_K{});
        case GGML_TYPE_Q6_K: return f(Q6_K{});
        case GGML_TYPE_Q8_0: return f(Q8_0{});
        case GGML_TYPE_Q5_K: return f(Q5_K{});
        case GGML_TYPE_Q4_0: return f(Q4_0{});
        case GGML_TYPE_Q4_1: return f(Q4_1{});
        case GGML_TYPE_Q5_0: return f(Q5_0{});
        case GGML_TYPE_Q5_1: return f(Q5_1{});
        case GGML_TYPE_IQ4_NL: return f(IQ4_NL{});
        case GGML_TYPE_IQ4_XS: return f(IQ4_XS{});
        case GGML_TYPE_MXFP4: return f(MXFP4{});
        case GGML_TYPE_NVFP4: return f(NVFP4{});
        case GGML_TYPE_Q1_0: return f(Q1_0{});
        case GGML_TYPE_Q2_0: return f(Q2_0{});
        case GGML_TYPE_Q2_K: return f(Q2_K{});
        case GGML_TYPE_Q3_K: return f(Q3_K{});
        case GGML_TYPE_TQ1_0: return f(TQ1_0{});
        case GGML_TYPE_TQ2_0: return f(TQ2_0{});
        case GGML_TYPE_IQ1_S: return f(IQ1_S{});
        case GGML_TYPE_IQ1_M: return f(IQ1_M{});
        case GGML_TYPE_IQ2_XXS: return f(IQ2_XXS{});
        case GGML_TYPE_IQ2_XS: return f(IQ2_XS{});
        case GGML_TYPE_IQ2_S: return f(IQ2_S{});
        case GGML_TYPE_IQ3_XXS: return f(IQ3_XXS{});
        case GGML_TYPE_IQ3_S: return f(IQ3_S{});
        case GGML_TYPE_F8_E4M3: return f(F8_E4M3{});
        case GGML_TYPE_F16: return f(Dense<GGML_TYPE_F16>{});
        case GGML_TYPE_BF16: return f(Dense<GGML_TYPE_BF16>{});
        default: return;
    }
}

}  // namespace pydflash::cuda
