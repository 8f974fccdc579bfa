#include "speculation/backbone/draft_graph.h"

#include "speculation/backbone/dflash.h"

namespace pydflash {
namespace {

class GgmlBuilder {
public:
    using Tensor = ggml_tensor*;
    static constexpr float kHeadroom = pydflash::kHeadroom;

    GgmlBuilder(DraftGraph& graph, ggml_backend_t backend, const Network& network,
                const DraftGraph::Shape& shape)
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
        positions_ = graph_.new_positions;
        entries_ = graph_.new_entries;
        DFlash(*this, network_).take_in_features(graph_.features);
    }

    void run_block() {
        const int rows = model_.block * shape_.slots;
        ggml_tensor* x = graph_.embeddings = graph_.input(GGML_TYPE_F32, model_.hidden, rows);
        graph_.positions = graph_.input(GGML_TYPE_I32, rows);
        graph_.block_entries = graph_.input(GGML_TYPE_I32, model_.block);
        positions_ = graph_.positions;
        entries_.assign(network_.caches.size(), graph_.block_entries);
        graph_.hidden = graph_.output(DFlash(*this, network_).run_block(x));
    }

    Tensor weights(Tensor tensor) const { return tensor; }

    Tensor matmul(Tensor w, Tensor x) {
        Tensor y = ggml_mul_mat(g_, w, x);
        ggml_prec_set_acc(y, GGML_PREC_F32);
        return y;
    }

    Tensor add(Tensor v, Tensor x) { return ggml_add(g_, v, x); }
    Tensor multiply(Tensor v, Tensor x) { return ggml_mul(g_, v, x); }
    Tensor scale(Tensor v, float factor) { return ggml_scale(g_, v, factor); }
    Tensor rms_norm(Tensor v, float eps) { return ggml_rms_norm(g_, v, eps); }

    Tensor heads(Tensor v) {
        return ggml_reshape_3d(g_, v, model_.head_width, v->ne[0] / model_.head_width, v->ne[1]);
    }

    Tensor rope(Tensor v) {
        const Rope& rope = model_.rope;
        return ggml_rope_ext(g_, v, positions_, network_.weight("rope_freqs.weight"), model_.rope_width,
                             GGML_ROPE_TYPE_NEOX, rope.original_context, rope.base, rope.scale, rope.yarn,
                             rope.gain, rope.beta_fast, rope.beta_slow);
    }

    Tensor gate(Tensor gate, Tensor up, bool gelu) {
        return ggml_glu_split(g_, gate, up, gelu ? GGML_GLU_OP_GEGLU : GGML_GLU_OP_SWIGLU);
    }

    // Gives all of the layer's keys or values.
    Tensor store(int layer, int side, Tensor v) {
        const auto [cache, place] = network_.places[layer];
        Tensor all = network_.ring(cache).view(g_, place, side, shape_.first_slot, shape_.slots);
        Tensor entries = entries_[cache];
        graph_.add(ggml_set_rows(g_, all, ggml_reshape_3d(g_, v, all->ne[0], entries->ne[0], shape_.slots),
                                 entries));
        return all;
    }

    Tensor attention(int layer, Tensor q, Tensor keys, Tensor values, Tensor sinks) {
        const int width = model_.head_width, cache = network_.places[layer].first,
                  entries = shape_.entries[cache];
        ggml_tensor*& flat_mask = graph_.masks[{cache, model_.layers[layer].causal}];
        if (!flat_mask) flat_mask = graph_.input(GGML_TYPE_F16, entries, model_.block * shape_.slots);
        ggml_tensor* mask = ggml_reshape_4d(g_, flat_mask, entries, model_.block, 1, shape_.slots);

        const auto by_head = [&](ggml_tensor* all) {
            return ggml_view_4d(g_, all, width, entries, model_.kv_heads, shape_.slots, all->nb[1],
                                width * all->nb[0], all->nb[2], 0);
        };
        ggml_tensor *k = by_head(keys), *v = by_head(values);
        q = ggml_permute(g_, ggml_reshape_4d(g_, q, width, model_.heads, model_.block, shape_.slots), 0, 2, 1,
                         3);

        const float scale = model_.attention_scale;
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
        return ggml_reshape_2d(g_, mixed, width * model_.heads, model_.block * shape_.slots);
    }

    // A sublayer's two convolutions, as a function of the side and the input.
    auto convolutions(Tensor base, Tensor varying) {
        const int group = model_.conv_group, groups = model_.hidden / group, filters = 2 * model_.conv_taps;
        const int rows = varying->ne[1];
        Tensor delta = ggml_reshape_4d(g_, varying, 1, groups, filters, rows);
        Tensor kernel = ggml_add(g_, ggml_repeat_4d(g_, delta, group, groups, filters, rows),
                                 ggml_reshape_3d(g_, base, group, groups, filters));
        return [=, this](int side, Tensor x) { return convolve(kernel, side, x); };
    }

private:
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

    // Of the rows that are being written down: their positions, and their entries in each cache.
    Tensor positions_ = nullptr;
    std::vector<Tensor> entries_;
};

}  // namespace

DraftGraph::DraftGraph(ggml_backend_t backend, const Network& network, const Shape& shape)
    : Graph(backend, 32 + network.model.layers.size() * (128 + 20 * network.model.conv_taps)) {
    GgmlBuilder builder(*this, backend, network, shape);
    if (shape.new_rows) builder.take_in_features();
    if (!shape.entries.empty()) builder.run_block();
    allocate();
}

}  // namespace pydflash
