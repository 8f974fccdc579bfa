#include "kernels/cpu/products.h"

#include "kernels/cpu/instruction_set.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <string_view>

#include "kernels/cpu/screen.h"

namespace pydflash {

const Tiles& best_tiles() {
#ifdef __x86_64__
    if (instruction_set() == InstructionSet::kBase) return tiles_base;
    return instruction_set() == InstructionSet::kAvx512Vnni ? tiles_avx512 : tiles_avx2;
#else
    return tiles_base;
#endif
}

Products::Products(const Matrix& matrix, const Rows& x, const ggml_type_traits_cpu* traits,
                   const ggml_type_traits_cpu* operand_traits, const float* mean)
    : matrix_(matrix),
      rows_(x.count),
      blocks_((x.cols + 31) / 32),
      x_(static_cast<size_t>(x.count) * x.cols) {
    for (int row = 0; row < rows_; row++) {
        float* values = &x_[static_cast<size_t>(row) * x.cols];
        tiles_.widen(x.row(row), x.type, x.cols, values);
        if (mean) biases_.push_back(std::inner_product(values, values + x.cols, mean, 0.0f));
    }
    const auto rows_within = [&](float low, float high) {
        for (auto row = x_.begin(); row != x_.end(); row += x.cols) {
            if (!std::all_of(row, row + x.cols, [&](float v) { return std::abs(v) < high; })) return false;
            if (std::all_of(row, row + x.cols, [&](float v) { return std::abs(v) < low; })) return false;
        }
        return true;
    };
    const bool ours = matrix.type == kScreenType || (traits && matrix.type == GGML_TYPE_Q8_0 && rows_ > 2);
    if (ours && tiles_.byte_limit && rows_within(0, INFINITY)) {
        round_to_bytes();
        return;
    }
    // ggml keeps the scales and sums of its byte blocks in float16.
    if (!traits || !traits->vec_dot || !operand_traits->from_float || !rows_within(0.01f, 2000)) return;

    dot_ = traits->vec_dot;
    const size_t size = ggml_row_size(traits->vec_dot_type, x.cols);
    operands_.resize(rows_ * size);
    for (int row = 0; row < rows_; row++) {
        operand_traits->from_float(&x_[static_cast<size_t>(row) * x.cols], &operands_[row * size], x.cols);
    }
}

void Products::round_to_bytes() {
    const bool screen = matrix_.type == kScreenType;
    bytes_.resize((rows_ + kGroup - 1) / kGroup * blocks_);
    for (int row = 0; row < rows_; row++) {
        for (int b = 0; b < blocks_; b++) {
            const float* values = &x_[static_cast<size_t>(row) * matrix_.cols + 32 * b];
            const int count = std::min(32, matrix_.cols - 32 * b);
            float largest = 1e-30f;
            for (int i = 0; i < count; i++) largest = std::max(largest, std::abs(values[i]));
            ByteBlock& block = bytes_[row / kGroup * blocks_ + b];
            const float inverse = tiles_.byte_limit / largest;
            int sum = 0;
            for (int i = 0; i < count; i++) {
                const int value = std::lrint(values[i] * inverse), shift = ScreenBlock::shift(i);
                const int word = screen ? shift % 8 + i / 16 : i / 4;
                block.values[word][row % kGroup][screen ? shift / 8 : i % 4] = value;
                sum += value;
            }
            block.start[row % kGroup] = screen ? -3 * sum / 2 : -128 * sum;
            block.scales[row % kGroup] = 1 / inverse;
        }
    }
}

void Products::tile(int first, int count, std::vector<float>& scratch, float* out) const {
    const int cols = matrix_.cols;
    if (!bytes_.empty()) {
        const auto multiply = matrix_.type == kScreenType ? tiles_.screen : tiles_.q8_0;
        for (int row = 0; row < rows_; row += kGroup) {
            multiply(matrix_.row(first), matrix_.stride, count, &bytes_[row / kGroup * blocks_], blocks_,
                     out + row * kTile);
        }
    } else if (dot_) {
        const size_t size = operands_.size() / rows_;
        for (int i = 0; i < count; i++) {
            for (int row = 0; row < rows_; row++) {
                dot_(cols, out + row * kTile + i, 0, matrix_.row(first + i), 0, &operands_[row * size], 0, 1);
            }
        }
    } else if (matrix_.type == GGML_TYPE_F32) {
        tiles_.floats(reinterpret_cast<const float*>(matrix_.row(first)), cols, count, x_.data(), rows_, cols,
                      out);
    } else {
        scratch.resize(4 * cols);
        for (int i = 0; i < count; i += 4) {
            const int tokens = std::min(4, count - i);
            for (int t = 0; t < tokens; t++) {
                const uint8_t* row = matrix_.row(first + i + t);
                matrix_.type == kScreenType ? read_screen(row, cols, &scratch[t * cols])
                                            : tiles_.widen(row, matrix_.type, cols, &scratch[t * cols]);
            }
            tiles_.floats(scratch.data(), cols, tokens, x_.data(), rows_, cols, out + i);
        }
    }
    for (size_t row = 0; row < biases_.size(); row++) {
        for (int i = 0; i < count; i++) out[row * kTile + i] += biases_[row];
    }
}

float Products::exact_product(const Matrix& matrix, int token, int row, std::vector<float>& scratch) const {
    float product;
    scratch.resize(matrix.cols);
    tiles_.widen(matrix.row(token), matrix.type, matrix.cols, scratch.data());
    tiles_.floats(scratch.data(), 0, 1, &x_[static_cast<size_t>(row) * matrix.cols], 1, matrix.cols,
                  &product);
    return product;
}

}  // namespace pydflash
