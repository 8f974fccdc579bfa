#include "speculation/backbone/model.h"

#include <cmath>

#include "core/checks.h"
#include "kernels/kernels.h"

namespace pydflash {
namespace {

constexpr int kMaxLayers = 512, kMaxWidth = 1 << 20;

void refuse_unsupported(const GgufFile& file) {
    for (const char* key : {"dflash.hyper_connection.count", "dflash.expert_count"})
        require<ModelError>(file.number(key, 0) == 0, key, " is not supported");
}

// In llama.cpp's files, 0 is the same as no key.
float scale(const GgufFile& file, const char* key, float fallback) {
    return file.number(key, 0) == 0 ? fallback : file.positive(key);
}

// llama.cpp takes both of GELU's names for the approximation by tanh.
bool has_gelu(const GgufFile& file) {
    const std::string name = file.text("dflash.hidden_activation", "silu");
    require<ModelError>(name == "silu" || name == "gelu" || name == "gelu_pytorch_tanh",
                        "dflash.hidden_activation ", name, " is not supported");
    return name != "silu";
}

Rope read_rope(const GgufFile& file) {
    Rope rope{static_cast<float>(in_range<ModelError>(
        "dflash.rope.freq_base", file.number("dflash.rope.freq_base", 10000), 1.001, 1e20))};
    const std::string kind = file.text("dflash.rope.scaling.type", "linear");
    require<ModelError>(kind == "none" || kind == "linear" || kind == "yarn", "rope scaling ", kind,
                        " is not supported");
    if (kind != "none" && file.number("dflash.rope.scaling.factor", 0) != 0)
        rope.scale = 1 / file.positive("dflash.rope.scaling.factor");
    rope.gain = file.positive("dflash.rope.scaling.attn_factor", 1);
    if (kind != "yarn") return rope;
    rope.yarn = 1;
    const char* original = "dflash.rope.scaling.original_context_length";
    rope.original_context =
        file.integer(file.has(original) ? original : "dflash.context_length", 1, INT32_MAX);
    rope.beta_fast = file.positive("dflash.rope.scaling.yarn_beta_fast", 32);
    rope.beta_slow = file.positive("dflash.rope.scaling.yarn_beta_slow", 1);
    return rope;
}

std::vector<double> by_layer(const GgufFile& file, const std::string& key, size_t layers, bool fallback) {
    if (!file.has(key)) return std::vector<double>(layers, fallback);
    const std::vector<double> values = file.numbers(key);
    require<ModelError>(values.size() == layers, key, " has ", values.size(), " values for ", layers,
                        " layers");
    return values;
}

}  // namespace

BackboneModel::BackboneModel(GgufFile& file)
    : hidden(file.integer("dflash.embedding_length", 1, kMaxWidth)),
      heads(file.integer("dflash.attention.head_count", 1, 1024)),
      kv_heads(file.integer("dflash.attention.head_count_kv", 1, heads, heads)),
      head_width(file.integer("dflash.attention.key_length", 2, 4096, hidden / heads)),
      block(file.integer("dflash.block_size", 2, kMaxBlock, 16)),
      window(file.integer("dflash.attention.sliding_window", 0, INT32_MAX, 0)),
      conv_taps(file.integer("dflash.conv_kernel_size", 0, kMaxBlock, 0)),
      conv_group(conv_taps ? file.integer("dflash.conv_group_size", 1, hidden) : 1),
      mask_token(file.integer("tokenizer.ggml.mask_token_id", 0, INT32_MAX)),
      sample_from_anchor(file.number("dflash.sample_from_anchor", file.has_tensor("markov_w1.weight")) != 0),
      eps(file.positive("dflash.attention.layer_norm_rms_epsilon")),
      embedding_scale(scale(file, "dflash.embedding_scale", 1)),
      attention_scale(scale(file, "dflash.attention.scale", 1 / std::sqrt(static_cast<float>(head_width)))),
      value_scale(scale(file, "dflash.attention.value_scale", 1)),
      gelu(has_gelu(file)),
      rope_width(file.integer("dflash.rope.dimension_count", 2, head_width, head_width)),
      rope(read_rope(file)) {
    refuse_unsupported(file);
    require<ModelError>(heads % kv_heads == 0, heads, " query heads do not divide among ", kv_heads,
                        " key heads");
    require<ModelError>(head_width > 0 && head_width % 2 == 0, "the head width must be even, not ",
                        head_width);
    require<ModelError>(hidden % conv_group == 0, "dflash.conv_group_size does not divide ", hidden);
    file.integer("dflash.attention.value_length", head_width, head_width, head_width);
    require<ModelError>(rope_width % 2 == 0, "dflash.rope.dimension_count must be even, not ", rope_width);

    for (double layer : file.numbers("dflash.target_layers")) {
        target_layers.push_back(in_range<ModelError>("dflash.target_layers", layer, 0, kMaxLayers));
    }
    in_range<ModelError>("the length of dflash.target_layers", target_layers.size(), 1, kMaxLayers);

    const int count = file.integer("dflash.block_count", 1, kMaxLayers);
    const auto sliding = by_layer(file, "dflash.attention.sliding_window_pattern", count, true);
    const auto causal =
        by_layer(file, "pydflash.causal_layers", count, file.number("dflash.attention.causal", 0) != 0);
    const int ffn = file.integer("dflash.feed_forward_length", 1, kMaxWidth);
    const int q = heads * head_width, kv = kv_heads * head_width;

    const auto take = [&](const std::string& name, const std::vector<int64_t>& shape, bool optional = false) {
        if (!optional || file.has_tensor(name)) tensors[name] = file.tensor(name, shape);
    };
    take("fc.weight", {hidden, feature_width()});
    take("enc.output_norm.weight", {hidden});
    take("output_norm.weight", {hidden});
    take("rope_freqs.weight", {rope_width / 2}, true);
    for (int i = 0; i < count; i++) {
        layers.push_back({window > 0 && sliding[i] != 0, causal[i] != 0});
        const std::string layer = concat("blk.", i, ".");
        const auto linear = [&](const char* name, int rows, int cols) {
            take(layer + name + ".weight", {rows, cols});
            if (name[0] == 'a') take(layer + name + ".bias", {rows}, true);
        };
        linear("attn_q", q, hidden);
        linear("attn_k", kv, hidden);
        take(layer + "post_attention_norm.weight", {hidden}, true);
        take(layer + "post_ffw_norm.weight", {hidden}, true);
        take(layer + "layer_output_scale.weight", {1}, true);
        take(layer + "attn_sinks.weight", {heads}, true);
        const bool gemma = tensors.contains(layer + "post_attention_norm.weight");
        if (!gemma || file.has_tensor(layer + "attn_v.weight")) linear("attn_v", kv, hidden);
        linear("attn_output", hidden, q);
        linear("ffn_gate", ffn, hidden);
        linear("ffn_up", ffn, hidden);
        linear("ffn_down", hidden, ffn);
        take(layer + "attn_q_norm.weight", {head_width});
        take(layer + "attn_k_norm.weight", {head_width});
        for (const std::string& part : {layer + "attn", layer + "ffn"}) {
            take(part + "_norm.weight", {hidden});
            if (conv_taps) take(part + "_conv_base", {2, conv_taps, hidden});
            if (conv_taps) take(part + "_conv_proj.weight", {2 * conv_taps * (hidden / conv_group), hidden});
        }
    }
    embedding = file.optional_tensor("token_embd.weight", {kAny, hidden});
    mask_embedding = file.optional_tensor("pydflash.mask_embd.weight", {hidden});
}

}  // namespace pydflash
