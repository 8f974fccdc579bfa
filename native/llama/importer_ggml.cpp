// The fallback by op: on the CPU, a stateless op that we have no kernel for runs on ggml. It gets one row at
// a time, on one thread, so the model stays batch-invariant.
#include "llama/importer.h"
#include "llama/importer_helpers.h"
#include "runtime/ggml_graph.h"

namespace pydflash {

using namespace importing;

namespace {

// A graph of one op, which outlasts the graph that the op came from.
class SingleOp {
public:
    SingleOp(Tensor op, const Device& cpu)
        : backend_(start_backend(cpu, 1)),
          context_(tensor_context(GGML_MAX_SRC + 1, ggml_graph_overhead_custom(2 * GGML_MAX_SRC, false))),
          result_(ggml_dup_tensor(context_.get(), op)) {
        result_->op = op->op;
        std::ranges::copy(op->op_params, result_->op_params);
    }

    // Each of these sets the op's input at `place`. Weights are read where they lie.
    void add_weights(int place, Tensor t) {
        ggml_tensor* copy = result_->src[place] = ggml_dup_tensor(context_.get(), t);
        std::ranges::copy(t->nb, copy->nb);
        copy->data = t->data;
    }

    void add_values(int place, Tensor t) {
        values_.push_back(result_->src[place] = ggml_dup_tensor(context_.get(), t));
    }

    void add_positions(int place, Tensor t) {
        result_->src[place] = ggml_dup_tensor(context_.get(), t);
        result_->src[place]->data = positions_ + offset_in_viewed(t);
    }

    // Ends the description, and says whether ggml can run it.
    bool finish() {
        graph_ = ggml_new_graph_custom(context_.get(), 2 * GGML_MAX_SRC, false);
        ggml_build_forward_expand(graph_, result_);
        return ggml_backend_supports_op(backend_.get(), result_);
    }

    void compute(const BatchRow& row, const float* const* inputs, float* out) {
        std::ranges::copy(row.rope, positions_);
        for (size_t i = 0; i < values_.size(); i++) values_[i]->data = const_cast<float*>(inputs[i]);
        result_->data = out;
        require<std::runtime_error>(ggml_backend_graph_compute(backend_.get(), graph_) == GGML_STATUS_SUCCESS,
                                    "ggml could not compute ", ggml_op_desc(result_));
    }

private:
    ggml_backend_ptr backend_;
    ggml_context_ptr context_;
    ggml_tensor* result_;
    ggml_cgraph* graph_ = nullptr;
    std::vector<ggml_tensor*> values_;
    int32_t positions_[std::extent_v<decltype(BatchRow::rope)>] = {};
};

bool is_weights(Tensor t) {
    const Tensor owner = viewed(t);
    return owner->op == GGML_OP_NONE && owner->buffer &&
           ggml_backend_buffer_get_usage(owner->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

// The parameters of these point into llama.cpp's memory.
bool is_custom(Tensor t) {
    return t->op == GGML_OP_CUSTOM || t->op == GGML_OP_MAP_CUSTOM1 || t->op == GGML_OP_MAP_CUSTOM2 ||
           t->op == GGML_OP_MAP_CUSTOM3;
}

}  // namespace

// Empty unless the op makes new floats from weights, positions and the row's own floats. A cache, a state or
// a mask is none of those.
Value Importer::on_ggml(Tensor t) {
    const bool makes_floats =
        t->op != GGML_OP_NONE && !t->view_src && t->type == GGML_TYPE_F32 && !ggml_is_empty(t);
    if (!graph_.executor.on_host() || !makes_floats || is_custom(t)) return {};
    const auto op = std::make_shared<SingleOp>(t, model_.output_device());
    std::vector<Value> inputs;
    for (int place = 0; place < GGML_MAX_SRC; place++) {
        const Tensor input = t->src[place];
        if (!input) continue;
        if (is_weights(input)) {
            op->add_weights(place, input);
        } else if (source_.input(viewed(input)) == TokenGraph::Input::kPosition &&
                   ggml_is_contiguous(input)) {
            op->add_positions(place, input);
        } else if (input->type == GGML_TYPE_F32) {
            op->add_values(place, input);
            try {
                inputs.push_back(value(input));
            } catch (const Unsupported&) {
                return {};
            }
        } else {
            return {};
        }
    }
    if (!op->finish()) return {};
    const auto compute = [op](const BatchRow& row, const float* const* in, float* out) {
        op->compute(row, in, out);
    };
    return graph_.host_op({concat("ggml(", ggml_op_desc(t), ")"), compute}, std::move(inputs), t->ne[0],
                          ggml_nrows(t));
}

}  // namespace pydflash
