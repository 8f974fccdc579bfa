#include "kernels/cpu/products.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string_view>

#include "kernels/cpu/screen.h"

namespace pydflash {

void multiply_floats(const Matrix& matrix, const float* x, int rows, float* out) {
    constexpr int kAtOnce = 64;
    const void* inputs[kAtOnce];
    float* outputs[kAtOnce];
    for (int first = 0; first < rows; first += kAtOnce) {
        const int count = std::min(kAtOnce, rows - first);
        for (int i = 0; i < count; i++) {
            inputs[i] = x + static_cast<size_t>(first + i) * matrix.cols;
            outputs[i] = out + (first + i) * kTile;
        }
        best_kernels().matmul({matrix, 0, matrix.rows, kFloatActivations, count, inputs, outputs}, nullptr,
                              nullptr);
    }
}

Products::Products(const Matrix& matrix, const Rows& x, CpuTraits traits, const float* mean)
    : matrix_(matrix),
      traits_(traits),
      rows_(x.count),
      format_(traits ? cpu_activation_format(matrix.type, traits) : kFloatActivations),
      x_(static_cast<size_t>(x.count) * x.cols) {
    for (int row = 0; row < rows_; row++) {
        float* values = &x_[static_cast<size_t>(row) * x.cols];
        best_kernels().widen(x.row(row), x.type, x.cols, values);
        if (mean) biases_.push_back(std::inner_product(values, values + x.cols, mean, 0.0f));
    }
    const auto rows_within = [&](float low, float high) {
        for (auto row = x_.begin(); row != x_.end(); row += x.cols) {
            if (!std::all_of(row, row + x.cols, [&](float v) { return std::abs(v) < high; })) return false;
            if (std::all_of(row, row + x.cols, [&](float v) { return std::abs(v) < low; })) return false;
        }
        return true;
    };
    if (format_ == kByteActivations && rows_within(0, INFINITY)) round_to_bytes();
    // ggml keeps the scales of its byte blocks in float16.
    if (format_ >= kGgmlActivations && rows_within(0.01f, 2000)) round_for_ggml();
}

void Products::round_to_bytes() {
    const bool screen = matrix_.type == kScreenType;
    if (screen) padded_cols_ = GGML_PAD(matrix_.cols, ScreenBlock::kWeights);
    rounded_ = allocate_host(sizeof(ByteRun) * rows_ * (padded_cols_ / 32));
    std::vector<float> reordered(screen ? padded_cols_ : 0);
    for (size_t row = 0; row < static_cast<size_t>(rows_); row++) {
        const float* values = &x_[row * matrix_.cols];
        for (int i = 0; screen && i < matrix_.cols; i++) {
            const int shift = ScreenBlock::shift(i);
            reordered[i / 16 * 16 + shift % 8 * 2 + shift / 8] = values[i];
        }
        ByteRun* runs = static_cast<ByteRun*>(rounded_.get()) + row * (padded_cols_ / 32);
        best_kernels().round_to_bytes(screen ? reordered.data() : values, padded_cols_, runs);
        inputs_.push_back(runs);
    }
}

void Products::round_for_ggml() {
    const auto type = static_cast<ggml_type>(format_ - kGgmlActivations);
    const size_t size = ggml_row_size(type, matrix_.cols);
    rounded_ = allocate_host(rows_ * size);
    for (size_t row = 0; row < static_cast<size_t>(rows_); row++) {
        uint8_t* blocks = static_cast<uint8_t*>(rounded_.get()) + row * size;
        traits_(type)->from_float(&x_[row * matrix_.cols], blocks, matrix_.cols);
        inputs_.push_back(blocks);
    }
}

void Products::multiply_rounded(int first, int count, std::vector<float>& scratch, float* out) const {
    const Matrix tokens{matrix_.row(first), matrix_.type, count, padded_cols_, matrix_.stride};
    std::vector<float*> outputs(rows_);
    for (int row = 0; row < rows_; row++) outputs[row] = out + row * kTile;
    scratch.resize(kRowTile * matrix_.stride / sizeof(float) + padded_cols_);  // Rows may overlap.
    best_kernels().matmul({tokens, 0, count, format_, rows_, inputs_.data(), outputs.data()}, traits_,
                          scratch.data());
}

void Products::tile(int first, int count, std::vector<float>& scratch, float* out) const {
    const int cols = matrix_.cols;
    if (!inputs_.empty()) {
        multiply_rounded(first, count, scratch, out);
    } else if (matrix_.type == GGML_TYPE_F32) {
        multiply_floats({matrix_.row(first), matrix_.type, count, cols, matrix_.stride}, x_.data(), rows_,
                        out);
    } else {
        scratch.resize(4 * cols);
        for (int i = 0; i < count; i += 4) {
            const int tokens = std::min(4, count - i);
            for (int t = 0; t < tokens; t++) {
                const uint8_t* row = matrix_.row(first + i + t);
                matrix_.type == kScreenType
                    ? read_screen(row, cols, &scratch[t * cols])
                    : best_kernels().widen(row, matrix_.type, cols, &scratch[t * cols]);
            }
            multiply_floats(float_matrix(scratch.data(), tokens, cols), x_.data(), rows_, out + i);
        }
    }
    for (size_t row = 0; row < biases_.size(); row++) {
        for (int i = 0; i < count; i++) out[row * kTile + i] += biases_[row];
    }
}

float Products::exact_product(const Matrix& matrix, int token, int row, std::vector<float>& scratch) const {
    float product;
    scratch.resize(matrix.cols);
    best_kernels().widen(matrix.row(token), matrix.type, matrix.cols, scratch.data());
    multiply_floats(float_matrix(scratch.data(), 1, matrix.cols), &x_[static_cast<size_t>(row) * matrix.cols],
                    1, &product);
    return product;
}

}  // namespace pydflash
