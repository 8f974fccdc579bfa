// The fallback by op: a stateless op that we have no kernel for runs on ggml's CPU backend, even if the rest
// is on a GPU. It gets one row at a time, on one thread, so the model stays batch-invariant.
#include "kernels/cpu/rows.h"
#include "llama/importer.h"
#include "llama/importer_helpers.h"
#include "runtime/ggml_graph.h"

namespace pydflash {

using namespace importing;

namespace {

// One thread would spend longer on more of a GPU's weights than llama.cpp's own pass spends on the model.
constexpr size_t kMostCopiedBytes = 4 << 20;

// A graph of one op, which outlasts the graph that the op came from.
class SingleOp {
public:
    explicit SingleOp(Tensor op)
        : backend_(start_backend(find_device("cpu"), 1)),
          context_(tensor_context(GGML_MAX_SRC + 1, ggml_graph_overhead_custom(2 * GGML_MAX_SRC, false))),
          result_(ggml_dup_tensor(context_.get(), op)) {
        result_->op = op->op;
        std::ranges::copy(op->op_params, result_->op_params);
    }

    // Each of these sets the op's input at `place`. Weights are read at `data`.
    void add_weights(int place, Tensor t, void* data) {
        ggml_tensor* copy = result_->src[place] = ggml_dup_tensor(context_.get(), t);
        std::ranges::copy(t->nb, copy->nb);
        copy->data = data;
    }

    // Host memory that lasts as long as the op.
    void* allocate(size_t bytes) { return memory_.emplace_back(allocate_host(bytes)).get(); }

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

    void compute(std::span<const BatchRow> rows, std::span<const View> inputs, const View& out) {
        for (int row = 0; row < std::ssize(rows); row++) {
            std::ranges::copy(rows[row].rope, positions_);
            for (size_t i = 0; i < values_.size(); i++) values_[i]->data = inputs[i].at(row, 0);
            result_->data = out.at(row, 0);
            require<std::runtime_error>(
                ggml_backend_graph_compute(backend_.get(), graph_) == GGML_STATUS_SUCCESS,
                "ggml could not compute ", ggml_op_desc(result_));
        }
    }

private:
    ggml_backend_ptr backend_;
    ggml_context_ptr context_;
    ggml_tensor* result_;
    ggml_cgraph* graph_ = nullptr;
    std::vector<ggml_tensor*> values_;
    std::vector<Memory> memory_;
    int32_t positions_[std::extent_v<decltype(BatchRow::rope)>] = {};
};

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
    if (!makes_floats || is_custom(t)) return {};
    const auto op = std::make_shared<SingleOp>(t);
    std::vector<Value> inputs;
    for (int place = 0; place < GGML_MAX_SRC; place++) {
        const Tensor input = t->src[place];
        if (!input || input == t) continue;  // a cast names itself, which its kernel does not read
        if (is_weights(input) && ggml_backend_buffer_is_host(viewed(input)->buffer)) {
            op->add_weights(place, input, input->data);
        } else if (is_weights(input)) {
            const Tensor all = viewed(input);
            if (ggml_nbytes(all) > kMostCopiedBytes) return {};
            auto* copy = static_cast<uint8_t*>(op->allocate(ggml_nbytes(all)));
            if (!model_.dry_run()) ggml_backend_tensor_get(all, copy, 0, ggml_nbytes(all));
            op->add_weights(place, input, copy + input->view_offs);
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
    left_to_ggml.insert(t);
    const auto compute = std::bind_front(&SingleOp::compute, op);
    return graph_.host_op({concat("ggml(", ggml_op_desc(t), ")"), compute}, std::move(inputs), t->ne[0],
                          ggml_nrows(t));
}

}  // namespace pydflash
