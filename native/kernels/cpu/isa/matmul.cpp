// A matrix times some inputs. Weights that are floats are multiplied here, and quantised ones in
// quantized_matmul.cpp.
#include "kernels/cpu/isa/vectors.h"

namespace pydflash::PYDFLASH_ISA {
namespace {

constexpr int kRows = 4, kInputs = kLanes == 16 ? 4 : 2;  // whose sums stay in registers

// Every product is summed in the same order, whatever else is in the block. Rows past the end repeat the
// last.
template <ggml_type kType, int kCount>
void multiply_block(const MatmulTask& task, int row, int first) {
    constexpr int kSize = kType == GGML_TYPE_F32 ? 4 : kType == GGML_TYPE_F8_E4M3 ? 1 : 2;
    const int cols = task.matrix.cols, whole = cols / kLanes * kLanes, rows = min(kRows, task.end_row - row);
    const uint8_t* weights[kRows];
    for (int r = 0; r < kRows; r++) weights[r] = task.matrix.row(row + min(r, rows - 1));
    const uint8_t* next = task.matrix.row(row + kRows);

    Floats sums[kCount][kRows] = {};
    const auto add = [&](int at, int count) __attribute__((always_inline)) {
        Floats w[kRows];
#pragma GCC unroll 4
        for (int r = 0; r < kRows; r++) {
            uint8_t bytes[4 * kLanes] = {};
            if (count < kLanes) __builtin_memcpy(bytes, weights[r] + kSize * at, kSize * count);
            w[r] = load_floats<kType>(count < kLanes ? bytes : weights[r] + kSize * at);
        }
#pragma GCC unroll 4
        for (int i = 0; i < kCount; i++) {
            Floats x{};
            __builtin_memcpy(&x, static_cast<const float*>(task.inputs[first + i]) + at,
                             count * sizeof(float));
#pragma GCC unroll 4
            for (int r = 0; r < kRows; r++) sums[i][r] = fma(w[r], x, sums[i][r]);
        }
    };
    for (int at = 0; at < whole; at += kLanes) {
        for (int line = 0; line < kRows * kSize * kLanes && first == 0; line += 64)
            __builtin_prefetch(next + kRows * kSize * at + line, 0, 2);
        add(at, kLanes);
    }
    if (whole < cols) add(whole, cols - whole);
#pragma GCC unroll 16
    for (int i = 0; i < kCount * kRows; i++) {
        if (i % kRows < rows)
            task.outputs[first + i / kRows][row + i % kRows] = total(sums[i / kRows][i % kRows]);
    }
}

template <ggml_type kType>
void multiply_floats(const MatmulTask& task) {
    for (int row = task.first_row; row < task.end_row; row += kRows) {
        int first = 0;
        for (; first + kInputs <= task.vectors; first += kInputs)
            multiply_block<kType, kInputs>(task, row, first);
        for (; first < task.vectors; first++) multiply_block<kType, 1>(task, row, first);
    }
}

}  // namespace

void matmul(const MatmulTask& task, CpuTraits traits, float* scratch) {
    const Matrix& matrix = task.matrix;
    if (task.format == kByteActivations) return multiply_bytes(task, scratch);
    if (task.format == kFloatActivations) {
        switch (matrix.type) {
            case GGML_TYPE_F32: return multiply_floats<GGML_TYPE_F32>(task);
            case GGML_TYPE_F16: return multiply_floats<GGML_TYPE_F16>(task);
            case GGML_TYPE_BF16: return multiply_floats<GGML_TYPE_BF16>(task);
            default: return multiply_floats<GGML_TYPE_F8_E4M3>(task);
        }
    }
    const ggml_vec_dot_t vec_dot = traits(matrix.type)->vec_dot;
    for (int row = task.first_row; row < task.end_row; row++) {
        for (int i = 0; i < task.vectors; i++)
            vec_dot(matrix.cols, task.outputs[i] + row, 0, matrix.row(row), 0, task.inputs[i], 0, 1);
    }
}

const IsaKernels kernels{
    widen,        multiplies_bytes, round_to_bytes, decode_rows, elementwise, matmul,          attention,
    score_blocks, sparse_attention, delta_rule,     recurrence,  above,       add_exponentials};

}  // namespace pydflash::PYDFLASH_ISA
