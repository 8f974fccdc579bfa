// A matrix times a few rows on the CPU, a tile at a time.
#pragma once

#include <vector>

#include "kernels/cpu/isa_kernels.h"
#include "kernels/cpu/rows.h"

namespace pydflash {

inline Matrix float_matrix(const float* values, int rows, int cols) {
    return {values, GGML_TYPE_F32, rows, cols, sizeof(float) * cols};
}

// A matrix of floats times `rows` rows of x. The products go to out[row * kTile + the matrix's row].
void multiply_floats(const Matrix& matrix, const float* x, int rows, float* out);

class Products {
public:
    // With `traits`, quantised weights meet x rounded to bytes, which is faster and not exact. `mean` is a
    // screen's.
    Products(const Matrix& matrix, const Rows& x, CpuTraits traits = nullptr, const float* mean = nullptr);

    bool exact() const { return inputs_.empty() && matrix_.type != kScreenType; }

    // Fills out[row * kTile + i] for every row and the tokens first + i.
    void tile(int first, int count, std::vector<float>& scratch, float* out) const;

    float exact_product(const Matrix& matrix, int token, int row, std::vector<float>& scratch) const;

private:
    void round_to_bytes();
    void round_for_ggml();
    void multiply_rounded(int first, int count, std::vector<float>& scratch, float* out) const;

    const Matrix& matrix_;
    const CpuTraits traits_;
    const int rows_, format_;
    int padded_cols_ = matrix_.cols;
    std::vector<float> x_, biases_;
    Memory rounded_;
    std::vector<const void*> inputs_;  // each row of x, in `rounded_`
};

}  // namespace pydflash
