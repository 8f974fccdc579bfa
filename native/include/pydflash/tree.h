// Draft trees. A chain is a tree without branches.
#pragma once

#include <functional>
#include <span>

#include "pydflash/array.h"

namespace pydflash {

// K candidates for each drafted position, and the score of each after every candidate of the position before.
struct TreeScores {
    struct Child {
        float logprob;
        int32_t token;
        int candidate;
    };

    int32_t anchor = 0;
    int positions = 0;
    int k = 0;
    std::vector<int32_t> ids;   // [positions, k]
    std::vector<float> scores;  // [positions, previous, k]; at position 0, previous 0 is the anchor

    // [positions, previous]: the chance that the best candidate is right. Empty if the drafter does not say.
    std::vector<float> confidence;

    // Whether scores are log-probabilities already. Otherwise they are logits, for a softmax over the K.
    bool normalized = false;

    TreeScores() = default;

    // Scores are logits [positions, k], plus pairs [positions, k, k] if there are any.
    TreeScores(int32_t anchor, int k, std::span<const int32_t> ids, std::span<const float> logits,
               std::span<const float> pairs = {});

    // Ranks candidates as a sampler with this seed would; `position` is the anchor's.
    void add_noise(uint64_t seed, float temperature, int64_t position);

    // A position's candidates after candidate `previous`, best first.
    std::vector<Child> children(int position, int previous) const;
    std::vector<Child> topk(std::span<const int32_t> prefix, int next_depth) const;
};

// Node 0 is the anchor, and parents come before their children.
struct Tree {
    std::vector<int32_t> tokens;
    std::vector<int32_t> parents;
    std::vector<int32_t> depths;
    std::vector<float> logprobs;  // of the path to each node

    Tree() : Tree(0) {}
    explicit Tree(int32_t anchor) : tokens{anchor}, parents{-1}, depths{0}, logprobs{0} {}

    int size() const { return static_cast<int>(tokens.size()); }
    int add(int parent, int32_t token, float logprob = 0);
    int child(int node, int32_t token) const;  // -1 if none holds the token
    bool is_chain() const;

    // The nodes that `keep` accepts, and whose ancestors it accepted. It is asked in order.
    Tree filtered(const std::function<bool(int node)>& keep) const;

    // The branch that takes the first child at every node, for at most `depth` nodes after the anchor.
    Tree trunk(int depth) const;

    // [size, size]: cell (i, j) is set when j is i or an ancestor of i.
    std::vector<uint8_t> mask() const;
};

struct TreeOptions {
    int budget = 31;          // nodes besides the anchor
    bool chain_seed = false;  // the greedy chain goes in first
    float threshold = 0;      // paths less probable than this are left out
    float p_min = 0;          // a node whose best child is less probable than this gets no children
    int max_depth = INT32_MAX;
};

// Takes the most probable remaining path until the budget is spent, so a smaller budget gives a prefix.
Tree build_tree(const TreeScores& scores, const TreeOptions& options = {});

// The token at `position` of a text, drawn from float32 logits on the host with the heads' own Gumbel noise.
int32_t sample_token(const Array& logits, float temperature, uint64_t seed, uint32_t position);

// All int64 and [trees, nodes].
struct TreeLinks {
    Array positions, retrive_index, retrive_next_token, retrive_next_sibling;
};

// SGLang's contract, for a mask [trees, nodes, nodes]. On a GPU it runs on `stream`, and does not wait.
void reconstruct_indices_from_tree_mask(const Array& mask, const Array& verified_seq_len,
                                        const TreeLinks& out, void* stream = nullptr);

}  // namespace pydflash
