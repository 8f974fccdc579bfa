#include "graph/print.h"

namespace pydflash {
namespace {

const char* name_of(Function function) {
    switch (function) {
        case Function::kSilu: return "silu";
        case Function::kSigmoid: return "sigmoid";
        case Function::kTanh: return "tanh";
        case Function::kRelu: return "relu";
        case Function::kGelu: return "gelu";
        case Function::kGeluErf: return "gelu_erf";
        case Function::kGeluQuick: return "gelu_quick";
        case Function::kSoftplus: return "softplus";
        case Function::kExp: return "exp";
        case Function::kSquare: return "square";
        case Function::kSqrt: return "sqrt";
    }
    return "";
}

const char* name_of(EmbeddingIndex index) {
    switch (index) {
        case EmbeddingIndex::kToken: return "token";
        case EmbeddingIndex::kPosition: return "position";
        case EmbeddingIndex::kImageRow: return "image row";
    }
    return "";
}

std::string text_of(const Matrix& matrix) {
    return concat(type_name(matrix.type), " ", matrix.rows, "x", matrix.cols);
}

std::string parameters_of(const Step& step) {
    switch (step.op) {
        case Op::kLoad:
        case Op::kAdd:
        case Op::kMultiply:
        case Op::kDivide:
        case Op::kSoftmax:
        case Op::kArgsort:
        case Op::kHadamard:
        case Op::kStore: return "";
        case Op::kEmbedding:
            return concat(text_of(step.embedding.table), ", by ", name_of(step.embedding.index));
        case Op::kAngles: return concat("pairs=", step.angles.pairs, ", gain=", step.angles.gain);
        case Op::kGather:
        case Op::kAddExpertBias: return concat("count=", step.indexed.count);
        case Op::kSumVectors: return concat("count=", step.sum.count);
        case Op::kBlockConv: return concat("taps=", step.conv.taps, ", group=", step.conv.group);
        case Op::kMergePartitions: return concat("mask=", step.merge.mask);
        case Op::kAffine: return concat("factor=", step.affine.factor, ", addend=", step.affine.addend);
        case Op::kClamp: return concat("low=", step.clamp.low, ", high=", step.clamp.high);
        case Op::kActivate: return name_of(step.function);
        case Op::kGate:
            return name_of(step.gate.function) +
                   (step.gate.clamping ? concat(", limit=", step.gate.limit) : "");
        case Op::kRmsNorm:
        case Op::kLayerNorm: return concat("epsilon=", step.norm.epsilon);
        case Op::kNormalize:
            return concat("epsilon=", step.normalize.epsilon, ", floor=", step.normalize.floor);
        case Op::kRope: return concat("pairs=", step.rope.pairs, step.rope.neighbours ? ", neighbours" : "");
        case Op::kStoreCache:
            return concat(type_name(step.store_cache.cells.type), ", cache=", step.store_cache.cache);
        case Op::kStoreActivations: return concat("format=", step.activations.format);
    }
    return "";
}

std::string text_of(const Step& step) {
    const std::string parameters = parameters_of(step);
    return op_traits(step.op).name + (parameters.empty() ? "" : "(" + parameters + ")");
}

std::string text_of(const RowGraph::MatmulNode& matmul) {
    return concat("matmul(", text_of(matmul.matrix),
                  matmul.experts ? concat(", experts=", matmul.experts) : "", ")");
}

std::string text_of(const MatmulLaunch& matmul) {
    std::string text = "matmul(";
    for (const Segment& segment : matmul.segments) text += text_of(segment.matrix) + ", ";
    if (matmul.experts) text += concat("experts=", matmul.used, " of ", matmul.experts, ", ");
    return concat(text, "split_k=", matmul.split, ")");
}

std::string text_of(const AttentionLaunch& attention) {
    return concat("attention(key_heads=", attention.key_heads, ", group=", attention.group,
                  ", width=", attention.keys.cols, ", mask=", attention.mask, ")");
}

std::string text_of(const IndexerLaunch& indexer) {
    return concat(indexer.kind == IndexerLaunch::kLightning ? "lightning" : "block_maximum",
                  "_indexer(heads=", indexer.heads, ", width=", indexer.keys.cols, ", block=", indexer.block,
                  ", top=", indexer.top, ")");
}

std::string text_of(const SparseAttentionLaunch& attention) {
    return concat("sparse_attention(key_heads=", attention.key_heads, ", group=", attention.group,
                  ", width=", attention.keys.cols, ")");
}

std::string text_of(const DeltaLaunch& layer) {
    return concat("gated_delta_rule(heads=", layer.heads, ", width=", layer.width, ", taps=", layer.taps,
                  ")");
}

std::string text_of(const RecurrenceLaunch& layer) {
    const std::string shape = concat("(heads=", layer.heads, ", width=", layer.width, ")");
    switch (layer.kind) {
        case RecurrenceLaunch::kConvolution: return "convolution" + shape;
        case RecurrenceLaunch::kSelectiveScan: return "selective_scan" + shape;
        case RecurrenceLaunch::kDeltaRule: return "delta_rule" + shape;
    }
    return "";
}

std::string text_of(const HostLaunch& op) {
    return op.name;
}

std::string text_of(const ElementwiseLaunch& launch) {
    std::string text = "elementwise";
    for (const FusedKernel& fused : launch.kernels) {
        text += concat("\n      ", fused.size, " values:");
        for (const Step& step : fused.steps) text += " " + text_of(step);
    }
    return text;
}

std::string text_of(const RowGraph& graph, const Value& v) {
    if (v.node < 0) return concat(v.row_stride ? "input[" : "weights[", v.count, "x", v.width, "]");
    if (graph.is_whole(v)) return concat("%", v.node);
    return concat("%", v.node, "[", v.count, "x", v.width, " from ", v.offset, "]");
}

const auto text_of_any = [](const auto& work) { return text_of(work); };

}  // namespace

std::string to_string(const RowGraph& graph) {
    std::string text = concat("graph of ", graph.nodes.size(), " nodes\n");
    for (int index = 0; const RowGraph::Node& node : graph.nodes) {
        text += concat("  %", index++, " = ", std::visit(text_of_any, node.work));
        for (const Value& input : node.inputs) {
            if (input) text += " " + text_of(graph, input);
        }
        text += concat(" : ", node.count, "x", node.width);
        for (const Step& store : node.stores) text += " -> " + text_of(store);
        text += "\n";
    }
    return text;
}

std::string to_string(const Program& program) {
    std::string text = concat("program of ", program.launches.size(), " launches, of which a prompt needs ",
                              program.prefill_launches, "\n");
    for (int index = 0; const Launch& launch : program.launches)
        text += concat("  ", index++, ": ", std::visit(text_of_any, launch), "\n");
    return text;
}

}  // namespace pydflash
