// Making and reading the screen, a head's copy at 2.5 bits a weight.
#pragma once

#include <vector>

#include "kernels/kernels.h"

namespace pydflash {

struct Screen {
    Matrix matrix;
    Memory memory;
    std::vector<float> mean;
};

Screen make_screen(const Matrix& head, int n_threads);

void read_screen(const uint8_t* row, int cols, float* out);

}  // namespace pydflash
