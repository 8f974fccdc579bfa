// The DFlash network as a ggml graph.
#pragma once

#include "speculation/backbone/network.h"

namespace pydflash {

// ggml keeps some activations and sums in float16, so the inputs of fc and ffn_down are scaled by this.
constexpr float kHeadroom = 1.0f / 64;

// Takes in new features, and then runs the block, for a range of lanes. It may do just one of the two.
class DraftGraph : public Graph {
public:
    struct Shape {
        int first_lane, lanes;
        int new_rows;
        std::vector<int> slots;  // that attention reads in each cache; empty: no block
    };

    DraftGraph(ggml_backend_t backend, const Network& network, const Shape& shape);

    ggml_tensor* features = nullptr;                     // [F, new_rows, lanes], times kHeadroom
    ggml_tensor* new_positions = nullptr;                // [new_rows * lanes]
    std::vector<ggml_tensor*> new_slots;                 // [new_rows, lanes] for each cache
    ggml_tensor* embeddings = nullptr;                   // [H, block * lanes]
    ggml_tensor* positions = nullptr;                    // [block * lanes]
    ggml_tensor* block_slots = nullptr;                  // [block]
    std::map<std::pair<int, bool>, ggml_tensor*> masks;  // [slots, block, 1, lanes] by cache and causality
    ggml_tensor* hidden = nullptr;                       // [H, block * lanes]
};

}  // namespace pydflash
