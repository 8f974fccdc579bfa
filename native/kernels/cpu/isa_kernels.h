// All the CPU's vector code. The files in isa/ are compiled once for each instruction set, and best_kernels()
// picks one at run time.
#pragma once

#include <ggml-cpu.h>

#include "kernels/batch.h"
#include "kernels/weight_stream.h"

namespace pydflash {

using CpuTraits = const ggml_type_traits_cpu* (*)(ggml_type);

// Formats of activations: ByteRuns for our own integer products, and kGgmlActivations + a type for ggml's dot
// products.
constexpr int kByteActivations = 1, kGgmlActivations = 2;

// 32 columns of an input, rounded to bytes.
struct alignas(64) ByteRun {
    int8_t values[32];
    float scale;
    float sum, half_sums[2];                    // of the rounded columns, for weights with a minimum
    int32_t negated_sum, negated_half_sums[2];  // of `values`, for weights whose zero is not the code 0
};

constexpr int kRowTile = 16;         // the most weight rows in one vector
constexpr int kManyInputs = 17;      // from here on, it pays to multiply four such tiles at once
constexpr int kQueriesPerTask = 64;  // in attention

constexpr int kTile = 64;  // tokens whose logits a top-k holds at once

// Some rows of a matrix, times each of `vectors` inputs.
struct MatmulTask {
    Matrix matrix;
    int first_row, end_row;
    int format, vectors;
    const void* const* inputs;
    float* const* outputs;  // each has a place for every row of the matrix
};

// What a thread brings to each task.
struct Worker {
    const Batch& batch;
    CpuTraits traits;
    float* scratch;
};

struct IsaKernels {
    void (*widen)(const uint8_t* from, ggml_type type, int count, float* out);  // to float32
    bool (*multiplies_bytes)(ggml_type type);
    void (*round_to_bytes)(const float* values, int count, ByteRun* out);

    // Writes the rows first..end of a type that multiplies bytes to `out`, unless that is null, and describes
    // them.
    DecodedRows (*decode_rows)(const Matrix& matrix, int first, int end, uint32_t* out);

    // Runs steps on the values first..first + count of a row.
    void (*elementwise)(const Worker& worker, const Step* steps, int size, int row, int first, int count);

    // For quantised weights, `scratch` must hold kRowTile rows of the matrix. Floats need no scratch or
    // traits.
    void (*matmul)(const MatmulTask& task, CpuTraits traits, float* scratch);
    void (*attention)(const Worker& worker, const AttentionLaunch& launch, const AttentionTask& task,
                      int key_head);

    // Writes a row's scores of the blocks first..end.
    void (*score_blocks)(const Worker& worker, const IndexerLaunch& indexer, int row, int first, int end);

    // The heads share a key head, and are at most kQueriesPerTask.
    void (*sparse_attention)(const Worker& worker, const SparseAttentionLaunch& launch, int row,
                             int first_head, int heads);

    // With `replay`, it writes the head's state instead of outputs.
    void (*delta_rule)(const Worker& worker, const DeltaLaunch& layer, const Walk& walk, int head,
                       bool replay);

    // Takes the rows first..end of a state along a walk. With `advance`, that is one path, which moves them
    // on.
    void (*recurrence)(const Worker& worker, const RecurrenceLaunch& layer, const Walk& walk, int first,
                       int end, bool advance);

    // Of a tile of logits: bit i is set unless logits[i] <= threshold.
    uint64_t (*above)(const float* logits, float threshold);

    // Adds exp(logits[i] * scale) for a whole tile to sum * exp(max).
    void (*add_exponentials)(const float* logits, float scale, float* max, float* sum);
};

// The kernels of the best instruction set that this CPU runs. PYDFLASH_CPU_KERNELS may name a lesser one.
const IsaKernels& best_kernels();
const char* instruction_set_name();

// The format in which those kernels want the inputs of a matrix.
int cpu_activation_format(ggml_type type, CpuTraits traits);

namespace base {
extern const IsaKernels kernels;
}
namespace avx2 {
extern const IsaKernels kernels;
}
namespace avx_vnni {
extern const IsaKernels kernels;
}
namespace avx512 {
extern const IsaKernels kernels;
}
namespace avx512_vnni {
extern const IsaKernels kernels;
}

}  // namespace pydflash
