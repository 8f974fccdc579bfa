#include "llama/op_parameters.h"

#include <ggml-impl.h>

#include "core/checks.h"
#include "core/test_hooks.h"
#include "graph/row_graph.h"

namespace pydflash {
namespace {

// How many of an op's inputs and of its 32-bit parameters the importer reads, or knows to be harmless.
struct KnownParts {
    int inputs, parameters;
};

KnownParts known_parts(const ggml_tensor* node) {
    switch (node->op) {
        case GGML_OP_UNARY: return {1, ggml_get_unary_op(node) == GGML_UNARY_OP_XIELU ? 5 : 1};
        case GGML_OP_FILL:
        case GGML_OP_L2_NORM:
        case GGML_OP_NORM:
        case GGML_OP_RMS_NORM:
        case GGML_OP_SOFT_MAX:
        case GGML_OP_ARGSORT: return {1, 1};
        case GGML_OP_PAD:  // only at the end of a token's embedding
        case GGML_OP_SCALE:
        case GGML_OP_CLAMP: return {1, 2};
        case GGML_OP_DSV4_HC_PRE:
        case GGML_OP_CONCAT: return {2, 1};
        case GGML_OP_GLU: return {2, 4};
        case GGML_OP_ADD_ID:
        case GGML_OP_SET_ROWS: return {3, 0};
        case GGML_OP_ROPE: return {3, 16};
        // Besides the hint of a Hadamard matrix, these only ask for precision.
        case GGML_OP_MUL_MAT: return {2, 4};
        case GGML_OP_MUL_MAT_ID: return {3, 4};
        // The scale, ALiBi, the soft cap, the precision, and a bound on the keys that a query sees.
        case GGML_OP_FLASH_ATTN_EXT: return {5, 5};
        // The number of copies of the state, which only llama.cpp's rollback needs.
        case GGML_OP_GATED_DELTA_NET: return {6, 1};
        case GGML_OP_SSM_SCAN: return {7, 1};
        case GGML_OP_POOL_1D: return {1, 4};  // only in the guard against overflow, which is left out
        case GGML_OP_LIGHTNING_INDEXER: return {4, 0};
        case GGML_OP_TOP_K_MASK: return {5, 0};
        // These two are only in MiniMax-M3's indexer, which is imported as a whole.
        case GGML_OP_POOL_2D: return {1, 7};
        case GGML_OP_ARANGE: return {0, 3};
        default: return {2, 0};
    }
}

}  // namespace

void require_known_parameters(ggml_cgraph* graph, const std::set<const ggml_tensor*>& left_to_ggml) {
    for (ggml_tensor* node : std::span(graph->nodes, graph->n_nodes)) {
        if (ggml_op_is_empty(node->op) || left_to_ggml.contains(node)) continue;
        if (const char* name = test_hooks().extended_op; name && std::string_view(name) == ggml_op_desc(node))
            std::end(node->op_params)[-1] = 1;
        const auto [inputs, parameters] = known_parts(node);
        const auto is_set = [](const auto& part) { return static_cast<bool>(part); };
        require<Unsupported>(std::ranges::none_of(std::span(node->src).subspan(inputs), is_set) &&
                                 std::ranges::none_of(std::span(node->op_params).subspan(parameters), is_set),
                             "its op ", ggml_op_desc(node), " has a setting that pydflash's kernels lack");
    }
}

}  // namespace pydflash
