// The target at work: its cache, a lane for each request, and the passes that fill it.
#pragma once

#include "target/branches.h"
#include "target/model.h"

struct llama_context;

namespace pydflash {

// What a drafter wants of each committed token: the inputs of these layers, side by side. The number after
// the last layer stands for the hidden state after the final norm.
struct Features {
    std::vector<int> layers;
    bool newest_only = false;
    int max_depth = 0;  // of a draft
};

class TargetContext {
public:
    // One lane's part in a pass.
    struct Draft {
        int lane;
        Tree tree;
        int leaves;  // 0 for a chain; else at least the tree's, and the same from round to round if graphs
                     // are to be reused
    };

    TargetContext(const TargetModel& model, const TargetOptions& options, const Features& features);
    ~TargetContext();

    int n_ctx() const { return n_ctx_; }
    int max_rows() const { return max_rows_; }  // in one verify()
    int max_depth() const { return max_depth_; }
    int max_leaves() const { return branches_->possible() ? branches_->max_leaves() : 1; }
    size_t cache_bytes()
        const;  // keys, values and recurrent states; a trial model's context has them unallocated
    int prompt_piece(bool others_wait) const;

    const std::vector<int32_t>& tokens(int lane) const { return lanes_[lane].tokens; }

    // How many of a lane's first `wanted` tokens can stay in its cache; rewind() takes such a number.
    int reusable(int lane, int wanted) const;
    void rewind(int lane, int kept);

    // Reads on in `prompt` from the lane's length, at most `limit` tokens, and returns how many. The last
    // token is left for verify(): llama.cpp keeps a second CUDA graph for passes without logits, so that of
    // the rounds survives.
    int read_prompt(int lane, std::span<const int32_t> prompt, int limit);

    // Runs all nodes, whose rows follow each other. commit() then keeps a path from each anchor, and no other
    // node.
    void verify(std::vector<Draft> drafts);
    void commit(const std::vector<std::vector<int>>& paths);

    // Of a row of the last pass.
    const float* logits(int row) const;
    bool has_features() const;
    std::span<const float> features(int row);

private:
    struct Lane {
        std::vector<int32_t> tokens;
        int checkpoint_length = 0;
        std::vector<uint8_t> checkpoint;  // the part of the cache that cannot be rewound
    };

    struct Batch;

    void enable_features();
    bool rewinds_freely(int lane, int kept) const;
    void decode(Batch& batch, bool with_final_hidden);

    const TargetModel& model_;
    const Features features_;
    const bool wants_final_hidden_;
    int n_ctx_, max_rows_, max_depth_, max_outputs_;
    std::shared_ptr<llama_context> context_;
    std::optional<Branches> branches_;
    std::vector<Lane> lanes_;
    std::vector<Draft> drafts_;
    std::vector<std::vector<std::vector<int32_t>>> ids_;  // of each draft's nodes
    bool has_final_hidden_ = false;
    std::vector<float> row_;
};

}  // namespace pydflash
