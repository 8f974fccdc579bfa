// A matrix times a few rows on the CPU, a tile at a time.
#pragma once

#include <ggml-cpu.h>

#include <vector>

#include "kernels/cpu/tiles.h"

namespace pydflash {

// The best code that this CPU runs.
const Tiles& best_tiles();

class Products {
public:
    // With ggml's `traits` for the matrix's type and for the type that it is multiplied by, quantised weights
    // meet x rounded to bytes, which is faster and not exact. `mean` is a screen's.
    Products(const Matrix& matrix, const Rows& x, const ggml_type_traits_cpu* traits = nullptr,
             const ggml_type_traits_cpu* operand_traits = nullptr, const float* mean = nullptr);

    bool exact() const { return bytes_.empty() && operands_.empty() && matrix_.type != kScreenType; }

    // Fills out[row * kTile + i] for every row, padded to whole groups, and the tokens first + i.
    void tile(int first, int count, std::vector<float>& scratch, float* out) const;

    float exact_product(const Matrix& matrix, int token, int row, std::vector<float>& scratch) const;

private:
    void round_to_bytes();

    const Tiles& tiles_ = best_tiles();
    const Matrix& matrix_;
    const int rows_, blocks_;
    std::vector<float> x_, biases_;
    std::vector<ByteBlock> bytes_;   // [group, block], for our own code
    std::vector<uint8_t> operands_;  // a row each, for ggml's
    ggml_vec_dot_t dot_ = nullptr;
};

}  // namespace pydflash
