#include "speculation/backbone/draft_graph.h"

#include "core/checks.h"

namespace pydflash {
namespace {

class Builder {
public:
    Builder(DraftGraph& graph, ggml_backend_t backend, const Network& network, const DraftGraph::Shape& shape)
        : graph_(graph),
          g_(graph),
          backend_(backend),
          network_(network),
          model_(network.model),
          shape_(shape) {}

    void take_in_features() {
        const int rows = shape_.new_rows * shape_.slots;
        graph_.features = graph_.input(GGML_TYPE_F32, model_.feature_width(), rows);
        graph_.new_positions = graph_.input(GGML_TYPE_I32, rows);
        for (size_t i = 0; i < network_.caches.size(); i++) {
            graph_.new_entries.push_back(graph_.input(GGML_TYPE_I32, shape_.new_rows, shape_.slots));
        }
        ggml_tensor* context = norm("enc.output_norm", linear("fc", graph_.features), kHeadroom * kHeadroom);
        for (size_t i = 0; i < model_.layers.size(); i++) {
            store(i, context, graph_.new_positions, graph_.new_entries[network_.places[i].first]);
        }
    }

    void run_block() {
        const int rows = model_.block * shape_.slots;
        ggml_tensor* x = graph_.embeddings = graph_.input(GGML_TYPE_F32, model_.hidden, rows);
        graph_.positions = graph_.input(GGML_TYPE_I32, rows);
        graph_.block_entries = graph_.input(GGML_TYPE_I32, model_.block);
        for (size_t i = 0; i < model_.layers.size(); i++) {
            x = sublayer(name(i, "attn"), name(i, "post_attention_norm"), x,
                         [&](ggml_tensor* y) { return attention(i, y); });
            x = sublayer(name(i, "ffn"), name(i, "post_ffw_norm"), x,
                         [&](ggml_tensor* y) { return mlp(i, y); });
            if (ggml_tensor* scale = network_.weight(name(i, "layer_output_scale.weight")))
                x = ggml_mul(g_, x, scale);
        }
        graph_.hidden = graph_.output(norm("output_norm", x));
    }

private:
    static std::string name(int layer, const char* part) { return concat("blk.", layer, ".", part); }

    ggml_tensor* linear(const std::string& name, ggml_tensor* x) {
        ggml_tensor* y = ggml_mul_mat(g_, network_.weight(name + ".weight"), x);
        ggml_prec_set_acc(y, GGML_PREC_F32);
        ggml_tensor* bias = network_.weight(name + ".bias");
        return bias ? ggml_add(g_, y, bias) : y;
    }

    ggml_tensor* norm(const std::string& name, ggml_tensor* x, float eps_scale = 1) {
        return ggml_mul(g_, ggml_rms_norm(g_, x, model_.eps * eps_scale), network_.weight(name + ".weight"));
    }

    ggml_tensor* heads(ggml_tensor* x) {
        return ggml_reshape_3d(g_, x, model_.head_width, x->ne[0] / model_.head_width, x->ne[1]);
    }

    ggml_tensor* rotated_heads(const std::string& name, ggml_tensor* projected, ggml_tensor* positions) {
        ggml_tensor* y = norm(name + "_norm", heads(projected));
        const Rope& rope = model_.rope;
        return ggml_rope_ext(g_, y, positions, network_.weight("rope_freqs.weight"), model_.rope_width,
                             GGML_ROPE_TYPE_NEOX, rope.original_context, rope.base, rope.scale, rope.yarn,
                             rope.gain, rope.beta_fast, rope.beta_slow);
    }

    ggml_tensor* cached(int layer, int side) {
        const auto [cache, place] = network_.places[layer];
        return network_.caches[cache].view(g_, place, side, shape_.first_slot, shape_.slots);
    }

    void store(int layer, ggml_tensor* x, ggml_tensor* positions, ggml_tensor* entries) {
        ggml_tensor* projected = linear(name(layer, "attn_k"), x);
        ggml_tensor* sides[] = {rotated_heads(name(layer, "attn_k"), projected, positions),
                                network_.weight(name(layer, "attn_v.weight"))
                                    ? linear(name(layer, "attn_v"), x)
                                    : ggml_rms_norm(g_, heads(projected), model_.eps)};
        if (model_.value_scale != 1) sides[1] = ggml_scale(g_, sides[1], model_.value_scale);
        for (int side = 0; side < 2; side++) {
            ggml_tensor* to = cached(layer, side);
            graph_.add(ggml_set_rows(
                g_, to, ggml_reshape_3d(g_, sides[side], to->ne[0], entries->ne[0], shape_.slots), entries));
        }
    }

    ggml_tensor* attention(int layer, ggml_tensor* x) {
        const int width = model_.head_width, cache = network_.places[layer].first,
                  entries = shape_.entries[cache];
        store(layer, x, graph_.positions, graph_.block_entries);
        ggml_tensor*& flat_mask = graph_.masks[{cache, model_.layers[layer].causal}];
        if (!flat_mask) flat_mask = graph_.input(GGML_TYPE_F16, entries, model_.block * shape_.slots);
        ggml_tensor* mask = ggml_reshape_4d(g_, flat_mask, entries, model_.block, 1, shape_.slots);

        const auto by_head = [&](ggml_tensor* all) {
            return ggml_view_4d(g_, all, width, entries, model_.kv_heads, shape_.slots, all->nb[1],
                                width * all->nb[0], all->nb[2], 0);
        };
        ggml_tensor *k = by_head(cached(layer, 0)), *v = by_head(cached(layer, 1));
        ggml_tensor* q =
            rotated_heads(name(layer, "attn_q"), linear(name(layer, "attn_q"), x), graph_.positions);
        q = ggml_permute(g_, ggml_reshape_4d(g_, q, width, model_.heads, model_.block, shape_.slots), 0, 2, 1,
                         3);

        const float scale = model_.attention_scale;
        ggml_tensor* sinks = network_.weight(name(layer, "attn_sinks.weight"));
        ggml_tensor* mixed = ggml_flash_attn_ext(g_, q, k, v, mask, scale, 0, 0);
        ggml_prec_set_acc(mixed, GGML_PREC_F32);
        ggml_flash_attn_ext_add_sinks(mixed, sinks);
        if (k->type == GGML_TYPE_F32 || !ggml_backend_supports_op(backend_, mixed)) {
            ggml_tensor* scores = ggml_mul_mat(g_, k, q);
            ggml_prec_set_acc(scores, GGML_PREC_F32);
            ggml_tensor* shares = ggml_soft_max_ext(g_, scores, mask, scale, 0);
            ggml_soft_max_add_sinks(shares, sinks);
            mixed = ggml_mul_mat(g_, ggml_cont(g_, ggml_transpose(g_, v)), shares);
            mixed = ggml_cont(g_, ggml_permute(g_, mixed, 0, 2, 1, 3));
        }
        return linear(name(layer, "attn_output"), ggml_reshape_2d(g_, mixed, width * model_.heads, x->ne[1]));
    }

    ggml_tensor* mlp(int layer, ggml_tensor* x) {
        ggml_tensor* inner =
            ggml_glu_split(g_, linear(name(layer, "ffn_gate"), x), linear(name(layer, "ffn_up"), x),
                           model_.gelu ? GGML_GLU_OP_GEGLU : GGML_GLU_OP_SWIGLU);
        return ggml_scale(g_, linear(name(layer, "ffn_down"), ggml_scale(g_, inner, kHeadroom)),
                          1 / kHeadroom);
    }

    // x + f(norm(x)), with DFlash2's convolutions on both sides of f, and Gemma's norm after it.
    template <class F>
    ggml_tensor* sublayer(const std::string& name, const std::string& post_norm, ggml_tensor* x, F f) {
        const auto residual = [&](ggml_tensor* y) {
            return ggml_add(g_, x, network_.weight(post_norm + ".weight") ? norm(post_norm, y) : y);
        };
        ggml_tensor* normed = norm(name + "_norm", x);
        if (!model_.conv_taps) return residual(f(normed));

        const int group = model_.conv_group, groups = model_.hidden / group, filters = 2 * model_.conv_taps;
        ggml_tensor* delta =
            ggml_reshape_4d(g_, linear(name + "_conv_proj", normed), 1, groups, filters, x->ne[1]);
        ggml_tensor* kernel =
            ggml_add(g_, ggml_repeat_4d(g_, delta, group, groups, filters, x->ne[1]),
                     ggml_reshape_3d(g_, network_.weight(name + "_conv_base"), group, groups, filters));
        return residual(convolve(kernel, 1, f(convolve(kernel, 0, normed))));
    }

    ggml_tensor* convolve(ggml_tensor* kernel, int side, ggml_tensor* x) {
        const int width = model_.hidden, block = model_.block, slots = shape_.slots, taps = model_.conv_taps;
        ggml_tensor* padded =
            ggml_pad_ext(g_, ggml_reshape_3d(g_, x, width, block, slots), 0, 0, taps - 1, 0, 0, 0, 0, 0);
        ggml_tensor* sum = nullptr;
        for (int tap = 0; tap < taps; tap++) {
            ggml_tensor* term =
                ggml_mul(g_,
                         ggml_view_3d(g_, padded, width, block, slots, padded->nb[1], padded->nb[2],
                                      (taps - 1 - tap) * padded->nb[1]),
                         ggml_view_3d(g_, kernel, width, block, slots, kernel->nb[3], block * kernel->nb[3],
                                      (side * taps + tap) * kernel->nb[2]));
            sum = sum ? ggml_add(g_, sum, term) : term;
        }
        return ggml_reshape_2d(g_, sum, width, block * slots);
    }

    DraftGraph& graph_;
    ggml_context* g_;
    ggml_backend_t backend_;
    const Network& network_;
    const BackboneModel& model_;
    const DraftGraph::Shape& shape_;
};

}  // namespace

DraftGraph::DraftGraph(ggml_backend_t backend, const Network& network, const Shape& shape)
    : Graph(backend, 32 + network.model.layers.size() * (128 + 20 * network.model.conv_taps)) {
    Builder builder(*this, backend, network, shape);
    if (shape.new_rows) builder.take_in_features();
    if (!shape.entries.empty()) builder.run_block();
    allocate();
}

}  // namespace pydflash
