// The vector code of a program's launches. The files in isa/ are compiled once for each instruction set.
#pragma once

#include <ggml-cpu.h>

#include "kernels/batch.h"

namespace pydflash {

using CpuTraits = const ggml_type_traits_cpu* (*)(ggml_type);

// Operand formats: ByteRuns for our own integer products, and kGgmlOperand + a type for ggml's dot products.
constexpr int kByteOperand = 1, kGgmlOperand = 2;

// 32 columns of an input, rounded to bytes.
struct ByteRun {
    int8_t values[32];
    float scale;
    float sum;          // of the rounded columns, which a block's offset multiplies
    int32_t starts[2];  // -32 times the sum of each half of `values`: Q6_K's offset
};

constexpr int kRowTile = 16;         // weight rows that are multiplied together
constexpr int kQueriesPerTask = 64;  // in attention

// Some rows of a matrix, times each of `vectors` inputs.
struct MatmulTask {
    Matrix matrix;
    int first_row, end_row;
    int format, vectors;
    const void* const* inputs;
    float* const* outputs;  // each has a place for every row of the matrix
};

// What a thread brings to each piece of work.
struct Worker {
    const Batch& batch;
    CpuTraits traits;
    float* scratch;
};

struct PassKernels {
    bool (*multiplies_bytes)(ggml_type type);

    // Runs steps on the values first..first + count of a row.
    void (*pipeline)(const Worker& worker, const Step* steps, int size, int row, int first, int count);
    void (*matmul)(const Worker& worker, const MatmulTask& task);
    void (*attention)(const Worker& worker, const AttentionLaunch& launch, const AttentionTask& task,
                      int key_head);

    // With `replay`, it writes the head's state instead of outputs.
    void (*delta_rule)(const Worker& worker, const DeltaLaunch& layer, const Walk& walk, int head,
                       bool replay);
};

namespace base {
extern const PassKernels kernels;
}
namespace avx2 {
extern const PassKernels kernels;
}
namespace avx_vnni {
extern const PassKernels kernels;
}
namespace avx512 {
extern const PassKernels kernels;
}
namespace avx512_vnni {
extern const PassKernels kernels;
}

}  // namespace pydflash
