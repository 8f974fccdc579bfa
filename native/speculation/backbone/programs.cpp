#include "speculation/backbone/programs.h"

#include "core/checks.h"

namespace pydflash {
namespace {

class RowGraphBuilder {
public:
    RowGraphBuilder(RowGraph& graph, const Network& network)
        : graph_(graph), network_(network), model_(network.model) {
        std::vector<float> divisors;
        if (const ggml_tensor* factors = network.weight("rope_freqs.weight")) {
            divisors.resize(ggml_nelements(factors));
            ggml_backend_tensor_get(factors, divisors.data(), 0, ggml_nbytes(factors));
        }
        angles_ = graph.angles(model_.rope.frequencies(model_.rope_width, divisors), model_.rope.magnitude());
    }

    void take_in_features(float* features) {
        const Value context =
            norm("enc.output_norm", linear("fc", graph_.input(features, model_.feature_width())));
        for (size_t i = 0; i < model_.layers.size(); i++) store(i, context);
    }

    Value run_block(float* embeddings) {
        Value x = graph_.input(embeddings, model_.hidden);
        for (size_t i = 0; i < model_.layers.size(); i++) {
            x = sublayer(name(i, "attn"), name(i, "post_attention_norm"), x,
                         [&](Value y) { return attention(i, y); });
            x = sublayer(name(i, "ffn"), name(i, "post_ffw_norm"), x, [&](Value y) { return mlp(i, y); });
            if (const Value scale = floats(name(i, "layer_output_scale.weight")))
                x = graph_.apply({Op::kMultiply}, x, scale);
        }
        return norm("output_norm", x);
    }

private:
    static std::string name(int layer, const char* part) { return concat("blk.", layer, ".", part); }

    Value floats(const std::string& name) const {
        const ggml_tensor* tensor = network_.weight(name);
        return tensor ? Value::of(static_cast<const float*>(tensor->data), tensor->ne[0]) : Value{};
    }

    Value linear(const std::string& name, Value x) {
        const ggml_tensor* w = network_.weight(name + ".weight");
        const Matrix matrix{w->data, w->type, static_cast<int>(w->ne[1]), static_cast<int>(w->ne[0]),
                            w->nb[1]};
        const Value y = graph_.matmul(matrix, x), bias = floats(name + ".bias");
        return bias ? graph_.apply({Op::kAdd}, y, bias) : y;
    }

    Value norm(const std::string& name, Value x) {
        return graph_.apply({Op::kMultiply}, graph_.apply({.op = Op::kRmsNorm, .a = model_.eps}, x),
                            floats(name + ".weight"));
    }

    Value rotated_heads(const std::string& name, Value projected) {
        const Value heads = norm(name + "_norm", projected.in_vectors_of(model_.head_width));
        return graph_.apply({.op = Op::kRope, .count = model_.rope_width / 2}, heads, angles_);
    }

    Matrix cells(int layer, int side) const {
        return network_.caches[network_.places[layer].first].cells(network_.places[layer].second, side);
    }

    std::pair<Value, Value> store(int layer, Value x) {
        const int cache = network_.places[layer].first;
        const Value projected = linear(name(layer, "attn_k"), x);
        // A NaN in the features must reach the scores, or nothing would warn of it.
        const Value keys = graph_.store_in_cache(rotated_heads(name(layer, "attn_k"), projected),
                                                 cells(layer, 0), cache, /*keep_nan=*/true);
        Value values = network_.weight(name(layer, "attn_v.weight"))
                           ? linear(name(layer, "attn_v"), x)
                           : graph_.apply({.op = Op::kRmsNorm, .a = model_.eps},
                                          projected.in_vectors_of(model_.head_width));
        if (model_.value_scale != 1)
            values = graph_.apply({.op = Op::kAffine, .a = model_.value_scale}, values);
        return {keys, graph_.store_in_cache(values, cells(layer, 1), cache)};
    }

    Value attention(int layer, Value x) {
        const int index = network_.places[layer].first, width = model_.head_width;
        const DraftCache& cache = network_.caches[index];
        const Value queries = rotated_heads(name(layer, "attn_q"), linear(name(layer, "attn_q"), x));
        const auto [keys, values] = store(layer, x);
        AttentionLaunch launch{.keys = cells(layer, 0),
                               .values = cells(layer, 1),
                               .key_heads = model_.kv_heads,
                               .cells = cache.cell_map(),
                               .scale = model_.attention_scale};
        launch.keys.cols = launch.values.cols = width;
        const Mask mask{index, cache.window(), false, model_.layers[layer].causal,
                        model_.heads / model_.kv_heads};
        const Value mixed =
            graph_.attention(launch, mask, queries, keys, values, floats(name(layer, "attn_sinks.weight")));
        return linear(name(layer, "attn_output"), mixed.in_vectors_of(mixed.size()));
    }

    Value mlp(int layer, Value x) {
        const Value gate = linear(name(layer, "ffn_gate"), x), up = linear(name(layer, "ffn_up"), x);
        return linear(
            name(layer, "ffn_down"),
            graph_.apply({Op::kGate, static_cast<int>(model_.gelu ? Function::kGelu : Function::kSilu)}, gate,
                         up));
    }

    // x + f(norm(x)), with DFlash2's convolutions on both sides of f, and Gemma's norm after it.
    template <class F>
    Value sublayer(const std::string& name, const std::string& post_norm, Value x, F f) {
        const auto residual = [&](Value y) {
            return graph_.apply({Op::kAdd}, floats(post_norm + ".weight") ? norm(post_norm, y) : y, x);
        };
        const Value normed = norm(name + "_norm", x);
        if (!model_.conv_taps) return residual(f(normed));

        const int width = model_.hidden, taps = model_.conv_taps, groups = width / model_.conv_group;
        const Value varying = linear(name + "_conv_proj", normed);
        const auto convolve = [&](int side, Value input) {
            const Matrix fixed{floats(name + "_conv_base").weights + side * taps * width, GGML_TYPE_F32, taps,
                               width, sizeof(float) * width};
            return graph_.source(
                {.op = Op::kBlockConv, .kind = model_.conv_group, .count = taps, .table = fixed}, width, 1,
                input, varying.part(side * taps * groups, groups, taps, groups));
        };
        return residual(convolve(1, f(convolve(0, normed))));
    }

    RowGraph& graph_;
    const Network& network_;
    const BackboneModel& model_;
    Value angles_;
};

}  // namespace

RowGraph context_graph(const Network& network, Executor& executor, float* features) {
    RowGraph graph(executor, 1);
    RowGraphBuilder(graph, network).take_in_features(features);
    return graph;
}

RowGraph block_graph(const Network& network, Executor& executor, int n_ctx, float* embeddings,
                     float* hidden) {
    RowGraph graph(executor, n_ctx + network.model.block);
    graph.output(RowGraphBuilder(graph, network).run_block(embeddings), hidden, network.model.hidden, false);
    return graph;
}

}  // namespace pydflash
