#include "compile/offload.h"

#include <algorithm>
#include <map>

#include "compile/expert_guesses.h"
#include "runtime/host_matmuls.h"

namespace pydflash {
namespace {

using MatmulNode = RowGraph::MatmulNode;

// The matmuls that follow one router's choices.
using ExpertLayer = std::vector<MatmulNode*>;

// Layers whose experts have the same shapes and types, and so can take each other's places.
struct LayerKind {
    std::vector<ExpertLayer> layers;
    size_t places = 0;

    int experts() const { return layers[0][0]->experts; }
    size_t entries() const { return layers.size() * experts(); }
    size_t expert_bytes() const {
        size_t total = 0;
        for (const MatmulNode* node : layers[0])
            total += node->matrix.rows / node->experts * node->matrix.stride;
        return total;
    }
};

std::vector<LayerKind> kinds_of_layers(RowGraph& graph) {
    std::map<std::pair<int, int>, ExpertLayer> layers;  // by where their choices are
    for (RowGraph::Node& node : graph.nodes) {
        auto* matmul = std::get_if<MatmulNode>(&node.work);
        if (matmul && matmul->in_host_memory && matmul->experts)
            layers[{node.inputs[1].node, node.inputs[1].offset}].push_back(matmul);
    }
    const auto same_shape = [](const MatmulNode* a, const MatmulNode* b) {
        return a->experts == b->experts && a->matrix.type == b->matrix.type &&
               a->matrix.rows == b->matrix.rows && a->matrix.cols == b->matrix.cols;
    };
    std::vector<LayerKind> kinds;
    for (const auto& [choices, layer] : layers) {
        const auto is_usual = [&](const MatmulNode* node) {
            return node->experts == layer[0]->experts &&
                   node->matrix.rows / node->experts * node->matrix.stride % 16 == 0;
        };
        require<Unsupported>(
            layer.size() <= ExpertFetch::kMaxMatrices && std::ranges::all_of(layer, is_usual),
            "its experts in host memory are of an unusual shape");
        const auto kind = std::ranges::find_if(kinds, [&](const LayerKind& known) {
            return std::ranges::equal(known.layers[0], layer, same_shape);
        });
        (kind == kinds.end() ? kinds.emplace_back() : *kind).layers.push_back(layer);
    }
    return kinds;
}

// Each kind gets the same share of its experts. Kinds with few layers need more than that, so they come
// first.
void share_out(std::vector<LayerKind>& kinds, size_t cache_bytes, size_t all_bytes) {
    std::ranges::stable_sort(kinds, {}, [](const LayerKind& kind) { return kind.layers.size(); });
    for (LayerKind& kind : kinds) {
        const double share = std::min(1.0, static_cast<double>(cache_bytes) / all_bytes);
        kind.places = std::max<size_t>(kind.experts(), share * kind.entries());
        cache_bytes -= std::min(cache_bytes, kind.places * kind.expert_bytes());
        all_bytes -= kind.entries() * kind.expert_bytes();
    }
}

void make_pool(RowGraph& graph, const LayerKind& kind) {
    const auto allocate = [&](size_t bytes) {
        return graph.constants.emplace_back(graph.executor.allocate(bytes)).get();
    };
    const auto numbers = [&](size_t count) {
        return static_cast<int32_t*>(allocate(sizeof(int32_t) * count));
    };
    const ExpertPool pool{.size = static_cast<int>(kind.places),
                          .places = numbers(kind.entries()),
                          .usage = reinterpret_cast<uint32_t*>(numbers(kind.entries())),
                          .entries = numbers(kind.places)};
    const auto misses = [&] {
        int32_t* count = numbers(1 + 2 * kind.experts());
        return ExpertFetch::Misses{count, count + 1, count + 1 + kind.experts()};
    };
    const std::vector<int32_t> none(kind.entries(), -1);
    graph.executor.upload(pool.places, none.data(), sizeof(int32_t) * kind.entries());
    graph.executor.upload(pool.entries, none.data(), sizeof(int32_t) * kind.places);

    std::vector<Matrix> cached;
    for (const MatmulNode* node : kind.layers[0]) {
        Matrix& places = cached.emplace_back(node->matrix);
        places.rows = node->matrix.rows / node->experts * kind.places;
        places.data = allocate(places.rows * places.stride);
    }
    for (int first_entry = 0; const ExpertLayer& layer : kind.layers) {
        const auto fetch =
            std::make_shared<ExpertFetch>(pool, kind.experts(), first_entry, misses(), misses());
        for (MatmulNode* node : layer) {
            node->cached = cached[fetch->part_count];
            node->fetch = fetch;
            fetch->parts[fetch->part_count++] = {node->matrix.row(0),
                                                 const_cast<uint8_t*>(node->cached.row(0)),
                                                 node->matrix.rows / node->experts * node->matrix.stride};
        }
        first_entry += kind.experts();
    }
}

}  // namespace

OffloadBytes plan_offload(RowGraph& graph, size_t cache_bytes, bool dry_run) {
    OffloadBytes bytes;
    std::vector<LayerKind> kinds = kinds_of_layers(graph);
    for (const LayerKind& kind : kinds) bytes.host_experts += kind.entries() * kind.expert_bytes();
    share_out(kinds, cache_bytes, bytes.host_experts);
    for (const LayerKind& kind : kinds) {
        bytes.expert_cache += kind.places * kind.expert_bytes();
        if (!dry_run) make_pool(graph, kind);
    }
    add_expert_guesses(graph);

    std::vector<Matrix> dense;
    for (const RowGraph::Node& node : graph.nodes) {
        const auto* matmul = std::get_if<MatmulNode>(&node.work);
        if (matmul && matmul->in_host_memory && !matmul->experts) dense.push_back(matmul->matrix);
    }
    bytes.weight_stream = HostMatmuls::stream_sizes(dense, graph.max_rows).device_bytes();
    return bytes;
}

}  // namespace pydflash
