// The ops that read what earlier tokens have left: attention, and recurrent layers.
#include <llama-kv-cache.h>

#include <bit>

#include "llama/importer.h"
#include "llama/importer_helpers.h"

namespace pydflash {

using namespace importing;

namespace {

// ALiBi's slopes fall geometrically over a power of two of heads. Further heads take the steps in between.
std::vector<float> alibi_slopes(int heads, float max_bias) {
    const int first = std::bit_floor<unsigned>(heads);
    std::vector<float> slopes;
    for (int head = 0; head < heads; head++)
        slopes.push_back(std::exp2(-max_bias / first * (head < first ? head + 1 : head - first + 0.5f)));
    return slopes;
}

}  // namespace

// Layers may share a cache, which only the first of them writes.
Value Importer::stored(Tensor cache_tensor, int cache, int value_columns) {
    if (const auto known = values_.find(cache_tensor); known != values_.end()) return known->second;
    const auto write = cache_writes_.find(cache_tensor);
    require<Unsupported>(write != cache_writes_.end(), "it reads a cache that it does not write");
    require<Unsupported>(write->second.size() == 1, "it writes to one cache twice");
    require<Unsupported>(holds(cache_tensor), kOnAnotherDevice);
    require<Unsupported>(write->second[0]->src[0]->ne[0] == cache_tensor->ne[0], "flash attention is off");
    const Matrix cells{cache_tensor->data, cache_tensor->type, 0, static_cast<int>(cache_tensor->ne[0]),
                       cache_tensor->nb[1]};
    const Value result = graph_.store_in_cache(value(write->second[0]->src[0]), cells, cache, value_columns);
    return values_[cache_tensor] = result;
}

Value Importer::attention(Tensor t) {
    // An F32 cache is cast for ggml's kernel, but ours read it as it is.
    const auto uncast = [](Tensor side) { return side->op == GGML_OP_CPY ? side->src[0] : side; };
    const Tensor q = t->src[0], k = uncast(t->src[1]), v = uncast(t->src[2]), mask = t->src[3];
    if (mask && mask->op != GGML_OP_NONE) return sparse_attention(t, k, v);
    const auto holds_keys = [&](const AttentionCache& table) {
        return std::ranges::any_of(table.cache().get_layer_ids(), [&](int layer) {
            return table.cache().get_k_storage(layer) == viewed(k);
        });
    };
    const int cache = std::ranges::find_if(memory_.tables, holds_keys) - memory_.tables.begin();
    expect_plain(cache < std::ssize(memory_.tables) && mask, t);

    Mask visible = memory_.tables[cache].mask();
    visible.cache = cache;
    visible.group = q->ne[2] / k->ne[2];
    const Value queries = value(q);
    const int value_columns = v->ne[0] * v->ne[2];
    const bool latent = viewed(k) == viewed(v);  // then the values are the start of the keys
    const Value keys = borrowed ? Value{} : stored(viewed(k), cache, latent ? value_columns : 0),
                values = borrowed ? Value{} : stored(viewed(v), cache, value_columns);
    AttentionLaunch launch{.keys = heads_of(k, 2, t),
                           .values = heads_of(v, 2, t),
                           .key_heads = static_cast<int>(k->ne[2]),
                           .cells = memory_.tables[cache].map(),
                           .scale = parameter(t, 0),
                           .soft_cap = parameter(t, 2)};
    if (borrowed) {
        const AttentionCache& table = borrowed->tables.at(cache);
        require<Unsupported>(table.last_keys.cols, kOnAnotherDevice);
        launch.keys = table.last_keys;
        launch.values = table.last_values;
        launch.cells = table.map();
    }
    if (const float max_bias = parameter(t, 1); max_bias > 0) {
        launch.slopes = graph_.constant(alibi_slopes(q->ne[2], max_bias)).weights;
    }
    return graph_.attention(launch, visible, queries, keys, values, value(t->src[4]));
}

// The layer as Qwen3.5 and Qwen3-Next have it: q, k and v are the three parts of silu(conv(mixed)), and q and
// k go through scale(rms_norm()), which is an L2 norm.
Value Importer::delta_rule(Tensor t) {
    const Tensor v = t->src[2], log_decay = t->src[3], silu = viewed(v);
    const bool repeated = viewed(t->src[0])->op == GGML_OP_REPEAT;
    const auto scaled = [&](Tensor side) { return viewed(repeated ? input_of(side, GGML_OP_REPEAT) : side); };
    const auto norm = [&](Tensor side) { return input_of(scaled(side), GGML_OP_SCALE); };
    const Tensor q = input_of(norm(t->src[0]), GGML_OP_RMS_NORM),
                 k = input_of(norm(t->src[1]), GGML_OP_RMS_NORM);
    const int width = v->ne[0], key_heads = k->ne[1];
    expect_plain(silu->op == GGML_OP_UNARY && ggml_get_unary_op(silu) == GGML_UNARY_OP_SILU &&
                     viewed(q) == silu && viewed(k) == silu && offset_in_viewed(q) == 0 &&
                     offset_in_viewed(k) == key_heads * width &&
                     offset_in_viewed(v) == 2 * key_heads * width &&
                     (!repeated || input_of(t->src[0], GGML_OP_REPEAT)->ne[1] == 1),
                 t);
    for (Tensor side : {t->src[0], t->src[1]})
        expect_plain(parameter(scaled(side), 0) == 1 / std::sqrt(static_cast<float>(width)), t);

    const Tensor conv = silu->src[0], window = input_of(conv, GGML_OP_SSM_CONV);
    const Tensor conv_states = viewed(input_of(input_of(window, GGML_OP_CONCAT), GGML_OP_GET_ROWS));
    const Tensor states = viewed(input_of(t->src[5], GGML_OP_GET_ROWS));
    const Value weights = value(conv->src[1]);
    require<Unsupported>(holds(states), kOnAnotherDevice);
    expect_plain(states->type == GGML_TYPE_F32 && conv_states->type == GGML_TYPE_F32 &&
                     conv_states->ne[0] == (weights.width - 1) * weights.count,
                 t);
    const DeltaLaunch layer{.conv_weights = weights.weights,
                            .conv_states = static_cast<float*>(conv_states->data),
                            .states = static_cast<float*>(states->data),
                            .taps = weights.width,
                            .width = width,
                            .key_heads = key_heads,
                            .heads = static_cast<int>(v->ne[1]),
                            .neighbours_share = repeated,
                            .epsilon = parameter(norm(t->src[0]), 0) * width};
    expect_plain(window->src[1]->op == GGML_OP_TRANSPOSE, t);
    const Value mixed = value(window->src[1]->src[0]), decay = value(log_decay);
    return graph_.delta_rule(layer, mixed, decay, value(t->src[4]));
}

// Where the slots keep a recurrent state of which `t` is llama.cpp's copy.
RecurrenceLaunch Importer::recurrence_on(Tensor t, RecurrenceLaunch::Kind kind) const {
    const bool copied = viewed(t)->op == GGML_OP_GET_ROWS;
    const Tensor states = viewed(copied ? viewed(t)->src[0] : t);
    expect_plain(states->op == GGML_OP_NONE && states->type == GGML_TYPE_F32, viewed(t));
    require<Unsupported>(holds(states), kOnAnotherDevice);
    return {.kind = kind,
            .states = static_cast<float*>(states->data) + offset_in_viewed(t),
            .slot_stride = states->ne[0],
            .width = static_cast<int>(t->ne[0])};
}

// llama.cpp convolves the kept inputs of earlier tokens, joined to this one's.
Value Importer::convolution(Tensor t) {
    const Tensor window = viewed(t->src[0]), weights = t->src[1];
    expect_plain(window->op == GGML_OP_CONCAT && window->src[0]->ne[0] == weights->ne[0] - 1 &&
                     weights->ne[0] > 1 && weights->type == GGML_TYPE_F32,
                 t);
    RecurrenceLaunch layer = recurrence_on(window->src[0], RecurrenceLaunch::kConvolution);
    layer.weights = static_cast<const float*>(matrix(weights).data);
    layer.heads = weights->ne[1];
    return graph_.recurrence(layer, {value(window->src[1])}).in_vectors_of(t->ne[0]);
}

// One token's column of such a window, from which llama.cpp puts a dilated convolution together.
Value Importer::tap_of_window(Tensor t) {
    const Tensor window = viewed(t);
    const int lag = window->ne[0] - 1 - offset_in_viewed(t);
    expect_plain(window->src[1]->ne[0] == 1 && lag >= 0 && t->ne[0] == window->ne[1] && ggml_nrows(t) == 1 &&
                     t->nb[0] == window->nb[1],
                 t);
    return graph_.earlier(value(window->src[1]->src[0]), {lag}, source_.slots());
}

Value Importer::selective_scan(Tensor t) {
    const Tensor x = t->src[1], rates = t->src[3];
    expect_plain(rates->type == GGML_TYPE_F32, t);
    RecurrenceLaunch layer = recurrence_on(t->src[0], RecurrenceLaunch::kSelectiveScan);
    layer.weights = static_cast<const float*>(matrix(rates).data);
    layer.heads = x->ne[1];
    layer.head_rows = x->ne[0];
    layer.groups = t->src[4]->ne[1];
    layer.decay_per_column = rates->ne[0] > 1;
    const Value step = graph_.apply(ops::activate(Function::kSoftplus), value(t->src[2]));
    return graph_.recurrence(layer, {value(x), step, value(t->src[4]), value(t->src[5])});
}

// The delta rule with a decay for each channel, as Kimi's models have it. Its convolutions are ops of their
// own.
Value Importer::channel_delta_rule(Tensor t) {
    const Tensor q = t->src[0], k = t->src[1], v = t->src[2];
    expect_plain(ggml_are_same_shape(q, v) && ggml_are_same_shape(k, v) && ggml_are_same_shape(t->src[3], v),
                 t);
    RecurrenceLaunch layer = recurrence_on(t->src[5], RecurrenceLaunch::kDeltaRule);
    layer.heads = v->ne[1];
    layer.head_rows = v->ne[0];
    const Value decay = graph_.apply(ops::activate(Function::kExp), value(t->src[3]));
    return graph_.recurrence(layer, {value(q), value(k), value(v), decay, value(t->src[4])});
}

}  // namespace pydflash
