#include "llama/importer.h"

#include <llama-model.h>

#include <cfloat>
#include <numeric>

#include "core/test_hooks.h"
#include "llama/host_weights.h"
#include "llama/importer_helpers.h"
#include "llama/rope.h"

namespace pydflash {

using namespace importing;

namespace {

using Input = TokenGraph::Input;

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

// For some models, llama.cpp divides the input of the experts' last matmul by a power of two, and multiplies
// the result by it, so that float16 does not overflow. Our matmuls scale their inputs themselves.
bool is_overflow_guard(Tensor t) {
    for (std::string_view op : {"EXP", "SCALE", "CLAMP", "CEIL", "SCALE", "LOG", "SCALE", "POOL_1D", "ABS"}) {
        if (ggml_op_desc(t) != op) return false;
        t = t->src[0];
    }
    return true;
}

// Whether it joins a recurrent layer's kept inputs to this token's, with a row for each channel.
bool is_window(Tensor t) {
    return t->op == GGML_OP_CONCAT && !ggml_get_op_params_i32(t, 0) && t->src[1]->op == GGML_OP_TRANSPOSE &&
           viewed(t->src[0])->op == GGML_OP_GET_ROWS &&
           viewed(viewed(t->src[0])->src[0])->op == GGML_OP_NONE && !is_weights(viewed(t->src[0])->src[0]);
}

// Which of its four positions M-RoPE turns a pair by.
int rope_axis(int pair, const int32_t* sections, bool interleaved) {
    int place = pair % (sections[0] + sections[1] + sections[2] + sections[3]), axis = 0;
    if (interleaved) return place < 3 * sections[place % 3] ? place % 3 : 3;
    while (place >= sections[axis]) place -= sections[axis++];
    return axis;
}

}  // namespace

Importer::Importer(const TargetModel& model, const LayerRange& layers, const TokenGraph& source,
                   const MemoryParts& memory, RowGraph& graph)
    : model_(model), layers_(layers), source_(source), memory_(memory), graph_(graph) {
    for (int i = 0; i < ggml_graph_n_nodes(source.graph()); i++) {
        const Tensor node = ggml_graph_node(source.graph(), i);
        if (node->op == GGML_OP_SET_ROWS) cache_writes_[node->view_src].push_back(node);
    }
}

Value Importer::value(Tensor t) {
    if (!t) return {};
    if (const auto known = values_.find(t); known != values_.end()) return known->second;
    const char* skipped = test_hooks().skipped_op;
    if (skipped && std::string_view(skipped) == ggml_op_desc(t)) return values_[t] = value(t->src[0]);
    Value result;
    try {
        result = translate(t);
    } catch (const LackedOp& lacked) {
        if (lacked.op != t || !(result = on_ggml(t))) throw;
    }
    return values_[t] = t == source_.input_embeddings() ? token_or_image(result) : result;
}

Value Importer::translate(Tensor t) {
    if (const char* lacked = test_hooks().lacked_op; lacked && std::string_view(lacked) == ggml_op_desc(t))
        refuse(t);
    expect_plain(t->type == GGML_TYPE_F32 || (t->type == GGML_TYPE_I32 && viewed(t)->op == GGML_OP_ARGSORT),
                 t);
    expect_plain(!ggml_is_empty(t), t);
    if (is_view(t) && viewed(t) == source_.input_embeddings() && viewed(t)->op == GGML_OP_PAD)
        return part_of_padded_embedding(t);
    if (is_view(t)) return is_window(viewed(t)) ? tap_of_window(t) : view(t);
    const auto apply = [&](Step step) { return graph_.apply(step, value(t->src[0])); };
    switch (t->op) {
        case GGML_OP_NONE: return leaf(t);
        case GGML_OP_CPY:  // a cast names itself as the place to copy to
            expect_plain(t->src[1] == t, t);
            if (t->src[0]->type != GGML_TYPE_F32) return cast_weights(t);
            [[fallthrough]];
        case GGML_OP_CONT:
        case GGML_OP_DUP: return graph_.contiguous(value(t->src[0])).in_vectors_of(t->ne[0]);
        case GGML_OP_GET_ROWS: return rows(t);
        case GGML_OP_CONCAT: return concatenation(t);
        case GGML_OP_REPEAT: return repeated(t->src[0], t);
        case GGML_OP_FILL:
            return graph_.constant(std::vector<float>(ggml_nelements(t), parameter(t, 0)))
                .in_vectors_of(t->ne[0]);
        case GGML_OP_SET_ROWS: return chosen_groups(t);
        case GGML_OP_DSV4_HC_PRE: {  // a weighted sum of residual streams
            expect_plain(parameter(t, 0) == 1, t);
            const Value streams = value(t->src[0]);
            return graph_.source(ops::sum_vectors(streams.count), streams.width, 1, streams,
                                 value(t->src[1]));
        }
        case GGML_OP_SUM_ROWS: return graph_.sums(value(t->src[0]));
        case GGML_OP_MEAN:
            return graph_.apply(ops::affine(1.f / t->src[0]->ne[0]), graph_.sums(value(t->src[0])));
        case GGML_OP_SUB: {
            const Value negated = graph_.apply(ops::affine(-1), broadcast(t->src[1], t));
            return graph_.apply(ops::add(), value(t->src[0]), negated);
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
            return graph_.apply(ops::add_expert_bias(biases.count), v, biases, value(t->src[2]));
        }
        case GGML_OP_SCALE: return apply(ops::affine(parameter(t, 0), parameter(t, 1)));
        case GGML_OP_CLAMP: return apply(ops::clamp(parameter(t, 0), parameter(t, 1)));
        case GGML_OP_UNARY:
            switch (ggml_get_unary_op(t)) {
                case GGML_UNARY_OP_XIELU: return xielu(t);
                case GGML_UNARY_OP_ABS: return absolute(t);
                // The factor takes any normal number beyond -1 or 1.
                case GGML_UNARY_OP_SGN: return graph_.apply(ops::clamp(-1, 1), apply(ops::affine(FLT_MAX)));
                default: return apply(ops::activate(function_of(t)));
            }
        case GGML_OP_SQR: return apply(ops::activate(Function::kSquare));
        case GGML_OP_SQRT: return apply(ops::activate(Function::kSqrt));
        case GGML_OP_GLU: return gate(t);
        case GGML_OP_RMS_NORM: return apply(ops::rms_norm(parameter(t, 0)));
        case GGML_OP_NORM: return apply(ops::layer_norm(parameter(t, 0)));
        case GGML_OP_L2_NORM: {
            const Value norms = graph_.apply(ops::activate(Function::kSqrt),
                                             graph_.sums(apply(ops::activate(Function::kSquare))));
            return graph_.apply(ops::divide(), value(t->src[0]),
                                graph_.apply(ops::clamp(parameter(t, 0), INFINITY), norms));
        }
        case GGML_OP_SOFT_MAX:
            expect_plain(!t->src[1] && !t->src[2] && parameter(t, 0) == 1, t);
            return apply(ops::softmax());
        case GGML_OP_ARGSORT:
            expect_plain(ggml_get_op_params_i32(t, 0) == GGML_SORT_ORDER_DESC && t->ne[0] <= 1024, t);
            return apply(ops::argsort());
        case GGML_OP_ROPE: return rope(t);
        case GGML_OP_MUL_MAT:
        case GGML_OP_MUL_MAT_ID: return matmul(t);
        case GGML_OP_FLASH_ATTN_EXT: return attention(t);
        case GGML_OP_GATED_DELTA_NET: return t->src[3]->ne[0] == 1 ? delta_rule(t) : channel_delta_rule(t);
        case GGML_OP_SSM_CONV: return convolution(t);
        case GGML_OP_SSM_SCAN: return selective_scan(t);
        default: refuse(t);
    }
}

Value Importer::leaf(Tensor t) {
    if (source_.input(t) == Input::kEmbeddingScale) return by_kind_of_row(source_.embedding_scale(), 1);
    if (source_.input(t) == Input::kMtpState) return mtp_state;
    if (source_.input(t) == Input::kAttentionTemperature) return attention_temperature();
    const Matrix weights = matrix(t);
    return Value::of(static_cast<const float*>(weights.data), weights.cols, weights.rows);
}

// It depends on the position alone, so it is looked up in a table.
Value Importer::attention_temperature() {
    const std::vector<float> table =
        source_.attention_temperatures(model_.dry_run() ? 1 : graph_.max_positions);
    const Matrix rows{graph_.constant(table).weights, GGML_TYPE_F32, graph_.max_positions, 1, sizeof(float)};
    return graph_.embedding(rows, /*on_host=*/false, EmbeddingIndex::kPosition);
}

bool Importer::is_offloaded(Tensor t) const {
    return model_.host_weights() && model_.host_weights()->has(viewed(t));
}

Matrix Importer::matrix(Tensor t, bool may_be_on_host) const {
    const Tensor owner = viewed(t);
    require<Unsupported>(is_weights(t) && ggml_is_contiguous(t),
                         "it has an input or a state that pydflash's kernels lack");
    Matrix found{t->data, t->type, static_cast<int>(ggml_nrows(t)), static_cast<int>(t->ne[0]), t->nb[1]};
    const bool on_host = ggml_backend_buffer_is_host(owner->buffer);
    if (holds(owner) || (may_be_on_host && on_host)) return found;

    // llama.cpp leaves weights on the host where its GPU backend has no kernel for them. Ours may have one.
    // The small weights of an offloaded layer are copied too.
    require<Unsupported>(on_host && (model_.host_weights() || model_.wholly_on_gpus()), kOnAnotherDevice);
    if (model_.dry_run()) {
        graph_.constant_bytes += ggml_nbytes(t);
    } else {
        found.data = graph_.on_device(t->data, ggml_nbytes(t));
    }
    return found;
}

Value Importer::binary(Op op, Tensor t) {
    const Value v = value(t->src[0]);
    if (op != Op::kAdd && is_overflow_guard(t->src[1])) return v;
    return graph_.apply({op}, v, broadcast(t->src[1], t));
}

// llama.cpp adds up the experts' results view by view, after it has weighted them.
Value Importer::sum_of_experts(Tensor t) {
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
    return graph_.source(ops::sum_vectors(used), terms.width, 1, terms,
                         weighted ? value(all->src[1]) : Value{});
}

// The router's weights over their sum, which is kept from zero by a floor or an epsilon.
Value Importer::normalized(Tensor t) {
    Tensor sum = t->src[1];
    params::Normalize bounds{.epsilon = 0, .floor = -INFINITY};
    if (sum->op == GGML_OP_CLAMP && parameter(sum, 1) == INFINITY) {
        bounds.floor = parameter(sum, 0);
        sum = sum->src[0];
    } else if (sum->op == GGML_OP_SCALE && parameter(sum, 0) == 1) {
        bounds.epsilon = parameter(sum, 1);
        sum = sum->src[0];
    }
    return sum->op == GGML_OP_SUM_ROWS && sum->src[0] == t->src[0]
               ? graph_.apply(ops::normalize(bounds), value(t->src[0]))
               : Value{};
}

// A router keeps the scores of its best groups of experts, and gives the others minus infinity.
Value Importer::chosen_groups(Tensor t) {
    const Tensor kept = t->src[0], chosen = t->src[1], blank = t->src[2];
    expect_plain(blank->op == GGML_OP_FILL && parameter(blank, 0) == -INFINITY &&
                     kept->op == GGML_OP_GET_ROWS && kept->src[1] == chosen &&
                     viewed(chosen)->op == GGML_OP_ARGSORT && !offset_in_viewed(chosen),
                 t);
    // Sorting the groups' order once more gives each group's rank.
    const Value ranks = graph_.apply(ops::argsort(), graph_.apply(ops::affine(-1), value(viewed(chosen))));
    const Value left_out =
        graph_.apply(ops::clamp(0, 1), graph_.apply(ops::affine(1, 1 - chosen->ne[0]), ranks));
    const Value penalties = graph_.apply(ops::affine(-FLT_MAX), left_out);
    return graph_.apply(ops::add(), value(kept->src[0]), penalties.in_vectors_of(1));
}

// beta * x, plus a * x^2 for a positive x, and else b * (exp(min(x, epsilon)) - 1 - x).
Value Importer::xielu(Tensor t) {
    const float b = parameter(t, 1), a = parameter(t, 2), beta = parameter(t, 3), epsilon = parameter(t, 4);
    const Value x = value(t->src[0]);
    const auto of_x = [&](std::initializer_list<Step> steps) {
        Value v = x;
        for (const Step& step : steps) v = graph_.apply(step, v);
        return v;
    };
    Value sum = of_x({ops::affine(beta)});
    for (const Value& term :
         {of_x({ops::activate(Function::kRelu), ops::activate(Function::kSquare), ops::affine(a)}),
          of_x({ops::clamp(-INFINITY, std::min(epsilon, 0.f)), ops::activate(Function::kExp),
                ops::affine(b, -b)}),
          of_x({ops::clamp(-INFINITY, 0), ops::affine(-b)})})
        sum = graph_.apply(ops::add(), sum, term);
    expect_plain(std::abs(epsilon) < 1e-4f,
                 t);  // since the second term does not quite vanish for a positive x
    return sum;
}

Value Importer::absolute(Tensor t) {
    const Value x = value(t->src[0]), positive = graph_.apply(ops::activate(Function::kRelu), x);
    const Value negative = graph_.apply(ops::activate(Function::kRelu), graph_.apply(ops::affine(-1), x));
    return graph_.apply(ops::add(), positive, negative);
}

Value Importer::gate(Tensor t) {
    Value gate = value(t->src[0]), up = value(t->src[1]);
    if (!up) {
        const int width = t->ne[0], swapped = ggml_get_op_params_i32(t, 1);
        up = gate.part(swapped ? 0 : width, width, gate.count, gate.stride);
        gate = gate.part(swapped ? width : 0, width, gate.count, gate.stride);
    }
    const auto apply = [&](Function function, params::Gate::Clamping clamping = params::Gate::kNone) {
        // Mamba's gate is ready long before the values that it gates. A plain product then joins their
        // kernel.
        if (clamping == params::Gate::kNone && graph_.made_by<RowGraph::MatmulNode>(gate) &&
            graph_.made_by<Step>(up))
            return graph_.apply(ops::multiply(), up, graph_.apply(ops::activate(function), gate));
        return graph_.apply(ops::gate({function, clamping, parameter(t, 3)}), gate, up);
    };
    switch (ggml_get_glu_op(t)) {
        case GGML_GLU_OP_SWIGLU: return apply(Function::kSilu);
        case GGML_GLU_OP_GEGLU: return apply(Function::kGelu);
        case GGML_GLU_OP_REGLU: return apply(Function::kRelu);
        case GGML_GLU_OP_GEGLU_ERF: return apply(Function::kGeluErf);
        case GGML_GLU_OP_GEGLU_QUICK: return apply(Function::kGeluQuick);
        case GGML_GLU_OP_SWIGLU_CLAMP: return apply(Function::kSilu, params::Gate::kClamped);
        case GGML_GLU_OP_SWIGLU_OAI:
            expect_plain(parameter(t, 2) == 1.702f, t);
            return apply(Function::kGeluQuick, params::Gate::kClampedPlusOne);
        default: refuse(t);
    }
}

Value Importer::rows(Tensor t) {
    const Tensor table = t->src[0];
    const Input input = source_.input(viewed(t->src[1]));
    if (input == Input::kOutputRows) return graph_.contiguous(value(table));  // every row is an output
    if (cache_writes_.contains(viewed(table)) && viewed(table)->op == GGML_OP_NONE)
        return members_of_block(t);
    const llama_model& model = *model_.get();
    if (table == model.per_layer_tok_embd && model.arch == LLM_ARCH_QWEN4EXP) return ngram_embedding(t);
    // Gemma's per-layer embeddings have a copy of the token, in a class of input that llama.cpp keeps
    // private.
    const bool per_layer = table == model.per_layer_tok_embd &&
                           (model.arch == LLM_ARCH_GEMMA3N || model.arch == LLM_ARCH_GEMMA4);
    if (input == Input::kToken || input == Input::kPosition || per_layer) {
        const Matrix rows = matrix(table, /*may_be_on_host=*/true);
        return graph_.embedding(
            rows, !holds(viewed(table)),
            input == Input::kPosition ? EmbeddingIndex::kPosition : EmbeddingIndex::kToken);
    }
    // A value for each of the chosen experts, of all or within each group.
    const Value values = value(table);
    Value ids = value(t->src[1]);
    expect_plain(values.width == 1 && values.contiguous() && values.count == table->ne[1] * ids.count, t);
    if (ids.count > 1) {
        std::vector<float> firsts;
        for (int group = 0; group < ids.count; group++) firsts.push_back(group * table->ne[1]);
        ids = graph_.apply(ops::add(), ids, graph_.constant(firsts).in_vectors_of(1));
    }
    return graph_.source(ops::gather(values.count), 1, ids.size(), values, ids);
}

Value Importer::matmul(Tensor t) {
    const Value x = value(t->src[1]);
    if (t->op == GGML_OP_MUL_MAT_ID && is_offloaded(t->src[0])) {
        expect_plain(viewed(t->src[0]) == t->src[0], t);
        Matrix experts = matrix(t->src[0], /*may_be_on_host=*/true);
        if (!model_.dry_run()) experts.data = model_.host_weights()->pinned(t->src[0], graph_.executor);
        return graph_.expert_matmul(experts, t->src[0]->ne[2], x, value(t->src[2]), /*in_host_memory=*/true);
    }
    if (t->op == GGML_OP_MUL_MAT_ID)
        return graph_.expert_matmul(matrix(t->src[0]), t->src[0]->ne[2], x, value(t->src[2]));
    if (ggml_get_op_params_i32(t, 1) == GGML_HINT_SRC0_IS_HADAMARD ||
        source_.input(t->src[0]) == Input::kHadamardMatrix)
        return graph_.apply(ops::hadamard(), x);
    expect_plain(!ggml_get_op_params_i32(t, 1), t);
    if (viewed(t->src[0])->op != GGML_OP_NONE) return matmul_of_results(t);
    const int matrices = ggml_nrows(t->src[0]) / t->src[0]->ne[1];
    if (matrices == 1 && x.count == 1) {
        const bool stays = is_offloaded(t->src[0]) && HostMatmuls::takes({.type = t->src[0]->type});
        return stays ? graph_.host_matmul(matrix(t->src[0], /*may_be_on_host=*/true), x)
                     : graph_.matmul(matrix(t->src[0]), x);
    }

    // Each vector takes its own matrix, or else the only one, as if it had chosen that expert.
    expect_plain(matrices == 1 || (x.count == matrices && t->src[1]->ne[1] == 1), t);
    std::vector<float> ids(x.count);
    if (matrices > 1) std::iota(ids.begin(), ids.end(), 0);
    return graph_.expert_matmul(matrix(t->src[0]), matrices, x, graph_.constant(ids));
}

Value Importer::rope(Tensor t) {
    const int32_t* integers = t->op_params;
    const int dims = integers[1], mode = integers[2];
    const bool known_mode = mode == GGML_ROPE_TYPE_NORMAL || mode == GGML_ROPE_TYPE_NEOX ||
                            mode == GGML_ROPE_TYPE_MROPE || mode == GGML_ROPE_TYPE_IMROPE;
    const bool of_block = t->src[1] == block_position_;
    expect_plain((of_block || source_.input(t->src[1]) == Input::kPosition) && known_mode && !integers[0], t);
    const Rope rope{parameter(t, 5), parameter(t, 6),  parameter(t, 7), parameter(t, 8),
                    parameter(t, 9), parameter(t, 10), integers[4],     ggml_rope_get_truncate(t)};
    std::vector<float> divisors;
    if (t->src[2] && t->src[2]->data) {
        divisors.resize(dims / 2);
        ggml_backend_tensor_get(t->src[2], divisors.data(), 0, divisors.size() * sizeof(float));
    }
    std::vector<int> axes;
    for (int pair = 0; pair < dims / 2 && mode & GGML_ROPE_TYPE_MROPE; pair++)
        axes.push_back(rope_axis(pair, integers + 11, mode == GGML_ROPE_TYPE_IMROPE));
    if (of_block) std::ranges::replace(axes, 3, 0);  // a block's fourth position is its time
    const Value v = value(t->src[0]);
    if (!dims) return graph_.contiguous(v);
    const int skipped = integers[15];  // values at the start of each head
    const Value angles = graph_.angles(rope.frequencies(dims, divisors), rope.magnitude(), axes);
    const Value turned =
        graph_.apply(ops::rope({.pairs = dims / 2, .neighbours = mode == GGML_ROPE_TYPE_NORMAL}),
                     v.part(skipped, v.width - skipped, v.count, v.stride),
                     of_block ? angles_of_first_member(angles) : angles);
    if (!skipped) return turned;
    std::vector<float> indices;
    for (int i = 0; i < v.size(); i++)
        indices.push_back(i % v.width < skipped ? i : v.size() + i - (i / v.width + 1) * skipped);
    return graph_.gathered(v, turned, indices, v.width);
}

}  // namespace pydflash
