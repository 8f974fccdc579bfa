// The DFlash network, for DFlash, DFlash2 and DSpark drafters. `Builder` writes it down as a graph: for our
// kernels in programs.cpp, and for ggml's in draft_graph.cpp.
#pragma once

#include <array>

#include "core/checks.h"
#include "speculation/backbone/network.h"

namespace pydflash {

template <class Builder>
class DFlash {
public:
    using Tensor = typename Builder::Tensor;

    DFlash(Builder& builder, const Network& network)
        : b_(builder), network_(network), model_(network.model) {}

    // The target's features become keys and values in every layer's cache.
    void take_in_features(Tensor features) {
        // Only the norm's epsilon would show that they come times kHeadroom.
        const float eps = model_.eps * Builder::kHeadroom * Builder::kHeadroom;
        const Tensor context =
            b_.multiply(b_.rms_norm(linear("fc", features), eps), weights("enc.output_norm.weight"));
        for (size_t layer = 0; layer < model_.layers.size(); layer++) store_keys_and_values(layer, context);
    }

    // From a block's embeddings to its hidden states.
    Tensor run_block(Tensor x) {
        for (size_t layer = 0; layer < model_.layers.size(); layer++) {
            x = sublayer(name(layer, "attn"), name(layer, "post_attention_norm"), x,
                         [&](Tensor y) { return attention(layer, y); });
            x = sublayer(name(layer, "ffn"), name(layer, "post_ffw_norm"), x,
                         [&](Tensor y) { return mlp(layer, y); });
            if (const Tensor scale = weights(name(layer, "layer_output_scale.weight")))
                x = b_.multiply(x, scale);
        }
        return norm("output_norm", x);
    }

private:
    static std::string name(int layer, const char* part) { return concat("blk.", layer, ".", part); }

    // Empty if the file has none of that name.
    Tensor weights(const std::string& name) const {
        ggml_tensor* tensor = network_.weight(name);
        return tensor ? b_.weights(tensor) : Tensor{};
    }

    Tensor linear(const std::string& name, Tensor x) {
        const Tensor y = b_.matmul(network_.weight(name + ".weight"), x), bias = weights(name + ".bias");
        return bias ? b_.add(y, bias) : y;
    }

    Tensor norm(const std::string& name, Tensor x) {
        return b_.multiply(b_.rms_norm(x, model_.eps), weights(name + ".weight"));
    }

    Tensor rotated_heads(const std::string& name, Tensor projected) {
        return b_.rope(norm(name + "_norm", b_.heads(projected)));
    }

    std::array<Tensor, 2> store_keys_and_values(int layer, Tensor x) {
        const Tensor projected = linear(name(layer, "attn_k"), x);
        const Tensor keys = b_.store(layer, 0, rotated_heads(name(layer, "attn_k"), projected));
        Tensor values = network_.weight(name(layer, "attn_v.weight"))
                            ? linear(name(layer, "attn_v"), x)
                            : b_.rms_norm(b_.heads(projected), model_.eps);
        if (model_.value_scale != 1) values = b_.scale(values, model_.value_scale);
        return {keys, b_.store(layer, 1, values)};
    }

    Tensor attention(int layer, Tensor x) {
        const Tensor queries = rotated_heads(name(layer, "attn_q"), linear(name(layer, "attn_q"), x));
        const auto [keys, values] = store_keys_and_values(layer, x);
        const Tensor sinks = weights(name(layer, "attn_sinks.weight"));
        return linear(name(layer, "attn_output"), b_.attention(layer, queries, keys, values, sinks));
    }

    Tensor mlp(int layer, Tensor x) {
        const Tensor gate = linear(name(layer, "ffn_gate"), x), up = linear(name(layer, "ffn_up"), x);
        const Tensor inner = b_.gate(gate, up, model_.gelu);
        if (Builder::kHeadroom == 1) return linear(name(layer, "ffn_down"), inner);
        return b_.scale(linear(name(layer, "ffn_down"), b_.scale(inner, Builder::kHeadroom)),
                        1 / Builder::kHeadroom);
    }

    // x + f(norm(x)), with DFlash2's convolutions on both sides of f, and Gemma's norm after it.
    template <class F>
    Tensor sublayer(const std::string& name, const std::string& post_norm, Tensor x, F f) {
        Tensor y = norm(name + "_norm", x);
        if (model_.conv_taps) {
            const auto convolve =
                b_.convolutions(weights(name + "_conv_base"), linear(name + "_conv_proj", y));
            y = convolve(1, f(convolve(0, y)));
        } else {
            y = f(y);
        }
        return b_.add(network_.weight(post_norm + ".weight") ? norm(post_norm, y) : y, x);
    }

    Builder& b_;
    const Network& network_;
    const BackboneModel& model_;
};

}  // namespace pydflash
