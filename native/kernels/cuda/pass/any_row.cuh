#pragma once

#include "kernels/any_type.h"
#include "kernels/cuda/pass/launches.cuh"

namespace pydflash::cuda {

// Values first..first + 8 of a row of any type, with zeros past its end. It is a function call, since its
// many decoders are large.
static __device__ __noinline__ Eight read_eight(ggml_type type, const uint8_t* row, int first, int cols) {
    Eight out{};
    if (first + 8 <= cols) {
        decode_eight(type, row, first, out.v);
    } else {  // only rows of floats end in the middle of a run
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (first + i >= cols) break;
            out.v[i] = type == GGML_TYPE_F8_E4M3 ? any_type::e4m3_from_bits(row[first + i])
                                                 : load_float(row, type, first + i);
        }
    }
    return out;
}

}  // namespace pydflash::cuda
