#include "target/trace.h"

#include <ggml-impl.h>
#include <llama-kv-cache.h>
#include <llama-model.h>

#include "core/checks.h"
#include "core/test_hooks.h"
#include "pass/rope.h"

namespace pydflash {
namespace {

using Tensor = const ggml_tensor*;
using Input = TokenGraph::Input;

[[noreturn]] void refuse(Tensor t, const char* how = "") {
    throw Unsupported(concat("pydflash has no kernel for its op ", ggml_op_desc(t), how));
}

void expect_plain(bool plain, Tensor t) {
    if (!plain) refuse(t, " in this form");
}

bool is_view(Tensor t) {
    return t->op == GGML_OP_VIEW || t->op == GGML_OP_RESHAPE || t->op == GGML_OP_PERMUTE ||
           t->op == GGML_OP_TRANSPOSE;
}

// The tensor that a chain of views looks into, and where in it the last view starts, in floats.
Tensor viewed(Tensor t) {
    return is_view(t) ? viewed(t->src[0]) : t;
}

int offset_in_viewed(Tensor t) {
    return (t->view_offs - viewed(t)->view_offs) / sizeof(float);
}

// The first input of `t`, which must be this op behind any views.
Tensor input_of(Tensor t, ggml_op op) {
    expect_plain(viewed(t)->op == op, viewed(t));
    return viewed(t)->src[0];
}

float parameter(Tensor t, int i) {
    return ggml_get_op_params_f32(t, i);
}

Function function_of(Tensor t) {
    switch (ggml_get_unary_op(t)) {
        case GGML_UNARY_OP_SILU: return Function::kSilu;
        case GGML_UNARY_OP_SIGMOID: return Function::kSigmoid;
        case GGML_UNARY_OP_TANH: return Function::kTanh;
        case GGML_UNARY_OP_RELU: return Function::kRelu;
        case GGML_UNARY_OP_GELU: return Function::kGelu;
        case GGML_UNARY_OP_GELU_ERF: return Function::kGeluErf;
        case GGML_UNARY_OP_GELU_QUICK: return Function::kGeluQuick;
        case GGML_UNARY_OP_SOFTPLUS: return Function::kSoftplus;
        case GGML_UNARY_OP_EXP: return Function::kExp;
        default: refuse(t);
    }
}

// For some models, llama.cpp divides the input of the experts' last product by a power of two, and multiplies
// the result by it, so that float16 does not overflow. Our products scale their inputs themselves.
bool is_overflow_guard(Tensor t) {
    for (std::string_view op : {"EXP", "SCALE", "CLAMP", "CEIL", "SCALE", "LOG", "SCALE", "POOL_1D", "ABS"}) {
        if (ggml_op_desc(t) != op) return false;
        t = t->src[0];
    }
    return true;
}

Step activation(Function function) {
    return {Op::kActivate, static_cast<int>(function)};
}

// Whether M-RoPE turns a pair by the fourth position, which is 0 for text.
bool stands_still(int pair, const int32_t* sections, bool interleaved) {
    const int three = sections[0] + sections[1] + sections[2], place = pair % (three + sections[3]);
    return interleaved ? place >= 3 * sections[place % 3] : place >= three;
}

}  // namespace

Tracer::Tracer(const TargetModel& model, const TokenGraph& source, const MemoryParts& memory, RowGraph& graph)
    : model_(model), source_(source), memory_(memory), graph_(graph) {
    for (int i = 0; i < ggml_graph_n_nodes(source.graph()); i++) {
        const Tensor node = ggml_graph_node(source.graph(), i);
        if (node->op == GGML_OP_SET_ROWS && !cache_writes_.emplace(node->view_src, node).second)
            throw Unsupported("it writes to one cache twice");
    }
}

Value Tracer::value(Tensor t) {
    if (!t) return {};
    if (const auto known = values_.find(t); known != values_.end()) return known->second;
    const char* skipped = test_hooks().skipped_op;
    if (skipped && std::string_view(skipped) == ggml_op_desc(t)) return values_[t] = value(t->src[0]);
    return values_[t] = translate(t);
}

Value Tracer::translate(Tensor t) {
    expect_plain(t->type == GGML_TYPE_F32 || (t->type == GGML_TYPE_I32 && viewed(t)->op == GGML_OP_ARGSORT),
                 t);
    if (is_view(t)) return view(t);
    const auto apply = [&](Step step) { return graph_.apply(step, value(t->src[0])); };
    switch (t->op) {
        case GGML_OP_NONE: return leaf(t);
        case GGML_OP_CONT:
        case GGML_OP_DUP: return graph_.contiguous(value(t->src[0])).in_vectors_of(t->ne[0]);
        case GGML_OP_GET_ROWS: return rows(t);
        case GGML_OP_CONCAT: {
            expect_plain(ggml_nrows(t) == 1, t);
            const Value first = value(t->src[0]);
            return graph_.concatenated(first, value(t->src[1]));
        }
        case GGML_OP_ADD:
            if (const Value sum = sum_of_experts(t)) return sum;
            return binary(Op::kAdd, t);
        case GGML_OP_MUL: return binary(Op::kMultiply, t);
        case GGML_OP_DIV:
            if (const Value shares = normalized(t)) return shares;
            return binary(Op::kDivide, t);
        case GGML_OP_ADD_ID: {
            const Value v = value(t->src[0]), biases = value(t->src[1]);
            return graph_.apply({Op::kAddExpertBias, 0, biases.count, v.width}, v, biases, value(t->src[2]));
        }
        case GGML_OP_SCALE: return apply({.op = Op::kAffine, .a = parameter(t, 0), .b = parameter(t, 1)});
        case GGML_OP_CLAMP: return apply({.op = Op::kClamp, .a = parameter(t, 0), .b = parameter(t, 1)});
        case GGML_OP_UNARY: return apply(activation(function_of(t)));
        case GGML_OP_SQR: return apply(activation(Function::kSquare));
        case GGML_OP_SQRT: return apply(activation(Function::kSqrt));
        case GGML_OP_GLU: return gate(t);
        case GGML_OP_RMS_NORM: return apply({.op = Op::kRmsNorm, .a = parameter(t, 0)});
        case GGML_OP_NORM: return apply({.op = Op::kLayerNorm, .a = parameter(t, 0)});
        case GGML_OP_SOFT_MAX:
            expect_plain(!t->src[1] && !t->src[2] && parameter(t, 0) == 1, t);
            return apply({Op::kSoftmax});
        case GGML_OP_ARGSORT:
            expect_plain(ggml_get_op_params_i32(t, 0) == GGML_SORT_ORDER_DESC && t->ne[0] <= 1024, t);
            return apply({Op::kArgsort});
        case GGML_OP_ROPE: return rope(t);
        case GGML_OP_MUL_MAT:
        case GGML_OP_MUL_MAT_ID: return product(t);
        case GGML_OP_FLASH_ATTN_EXT: return attention(t);
        case GGML_OP_GATED_DELTA_NET: return delta_rule(t);
        default: refuse(t);
    }
}

// Results are laid out as ggml's are, so a view keeps its offset and strides. Its outer axes must make one.
Value Tracer::view(Tensor t) {
    const Value whole = value(viewed(t));
    int count = 1, stride = t->ne[0];
    for (int axis = 1; axis < GGML_MAX_DIMS; axis++) {
        if (t->ne[axis] == 1) continue;
        if (count == 1) stride = t->nb[axis] / sizeof(float);
        expect_plain(t->nb[axis] == sizeof(float) * stride * count, t);
        count *= t->ne[axis];
    }
    const int offset = offset_in_viewed(t), end = offset + (count - 1) * stride + t->ne[0];
    expect_plain((t->nb[0] == sizeof(float) || t->ne[0] == 1) && ggml_is_contiguous(viewed(t)) &&
                     whole.contiguous() && end <= whole.size(),
                 t);
    return whole.part(offset, t->ne[0], count, stride);
}

Value Tracer::leaf(Tensor t) {
    if (source_.input(t) == Input::kEmbeddingScale) return graph_.constant({source_.embedding_scale()});
    if (source_.input(t) == Input::kMtpState) return mtp_state;
    const Matrix weights = matrix(t);
    return Value::of(static_cast<const float*>(weights.data), weights.cols, weights.rows);
}

Matrix Tracer::matrix(Tensor t, bool may_be_on_host) const {
    const Tensor owner = viewed(t);
    require<Unsupported>(
        owner->op == GGML_OP_NONE && owner->buffer && ggml_is_contiguous(t) &&
            ggml_backend_buffer_get_usage(owner->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS,
        "it takes ", owner->name[0] ? owner->name : "an input", " where pydflash's kernels want weights");
    Matrix found{t->data, t->type, static_cast<int>(ggml_nrows(t)), static_cast<int>(t->ne[0]), t->nb[1]};
    const bool on_host = ggml_backend_buffer_is_host(owner->buffer);
    if (model_.holds(owner) || (may_be_on_host && on_host)) return found;

    // llama.cpp leaves weights on the host where its GPU backend has no kernel for them. Ours may have one.
    require<Unsupported>(on_host && model_.get()->devices.size() == 1 && model_.wholly_on_gpus(),
                         "its layers are not all on one device");
    if (!model_.trial()) found.data = graph_.on_device(t->data, ggml_nbytes(t));
    return found;
}

Value Tracer::binary(Op op, Tensor t) {
    const Value v = value(t->src[0]);
    if (op != Op::kAdd && is_overflow_guard(t->src[1])) return v;
    return graph_.apply({op}, v, value(t->src[1]));
}

// llama.cpp adds up the experts' results view by view, after it has weighted them.
Value Tracer::sum_of_experts(Tensor t) {
    const Tensor all = viewed(t->src[1]);
    const int used = all->ne[1];
    if (used < 2 || all->ne[0] != t->ne[0] || ggml_nrows(all) != used || ggml_nrows(t) != 1) return {};
    Tensor rest = t;
    for (int i = used - 1; i >= 0; rest = rest->src[0], i--) {
        const Tensor term = i == 0 ? rest : rest->op == GGML_OP_ADD ? rest->src[1] : nullptr;
        if (!term || !is_view(term) || viewed(term) != all || offset_in_viewed(term) != i * all->ne[0])
            return {};
    }
    const bool weighted = all->op == GGML_OP_MUL && all->src[1]->ne[0] == 1 && all->src[1]->ne[1] == used;
    const Value terms = value(weighted ? all->src[0] : all);
    return graph_.source({Op::kSumVectors, 0, used}, terms.width, 1, terms,
                         weighted ? value(all->src[1]) : Value{});
}

// The router's weights over their sum, which is kept from zero by a floor or an epsilon.
Value Tracer::normalized(Tensor t) {
    Tensor sum = t->src[1];
    Step step{.op = Op::kNormalize, .b = -INFINITY};
    if (sum->op == GGML_OP_CLAMP && parameter(sum, 1) == INFINITY) {
        step.b = parameter(sum, 0), sum = sum->src[0];
    } else if (sum->op == GGML_OP_SCALE && parameter(sum, 0) == 1) {
        step.a = parameter(sum, 1), sum = sum->src[0];
    }
    return sum->op == GGML_OP_SUM_ROWS && sum->src[0] == t->src[0] ? graph_.apply(step, value(t->src[0]))
                                                                   : Value{};
}

Value Tracer::gate(Tensor t) {
    Value gate = value(t->src[0]), up = value(t->src[1]);
    if (!up) {
        const int width = t->ne[0], swapped = ggml_get_op_params_i32(t, 1);
        up = gate.part(swapped ? 0 : width, width, gate.count, gate.stride);
        gate = gate.part(swapped ? width : 0, width, gate.count, gate.stride);
    }
    const auto apply = [&](Function function, Gating gating = Gating::kPlain) {
        return graph_.apply(
            {Op::kGate, static_cast<int>(function), static_cast<int>(gating), 0, 0, parameter(t, 3)}, gate,
            up);
    };
    switch (ggml_get_glu_op(t)) {
        case GGML_GLU_OP_SWIGLU: return apply(Function::kSilu);
        case GGML_GLU_OP_GEGLU: return apply(Function::kGelu);
        case GGML_GLU_OP_REGLU: return apply(Function::kRelu);
        case GGML_GLU_OP_GEGLU_ERF: return apply(Function::kGeluErf);
        case GGML_GLU_OP_GEGLU_QUICK: return apply(Function::kGeluQuick);
        case GGML_GLU_OP_SWIGLU_CLAMP: return apply(Function::kSilu, Gating::kClamped);
        case GGML_GLU_OP_SWIGLU_OAI:
            expect_plain(parameter(t, 2) == 1.702f, t);
            return apply(Function::kGeluQuick, Gating::kClampedPlusOne);
        default: refuse(t);
    }
}

Value Tracer::rows(Tensor t) {
    const Tensor table = t->src[0];
    const Input input = source_.input(viewed(t->src[1]));
    if (input == Input::kOutputRows) return graph_.contiguous(value(table));  // every row is an output
    if (input == Input::kToken || input == Input::kPosition) {
        const Matrix rows = matrix(table, /*may_be_on_host=*/true);
        return graph_.lookup(rows, !model_.holds(viewed(table)), input == Input::kPosition);
    }
    // A value for each of the chosen experts.
    const Value values = value(table), ids = value(t->src[1]);
    expect_plain(
        values.width == 1 && values.contiguous() && ids.count == 1 && ggml_nrows(table) == table->ne[1], t);
    return graph_.source({Op::kGather, 0, values.count}, 1, ids.width, values, ids);
}

Value Tracer::product(Tensor t) {
    const Value x = value(t->src[1]);
    if (t->op == GGML_OP_MUL_MAT_ID)
        return graph_.expert_product(matrix(t->src[0]), t->src[0]->ne[2], x, value(t->src[2]));
    if (ggml_get_op_params_i32(t, 1) == GGML_HINT_SRC0_IS_HADAMARD) return graph_.apply({Op::kHadamard}, x);
    expect_plain(ggml_nrows(t->src[0]) == t->src[0]->ne[1] && !ggml_get_op_params_i32(t, 1), t);
    return graph_.product(matrix(t->src[0]), x);
}

Value Tracer::rope(Tensor t) {
    const int32_t* integers = t->op_params;
    const int dims = integers[1], mode = integers[2];
    const bool known_mode = mode == GGML_ROPE_TYPE_NORMAL || mode == GGML_ROPE_TYPE_NEOX ||
                            mode == GGML_ROPE_TYPE_MROPE || mode == GGML_ROPE_TYPE_IMROPE;
    expect_plain(source_.input(t->src[1]) == Input::kPosition && known_mode && !integers[0] && !integers[15],
                 t);
    const Rope rope{parameter(t, 5), parameter(t, 6),  parameter(t, 7), parameter(t, 8),
                    parameter(t, 9), parameter(t, 10), integers[4],     ggml_rope_get_truncate(t)};
    std::vector<float> divisors;
    if (t->src[2] && t->src[2]->data) {
        divisors.resize(dims / 2);
        ggml_backend_tensor_get(t->src[2], divisors.data(), 0, divisors.size() * sizeof(float));
    }
    std::vector<float> frequencies = rope.frequencies(dims, divisors);
    for (int pair = 0; pair < dims / 2 && mode & GGML_ROPE_TYPE_MROPE; pair++) {
        if (stands_still(pair, integers + 11, mode == GGML_ROPE_TYPE_IMROPE)) frequencies[pair] = 0;
    }
    const Value v = value(t->src[0]);
    if (!dims) return graph_.contiguous(v);
    return graph_.apply({Op::kRope, mode == GGML_ROPE_TYPE_NORMAL, dims / 2}, v,
                        graph_.angles(frequencies, rope.magnitude()));
}

// Layers may share a cache, which only the first of them writes.
Value Tracer::stored(Tensor cache_tensor, int cache) {
    if (const auto known = values_.find(cache_tensor); known != values_.end()) return known->second;
    const auto write = cache_writes_.find(cache_tensor);
    require<Unsupported>(write != cache_writes_.end(), "it reads a cache that it does not write");
    require<Unsupported>(model_.holds(cache_tensor), "its layers are not all on one device");
    require<Unsupported>(write->second->src[0]->ne[0] == cache_tensor->ne[0], "flash attention is off");
    const Matrix cells{cache_tensor->data, cache_tensor->type, 0, static_cast<int>(cache_tensor->ne[0]),
                       cache_tensor->nb[1]};
    const Value result = graph_.store_in_cache(value(write->second->src[0]), cells, cache);
    return values_[cache_tensor] = result;
}

Value Tracer::attention(Tensor t) {
    // An F32 cache is cast for ggml's kernel, but ours read it as it is.
    const auto uncast = [](Tensor side) { return side->op == GGML_OP_CPY ? side->src[0] : side; };
    const Tensor q = t->src[0], k = uncast(t->src[1]), v = uncast(t->src[2]), mask = t->src[3];
    const auto holds_keys = [&](const CellTable& table) {
        return std::ranges::any_of(table.cache().get_layer_ids(), [&](int layer) {
            return table.cache().get_k_storage(layer) == viewed(k);
        });
    };
    const int cache = std::ranges::find_if(memory_.tables, holds_keys) - memory_.tables.begin();
    expect_plain(
        cache < std::ssize(memory_.tables) && mask && mask->op == GGML_OP_NONE && parameter(t, 1) == 0, t);

    Mask visible = memory_.tables[cache].mask();
    visible.cache = cache;
    visible.group = q->ne[2] / k->ne[2];
    const Value queries = value(q), keys = stored(viewed(k), cache), values = stored(viewed(v), cache);
    const auto heads_of = [&](Tensor side) {
        expect_plain(side->nb[2] == ggml_row_size(side->type, side->ne[0]) && !side->view_offs, t);
        return Matrix{viewed(side)->data, side->type, 0, static_cast<int>(side->ne[0]), viewed(side)->nb[1]};
    };
    const AttentionLaunch launch{.keys = heads_of(k),
                                 .values = heads_of(v),
                                 .key_heads = static_cast<int>(k->ne[2]),
                                 .cells = memory_.tables[cache].map(),
                                 .scale = parameter(t, 0),
                                 .soft_cap = parameter(t, 2)};
    return graph_.attention(launch, visible, queries, keys, values, value(t->src[4]));
}

// The layer as Qwen3.5 and Qwen3-Next have it: q, k and v are the three parts of silu(conv(mixed)), and q and
// k go through scale(rms_norm()), which is an L2 norm.
Value Tracer::delta_rule(Tensor t) {
    const Tensor v = t->src[2], log_decay = t->src[3], silu = viewed(v);
    const bool repeated = viewed(t->src[0])->op == GGML_OP_REPEAT;
    const auto scaled = [&](Tensor side) { return viewed(repeated ? input_of(side, GGML_OP_REPEAT) : side); };
    const auto norm = [&](Tensor side) { return input_of(scaled(side), GGML_OP_SCALE); };
    const Tensor q = input_of(norm(t->src[0]), GGML_OP_RMS_NORM),
                 k = input_of(norm(t->src[1]), GGML_OP_RMS_NORM);
    const int width = v->ne[0], key_heads = k->ne[1];
    expect_plain(silu->op == GGML_OP_UNARY && function_of(silu) == Function::kSilu && viewed(q) == silu &&
                     viewed(k) == silu && offset_in_viewed(q) == 0 &&
                     offset_in_viewed(k) == key_heads * width &&
                     offset_in_viewed(v) == 2 * key_heads * width && log_decay->ne[0] == 1 &&
                     (!repeated || input_of(t->src[0], GGML_OP_REPEAT)->ne[1] == 1),
                 t);
    for (Tensor side : {t->src[0], t->src[1]})
        expect_plain(parameter(scaled(side), 0) == 1 / std::sqrt(static_cast<float>(width)), t);

    const Tensor conv = silu->src[0], window = input_of(conv, GGML_OP_SSM_CONV);
    const Tensor conv_states = viewed(input_of(input_of(window, GGML_OP_CONCAT), GGML_OP_GET_ROWS));
    const Tensor states = viewed(input_of(t->src[5], GGML_OP_GET_ROWS));
    const Value weights = value(conv->src[1]);
    require<Unsupported>(model_.holds(states), "its layers are not all on one device");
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

}  // namespace pydflash
