#pragma once

namespace pydflash {

// How the cost of a pass follows its rows.
enum class CostModel {
    kByRow,        // each row costs something, as on a CPU
    kByTile,       // rows are free up to the next power of two, as in our CUDA kernels
    kFixedShapes,  // likewise, and a change of width costs several slow rounds, as in ggml's CUDA graphs
};

}  // namespace pydflash
