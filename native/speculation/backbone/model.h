// The DFlash network as its file describes it.
#pragma once

#include <map>

#include "core/gguf_file.h"
#include "llama/rope.h"

namespace pydflash {

struct BackboneModel {
    struct Layer {
        bool sliding, causal;
    };

    int hidden, heads, kv_heads, head_width, block;
    int long_block = block;  // that our kernels can run for one slot, if the drafter's kind allows more
    int window = 0;
    int conv_taps = 0, conv_group = 0;
    int mask_token;
    bool sample_from_anchor = false;  // whether row 0 drafts too, each row for the position after its own
    float eps, embedding_scale;
    float attention_scale, value_scale;
    bool gelu;       // in place of SiLU
    int rope_width;  // rope turns so many of a head's first values
    Rope rope;
    std::vector<Layer> layers;
    std::vector<int> target_layers;  // whose inputs are the features

    // A layer may have attention sinks, and Gemma's parts: a norm after each sublayer, a scale for its
    // output, and no attn_v, in which case its values are the keys' projection under a norm without weights.
    std::map<std::string, Array> tensors;
    Array embedding, mask_embedding;  // where the drafter has its own

    // Reads and checks the keys and the shapes.
    explicit BackboneModel(GgufFile& file);

    int feature_width() const { return hidden * static_cast<int>(target_layers.size()); }
};

}  // namespace pydflash
