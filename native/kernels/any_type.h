// Decodes weights of any type that ggml can multiply by, for kernels that need no decoder of their own for
// each. It compiles for CUDA devices, and as plain C++, which is how it is tested.
#pragma once

#include "kernels/any_type/codebook.h"
#include "kernels/any_type/linear.h"

namespace pydflash {

constexpr bool decodes(ggml_type type) {
    switch (type) {
        case GGML_TYPE_F32:
        case GGML_TYPE_F16:
        case GGML_TYPE_BF16:
        case GGML_TYPE_F8_E4M3:
        case GGML_TYPE_Q1_0:
        case GGML_TYPE_Q2_0:
        case GGML_TYPE_Q4_0:
        case GGML_TYPE_Q4_1:
        case GGML_TYPE_Q5_0:
        case GGML_TYPE_Q5_1:
        case GGML_TYPE_Q8_0:
        case GGML_TYPE_Q2_K:
        case GGML_TYPE_Q3_K:
        case GGML_TYPE_Q4_K:
        case GGML_TYPE_Q5_K:
        case GGML_TYPE_Q6_K:
        case GGML_TYPE_TQ1_0:
        case GGML_TYPE_TQ2_0:
        case GGML_TYPE_IQ1_S:
        case GGML_TYPE_IQ1_M:
        case GGML_TYPE_IQ2_XXS:
        case GGML_TYPE_IQ2_XS:
        case GGML_TYPE_IQ2_S:
        case GGML_TYPE_IQ3_XXS:
        case GGML_TYPE_IQ3_S:
        case GGML_TYPE_IQ4_XS:
        case GGML_TYPE_IQ4_NL:
        case GGML_TYPE_MXFP4:
        case GGML_TYPE_NVFP4: return true;
        default: return false;
    }
}

namespace any_type {

template <class Block, unsigned kWeights>
PYDFLASH_DEVICE Run run_of(const uint8_t* row, unsigned first) {
    return decode(reinterpret_cast<const Block*>(row)[first / kWeights], first % kWeights);
}

PYDFLASH_DEVICE Run quantised_run(ggml_type type, const uint8_t* row, int first) {
    switch (type) {
        case GGML_TYPE_Q1_0: return run_of<block_q1_0, QK1_0>(row, first);
        case GGML_TYPE_Q2_0: return run_of<block_q2_0, QK2_0>(row, first);
        case GGML_TYPE_Q4_0: return run_of<block_q4_0, QK4_0>(row, first);
        case GGML_TYPE_Q4_1: return run_of<block_q4_1, QK4_1>(row, first);
        case GGML_TYPE_Q5_0: return run_of<block_q5_0, QK5_0>(row, first);
        case GGML_TYPE_Q5_1: return run_of<block_q5_1, QK5_1>(row, first);
        case GGML_TYPE_Q8_0: return run_of<block_q8_0, QK8_0>(row, first);
        case GGML_TYPE_Q2_K: return run_of<block_q2_K, QK_K>(row, first);
        case GGML_TYPE_Q3_K: return run_of<block_q3_K, QK_K>(row, first);
        case GGML_TYPE_Q4_K: return run_of<block_q4_K, QK_K>(row, first);
        case GGML_TYPE_Q5_K: return run_of<block_q5_K, QK_K>(row, first);
        case GGML_TYPE_Q6_K: return run_of<block_q6_K, QK_K>(row, first);
        case GGML_TYPE_TQ1_0: return run_of<block_tq1_0, QK_K>(row, first);
        case GGML_TYPE_TQ2_0: return run_of<block_tq2_0, QK_K>(row, first);
        case GGML_TYPE_IQ1_S: return run_of<block_iq1_s, QK_K>(row, first);
        case GGML_TYPE_IQ1_M: return run_of<block_iq1_m, QK_K>(row, first);
        case GGML_TYPE_IQ2_XXS: return run_of<block_iq2_xxs, QK_K>(row, first);
        case GGML_TYPE_IQ2_XS: return run_of<block_iq2_xs, QK_K>(row, first);
        case GGML_TYPE_IQ2_S: return run_of<block_iq2_s, QK_K>(row, first);
        case GGML_TYPE_IQ3_XXS: return run_of<block_iq3_xxs, QK_K>(row, first);
        case GGML_TYPE_IQ3_S: return run_of<block_iq3_s, QK_K>(row, first);
        case GGML_TYPE_IQ4_XS: return run_of<block_iq4_xs, QK_K>(row, first);
        case GGML_TYPE_IQ4_NL: return run_of<block_iq4_nl, QK4_NL>(row, first);
        case GGML_TYPE_MXFP4: return run_of<block_mxfp4, QK_MXFP4>(row, first);
        case GGML_TYPE_NVFP4: return run_of<block_nvfp4, QK_NVFP4>(row, first);
        default: return {0, NAN};
    }
}

}  // namespace any_type

// Weights first..first + 8 of a row as floats. `first` is a multiple of 8, and all 8 exist. The row need only
// be aligned as ggml's block struct is, or as one element of a dense type. A type that decodes() refuses
// gives NaN.
PYDFLASH_DEVICE void decode_eight(ggml_type type, const uint8_t* row, int first, float* out) {
    using namespace any_type;
    const auto fill = [&](auto weight) {
        for (int i = 0; i < 8; i++) out[i] = weight(i);
    };
    const auto sixteen_bits = [&](int i) { return reinterpret_cast<const uint16_t*>(row)[first + i]; };
    switch (type) {
        case GGML_TYPE_F32:
            return fill([&](int i) { return reinterpret_cast<const float*>(row)[first + i]; });
        case GGML_TYPE_F16: return fill([&](int i) { return half_from_bits(sixteen_bits(i)); });
        case GGML_TYPE_BF16: return fill([&](int i) { return float_from_bits(sixteen_bits(i) << 16); });
        case GGML_TYPE_F8_E4M3: return fill([&](int i) { return e4m3_from_bits(row[first + i]); });
        default:
            const Run run = quantised_run(type, row, first);
            fill([&](int i) { return run.scale * static_cast<int8_t>(run.codes >> 8 * i) + run.shift; });
    }
}

}  // namespace pydflash
