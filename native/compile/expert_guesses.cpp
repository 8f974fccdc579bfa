#include "compile/expert_guesses.h"

#include <map>
#include <optional>
#include <set>

namespace pydflash {
namespace {

// The nodes that lead to a layer's choices: its router's matmul, and then elementwise steps alone.
struct Routing {
    int router;
    std::set<int> steps;
};

RowGraph::MatmulNode* matmul_at(RowGraph& graph, int node) {
    return std::get_if<RowGraph::MatmulNode>(&graph.nodes[node].work);
}

std::optional<Routing> find_routing(RowGraph& graph, int choices) {
    Routing routing{-1};
    for (std::vector<int> left{choices}; !left.empty();) {
        const int node = left.back();
        left.pop_back();
        if (node < 0 || node == routing.router || routing.steps.contains(node)) continue;
        if (std::holds_alternative<Step>(graph.nodes[node].work)) {
            routing.steps.insert(node);
            for (const Value& input : graph.nodes[node].inputs) left.push_back(input.node);
            continue;
        }
        const RowGraph::MatmulNode* matmul = matmul_at(graph, node);
        if (routing.router >= 0 || !matmul || matmul->experts || matmul->in_host_memory) return {};
        routing.router = node;
    }
    return routing.router >= 0 ? std::optional(routing) : std::nullopt;
}

// Gives nothing unless both layers have routers that read their inputs alike.
Value guess_choices(RowGraph& graph, const Value& choices, Value next_choices) {
    const std::optional<Routing> own = find_routing(graph, choices.node),
                                 next = find_routing(graph, next_choices.node);
    if (!own || !next) return {};
    const auto layout = [&](int router) {
        const Matrix& matrix = matmul_at(graph, router)->matrix;
        return std::pair(matrix.cols, graph.executor.activation_format(matrix, 0));
    };
    if (layout(own->router) != layout(next->router)) return {};

    std::map<int, int> copies;
    const auto copy = [&](int node) -> RowGraph::Node& {
        RowGraph::Node made = graph.nodes[node];
        made.stores.clear();
        made.needed_by_prefill = false;
        copies[node] = graph.nodes.size();
        return graph.nodes.emplace_back(std::move(made));
    };
    RowGraph::Node& router = copy(next->router);
    router.inputs = graph.nodes[own->router].inputs;
    std::get<RowGraph::MatmulNode>(router.work).makes_guesses = true;
    for (int step : next->steps) {
        for (Value& input : copy(step).inputs) input.node = input.node < 0 ? -1 : copies.at(input.node);
    }

    next_choices.node = copies.at(next_choices.node);
    return next_choices;
}

}  // namespace

void add_expert_guesses(RowGraph& graph) {
    std::map<std::pair<int, int>, std::vector<int>> layers;  // their matmuls, by where their choices are
    for (size_t node = 0; node < graph.nodes.size(); node++) {
        const std::vector<Value>& inputs = graph.nodes[node].inputs;
        if (const auto* matmul = matmul_at(graph, node); matmul && matmul->in_host_memory && matmul->experts)
            layers[{inputs[1].node, inputs[1].offset}].push_back(node);
    }
    const std::vector<int>* before = nullptr;
    for (const auto& [choices, layer] : layers) {
        if (before) {
            const Value own = graph.nodes[before->front()].inputs[1];
            const Value guesses = guess_choices(graph, own, graph.nodes[layer.front()].inputs[1]);
            for (int node : *before) {
                matmul_at(graph, node)->guesses = guesses;
                matmul_at(graph, node)->next_fetch = matmul_at(graph, layer.front())->fetch;
            }
        }
        before = &layer;
    }
}

}  // namespace pydflash
