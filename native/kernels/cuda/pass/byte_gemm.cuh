// The kernels of kernels/weight_stream.h. They use the one integer product that all our GPUs' tensor cores
// have.
#pragma once

#include "kernels/cuda/mma.cuh"
#include "kernels/weight_stream.h"

namespace pydflash::cuda {

// One run of 8 inputs, in the order in which a warp's lanes take it: lane 4i + j has the words j and 4 + j of
// input i.
struct RoundedInputs {
    uint2 words[32];
    RunSums sums[8];
};

constexpr int kByteGemmThreads = 256;
constexpr int kByteGemmRows = 128, kByteGemmInputs = 64;  // of a thread block. A warp has 32 of each

__global__ void __launch_bounds__(kByteGemmThreads)
    round_inputs(const View x, int inputs, int runs, RoundedInputs* out) {
    pdl_wait_and_trigger();
    const int index = blockIdx.x * kByteGemmThreads + threadIdx.x, input = index / runs, run = index % runs;
    if (input >= inputs) return;
    float values[kRunColumns];
#pragma unroll
    for (int i = 0; i < kRunColumns; i++) values[i] = x.data[input * x.row_stride + run * kRunColumns + i];
    uint32_t words[8];
    RoundedInputs& own = out[input / 8 * runs + run];
    own.sums[input % 8] = round_run(values, words);
#pragma unroll
    for (int j = 0; j < 4; j++) own.words[input % 8 * 4 + j] = {words[j], words[4 + j]};
}

// Each warp reads its operands through L1. Lane 4g + t has the rows g, 8 + g, ... and the inputs 2t, 2t + 1,
// 8 + 2t, ...
template <int kGroups, bool kMinimums>
__global__ void __launch_bounds__(kByteGemmThreads, 2)
    byte_gemm(const DecodedRows weights, const RoundedInputs* rounded, int inputs, float* out,
              int64_t out_stride) {
    constexpr int kItem = DecodedRows::kTileRows, kRunWords = kItem * (8 + kGroups * (1 + kMinimums));
    pdl_wait_and_trigger();
    const int g = lane_id() / 4, t = lane_id() % 4;
    const int first_row = blockIdx.y * kByteGemmRows + warp_id() % 4 * 32;
    const int first_input = blockIdx.x * kByteGemmInputs + warp_id() / 4 * 32;
    if (first_row >= weights.rows || first_input >= inputs) return;

    // What lies past the end repeats the last, and its results are dropped.
    const uint32_t* rows[4];
    const RoundedInputs* eights[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        rows[i] = weights.row(min(first_row + 8 * i + g, weights.rows - 1));
        eights[i] = rounded + min(first_input + 8 * i, inputs - 1) / 8 * weights.runs;
    }

    float totals[4][4][2] = {};
#pragma unroll 1
    for (int run = 0; run < weights.runs; run++) {
        uint32_t codes[4][2];
        float scales[4][kGroups], minimums[4][kGroups] = {};
#pragma unroll
        for (int r = 0; r < 4; r++) {
            const uint32_t* items = rows[r] + run * kRunWords;
            codes[r][0] = items[t * kItem];
            codes[r][1] = items[(4 + t) * kItem];
#pragma unroll
            for (int group = 0; group < kGroups; group++) {
                scales[r][group] = __uint_as_float(items[(8 + group) * kItem]);
                if (kMinimums) minimums[r][group] = __uint_as_float(items[(8 + kGroups + group) * kItem]);
            }
        }
#pragma unroll
        for (int e = 0; e < 4; e++) {
            const RoundedInputs& eight = eights[e][run];
            const uint2 bytes = eight.words[lane_id()];
            const RunSums own[2] = {eight.sums[2 * t], eight.sums[2 * t + 1]};
#pragma unroll
            for (int r = 0; r < 4; r++) {
                int sums[2][kGroups] = {};
                mma_bytes(sums[0][0], sums[1][0], codes[r][0], bytes.x);
                mma_bytes(sums[0][kGroups - 1], sums[1][kGroups - 1], codes[r][1], bytes.y);
#pragma unroll
                for (int i = 0; i < 2; i++)
                    totals[e][r][i] =
                        add_run<kGroups, kMinimums>(totals[e][r][i], sums[i], scales[r], minimums[r], own[i]);
            }
        }
    }

#pragma unroll
    for (int i = 0; i < 32; i++) {
        const int e = i / 8, r = i / 2 % 4, input = first_input + 8 * e + 2 * t + i % 2,
                  row = first_row + 8 * r + g;
        if (input < inputs && row < weights.rows) out[input * out_stride + row] = totals[e][r][i % 2];
    }
}

}  // namespace pydflash::cuda
