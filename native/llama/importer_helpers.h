// How the importer's files read ggml's tensors.
#pragma once

#include <ggml-backend.h>
#include <ggml-impl.h>

#include "core/checks.h"
#include "graph/row_graph.h"

namespace pydflash::importing {

using Tensor = const ggml_tensor*;

// We have no kernel for one op of the graph.
struct LackedOp : Unsupported {
    LackedOp(Tensor op, const char* how)
        : Unsupported(concat("pydflash has no kernel for its op ", ggml_op_desc(op), how)), op(op) {}

    Tensor op;
};

[[noreturn]] inline void refuse(Tensor t, const char* how = "") {
    throw LackedOp(t, how);
}

inline void expect_plain(bool plain, Tensor t) {
    if (!plain) refuse(t, " in this form");
}

inline bool is_view(Tensor t) {
    return t->op == GGML_OP_VIEW || t->op == GGML_OP_RESHAPE || t->op == GGML_OP_PERMUTE ||
           t->op == GGML_OP_TRANSPOSE;
}

// The tensor that a chain of views looks into, and where in it the last view starts, in floats.
inline Tensor viewed(Tensor t) {
    return is_view(t) ? viewed(t->src[0]) : t;
}

inline int offset_in_viewed(Tensor t) {
    return (t->view_offs - viewed(t)->view_offs) / sizeof(float);
}

inline bool is_weights(Tensor t) {
    const Tensor owner = viewed(t);
    return owner->op == GGML_OP_NONE && owner->buffer &&
           ggml_backend_buffer_get_usage(owner->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

// The first input of `t`, which must be this op behind any views.
inline Tensor input_of(Tensor t, ggml_op op) {
    expect_plain(viewed(t)->op == op, viewed(t));
    return viewed(t)->src[0];
}

// The nearest op of this kind on the way up from `t` along first inputs.
inline Tensor nearest(Tensor t, ggml_op op) {
    Tensor found = t;
    while (found && found->op != op) found = found->src[0];
    expect_plain(found, t);
    return found;
}

// A view of a cache as attention's keys or values. Its axis `head_axis` counts the heads.
inline Matrix heads_of(Tensor side, int head_axis, Tensor attention) {
    const bool adjoin =
        side->ne[head_axis] == 1 || side->nb[head_axis] == ggml_row_size(side->type, side->ne[0]);
    expect_plain(adjoin && !side->view_offs, attention);
    return {viewed(side)->data, side->type, 0, static_cast<int>(side->ne[0]), viewed(side)->nb[1]};
}

inline float parameter(Tensor t, int i) {
    return ggml_get_op_params_f32(t, i);
}

}  // namespace pydflash::importing
