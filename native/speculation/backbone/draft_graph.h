// The DFlash network as a ggml graph.
#pragma once

#include "speculation/backbone/network.h"

namespace pydflash {

// ggml keeps some activations and sums in float16, so the inputs of fc and ffn_down are scaled by this.
constexpr float kHeadroom = 1.0f / 64;

// Takes in new features, and then runs the block, for a range of slots. It may do just one of the two.
class DraftGraph : public Graph {
public:
    struct Shape {
        int first_slot, slots;
        int new_rows;
        std::vector<int> entries;  // that attention reads in each cache; empty: no block
    };

    DraftGraph(ggml_backend_t backend, const Network& network, const Shape& shape);

    ggml_tensor* features = nullptr;                     // [F, new_rows, slots], times kHeadroom
    ggml_tensor* new_positions = nullptr;                // [new_rows * slots]
    std::vector<ggml_tensor*> new_entries;               // [new_rows, slots] for each cache
    ggml_tensor* embeddings = nullptr;                   // [H, block * slots]
    ggml_tensor* positions = nullptr;                    // [block * slots]
    ggml_tensor* block_entries = nullptr;                // [block]
    std::map<std::pair<int, bool>, ggml_tensor*> masks;  // [entries, block, 1, slots] by cache and causality
    ggml_tensor* hidden = nullptr;                       // [H, block * slots]
};

}  // namespace pydflash
