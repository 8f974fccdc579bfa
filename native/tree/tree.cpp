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
    std::vector<int> new_index = {0};  // -1 for a node that was dropped
    for (int i = 1; i < size(); i++) {
        const int parent = new_index[parents[i]];
        new_index.push_back(parent >= 0 && keep(i) ? part.add(parent, tokens[i], logprobs[i]) : -1);
    }
    return part;
}

Tree Tree::trunk(int depth) const {
    int tip = 0;
    return filtered([&](int node) {
        if (parents[node] != tip || depths[node] > depth) return false;
        tip = node;
        return true;
    });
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
    const float min_logprob = std::log(options.threshold), min_best_logprob = std::log(options.p_min);

    // A best-first search. The frontier holds each node's best child that is not in the tree yet, as its rank
    // among its siblings. In a tie, the earlier parent's child wins.
    struct Entry {
        float logprob;
        int parent, rank;

        bool operator<(const Entry& other) const {
            return logprob != other.logprob ? logprob < other.logprob : parent > other.parent;
        }
    };
    Tree tree(scores.anchor);
    std::vector<std::vector<TreeScores::Child>> children;  // of each node, best first
    std::priority_queue<Entry> frontier;
    const auto push = [&](int parent, int rank) {
        if (rank < std::ssize(children[parent]))
            frontier.push({tree.logprobs[parent] + children[parent][rank].logprob, parent, rank});
    };
    const auto expand = [&](int node, int candidate) {
        auto& own = children.emplace_back();
        if (tree.depths[node] < max_depth) own = scores.children(tree.depths[node], candidate);
        if (!own.empty() && own[0].logprob < min_best_logprob) own.clear();
    };
    const auto take = [&](int parent, int rank) {
        const TreeScores::Child child = children[parent][rank];
        push(parent, rank + 1);
        expand(tree.add(parent, child.token, tree.logprobs[parent] + child.logprob), child.candidate);
    };

    expand(0, 0);
    while (options.chain_seed && tree.size() <= options.budget && !children.back().empty())
        take(tree.size() - 1, 0);
    push(tree.size() - 1, 0);
    while (tree.size() <= options.budget && !frontier.empty() && frontier.top().logprob >= min_logprob) {
        const Entry best = frontier.top();
        frontier.pop();
        take(best.parent, best.rank);
        push(tree.size() - 1, 0);
    }
    return tree;
}

}  // namespace pydflash
