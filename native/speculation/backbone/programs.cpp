#include "speculation/backbone/programs.h"

#include "speculation/backbone/dflash.h"

namespace pydflash {
namespace {

class RowGraphBuilder {
public:
    using Tensor = Value;
    static constexpr float kHeadroom = 1;  // our matmuls scale their inputs themselves

    RowGraphBuilder(RowGraph& graph, const Network& network)
        : graph_(graph), network_(network), model_(network.model) {
        std::vector<float> divisors;
        if (const ggml_tensor* factors = network.weight("rope_freqs.weight"); factors && factors->data) {
            divisors.resize(ggml_nelements(factors));
            ggml_backend_tensor_get(factors, divisors.data(), 0, ggml_nbytes(factors));
        }
        angles_ = graph.angles(model_.rope.frequencies(model_.rope_width, divisors), model_.rope.magnitude());
    }

    Value weights(const ggml_tensor* tensor) const {
        return Value::of(static_cast<const float*>(tensor->data), tensor->ne[0]);
    }

    Value matmul(const ggml_tensor* w, Value x) {
        return graph_.matmul(
            {w->data, w->type, static_cast<int>(w->ne[1]), static_cast<int>(w->ne[0]), w->nb[1]}, x);
    }

    Value add(Value v, Value x) { return graph_.apply(ops::add(), v, x); }
    Value multiply(Value v, Value x) { return graph_.apply(ops::multiply(), v, x); }
    Value scale(Value v, float factor) { return graph_.apply(ops::affine(factor), v); }
    Value rms_norm(Value v, float eps) { return graph_.apply(ops::rms_norm(eps), v); }
    Value heads(Value v) const { return v.in_vectors_of(model_.head_width); }
    Value rope(Value v) { return graph_.apply(ops::rope({.pairs = model_.rope_width / 2}), v, angles_); }

    Value gate(Value gate, Value up, bool gelu) {
        return graph_.apply(ops::gate({gelu ? Function::kGelu : Function::kSilu}), gate, up);
    }

    // A NaN in the features must reach the scores, or nothing would warn of it.
    Value store(int layer, int side, Value v) {
        return graph_.store_in_cache(v, cells(layer, side), network_.places[layer].first,
                                     /*value_columns=*/side ? v.size() : 0);
    }

    Value attention(int layer, Value queries, Value keys, Value values, Value sinks) {
        const int index = network_.places[layer].first;
        const DraftCache& cache = *network_.caches[index];
        AttentionLaunch launch{.keys = cells(layer, 0),
                               .values = cells(layer, 1),
                               .key_heads = model_.kv_heads,
                               .cells = cache.cell_map(),
                               .scale = model_.attention_scale};
        launch.keys.cols = launch.values.cols = model_.head_width;
        const Mask mask{index, cache.window(), false, model_.layers[layer].causal,
                        model_.heads / model_.kv_heads};
        const Value mixed = graph_.attention(launch, mask, queries, keys, values, sinks);
        return mixed.in_vectors_of(mixed.size());
    }

    // A sublayer's two convolutions, as a function of the side and the input.
    auto convolutions(Value base, Value varying) {
        return [=, this](int side, Value x) {
            const int width = model_.hidden, taps = model_.conv_taps, groups = width / model_.conv_group;
            return graph_.source(
                ops::block_conv({base.weights + side * taps * width, taps, model_.conv_group}), width, 1, x,
                varying.part(side * taps * groups, groups, taps, groups));
        };
    }

private:
    Matrix cells(int layer, int side) const {
        return network_.caches[network_.places[layer].first]->cells(network_.places[layer].second, side);
    }

    RowGraph& graph_;
    const Network& network_;
    const BackboneModel& model_;
    Value angles_;
};

}  // namespace

RowGraph context_graph(const Network& network, Executor& executor, float* features) {
    RowGraph graph(executor, 1);
    RowGraphBuilder builder(graph, network);
    DFlash(builder, network).take_in_features(graph.input(features, network.model.feature_width()));
    return graph;
}

RowGraph block_graph(const Network& network, Executor& executor, int n_ctx, float* embeddings,
                     float* hidden) {
    RowGraph graph(executor, n_ctx + network.model.long_block);
    RowGraphBuilder builder(graph, network);
    const int width = network.model.hidden;
    graph.output(DFlash(builder, network).run_block(graph.input(embeddings, width)), hidden, width, false);
    return graph;
}

}  // namespace pydflash
