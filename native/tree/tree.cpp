#include "pydflash/tree.h"

#include <algorithm>
#include <cmath>
#include <queue>

#include "core/checks.h"
#include "kernels/kernels.h"

namespace pydflash {

int Tree::add(int parent, int32_t token, float logprob) {
    in_range("a node's parent", parent, 0, size() - 1);
    tokens.push_back(token);
    parents.push_back(parent);
    depths.push_back(depths[parent] + 1);
    logprobs.push_back(logprob);
    return size() - 1;
}

int Tree::child(int node, int32_t token) const {
    for (int i = node + 1; i < size(); i++) {
        if (parents[i] == node && tokens[i] == token) return i;
    }
    return -1;
}

bool Tree::is_chain() const {
    return depths.back() == size() - 1;
}

Tree Tree::filtered(const std::function<bool(int)>& keep) const {
    Tree part(tokens[0]);
    std::vector<int> places = {0};
    for (int i = 1; i < size(); i++) {
        const int parent = places[parents[i]];
        places.push_back(parent >= 0 && keep(i) ? part.add(parent, tokens[i], logprobs[i]) : -1);
    }
    return part;
}

Tree Tree::trunk(int depth) const {
    int tip = 0;
    return filtered([&](int node) { return parents[node] == tip && depths[node] <= depth && (tip = node); });
}

std::vector<uint8_t> Tree::mask() const {
    std::vector<uint8_t> cells(size() * size());
    for (int i = 0; i < size(); i++) {
        for (int j = i; j >= 0; j = parents[j]) cells[i * size() + j] = 1;
    }
    return cells;
}

Tree build_tree(const TreeScores& scores, const TreeOptions& options) {
    in_range("budget", options.budget, 0, kMaxTreeNodes - 1);
    in_range("threshold", options.threshold, 0, 1);
    const int max_depth = std::min(options.max_depth, scores.positions);
    const float floor = std::log(options.threshold), weakest_best = std::log(options.p_min);

    // Only a node's best untaken child is on offer. Of equal weights, the earlier parent's wins.
    struct Offer {
        float weight;
        int parent, rank;

        bool operator<(const Offer& other) const {
            return weight != other.weight ? weight < other.weight : parent > other.parent;
        }
    };
    Tree tree(scores.anchor);
    std::vector<std::vector<TreeScores::Child>> children;
    std::priority_queue<Offer> offers;
    const auto offer = [&](int parent, int rank) {
        if (rank < std::ssize(children[parent]))
            offers.push({tree.logprobs[parent] + children[parent][rank].logprob, parent, rank});
    };
    const auto open = [&](int node, int candidate) {
        auto& own = children.emplace_back();
        if (tree.depths[node] < max_depth) own = scores.children(tree.depths[node], candidate);
        if (!own.empty() && own[0].logprob < weakest_best) own.clear();
    };
    const auto take = [&](int parent, int rank) {
        const TreeScores::Child child = children[parent][rank];
        offer(parent, rank + 1);
        open(tree.add(parent, child.token, tree.logprobs[parent] + child.logprob), child.candidate);
    };

    open(0, 0);
    while (options.chain_seed && tree.size() <= options.budget && !children.back().empty())
        take(tree.size() - 1, 0);
    offer(tree.size() - 1, 0);
    while (tree.size() <= options.budget && !offers.empty() && offers.top().weight >= floor) {
        const Offer best = offers.top();
        offers.pop();
        take(best.parent, best.rank);
        offer(tree.size() - 1, 0);
    }
    return tree;
}

}  // namespace pydflash
