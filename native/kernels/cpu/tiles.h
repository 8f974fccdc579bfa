// The vector code of the CPU kernels. tiles.cpp is compiled once for each instruction set.
#pragma once

#include "kernels/views.h"

namespace pydflash {

constexpr int kTile = 64;  // tokens whose products are held at once

// Products go to out[row * kTile + token].
struct Tiles {
    void (*widen)(const void* row, ggml_type type, int count, float* out);
    void (*floats)(const float* weights, size_t stride, int tokens, const float* x, int rows, int cols,
                   float* out);

    // Bit i is set unless logits[i] <= bar.
    uint64_t (*above)(const float* logits, float bar);

    // Adds exp(logits[i] * scale) for a whole tile to sum * exp(max).
    void (*add_exponentials)(const float* logits, float scale, float* max, float* sum);
};

extern const Tiles tiles_base, tiles_avx2, tiles_avx512;

}  // namespace pydflash
