// A matrix times a few rows on the CPU, a tile at a time.
#pragma once

#include <vector>

#include "kernels/cpu/pass_kernels.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/tiles.h"

namespace pydflash {

// The best code that this CPU runs.
const Tiles& best_tiles();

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

    const Tiles& tiles_ = best_tiles();
    const Matrix& matrix_;
    const CpuTraits traits_;
    const int rows_, format_;
    int padded_cols_ = matrix_.cols;
    std::vector<float> x_, biases_;
    Memory rounded_;
    std::vector<const void*> inputs_;  // each row of x, in `rounded_`
};

}  // namespace pydflash
