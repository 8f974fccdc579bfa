// The vector code of the CPU kernels. tiles.cpp is compiled once for each instruction set.
#pragma once

#include "kernels/views.h"

namespace pydflash {

constexpr int kTile = 64;  // tokens whose products are held at once
constexpr int kGroup = 8;  // rows that share a pass over a tile

// 32 columns of a group's rows, rounded to bytes. A vector holds four columns of every row, so that one
// instruction serves the whole group and no sum has to cross a vector's lanes.
struct alignas(32) ByteBlock {
    int8_t values[8][kGroup][4];
    int32_t start[kGroup];  // what the sums start from, which takes out the weights' offset
    float scales[kGroup];
};

// Products go to out[row * kTile + token].
struct Tiles {
    using Bytes = void (*)(const uint8_t* weights, size_t stride, int tokens, const ByteBlock* x, int blocks,
                           float* out);

    int byte_limit;  // the largest value in a ByteBlock; 0 where there is no code for them
    Bytes q8_0;
    Bytes screen;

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
