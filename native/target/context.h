// The target at work: a lane of its cache for each request, and the passes that fill it.
#pragma once

#include "target/llama_context.h"

namespace pydflash {

class TargetContext {
public:
    // The part of a lane's cache that cannot be rewound, as it was after `length` tokens.
    struct Checkpoint {
        int length;
        std::shared_ptr<const std::vector<uint8_t>> state;
    };

    // A lane in host memory.
    struct SavedLane {
        std::vector<int32_t> tokens;
        std::vector<Checkpoint> checkpoints;  // in the order of their lengths
        std::vector<uint8_t> state;

        size_t bytes() const;
    };

    // Takes our kernels if they can run the target with these options, and else llama.cpp's pass.
    TargetContext(const TargetModel& model, const TargetOptions& options, const Features& features);

    // Why the target runs on ggml's kernels, whose rounding depends on the pass. Empty: it runs on ours.
    const std::string& stock_reason() const { return stock_reason_; }

    int n_ctx() const { return context_->n_ctx; }
    int max_rows() const { return context_->max_rows; }  // in one verify()
    int max_depth() const { return context_->max_depth; }
    bool has_features() const { return !context_->wanted_features().layers.empty(); }
    Verifier& verifier() const { return *verifier_; }

    // Keys, values and recurrent states. A trial model's context has them unallocated.
    size_t cache_bytes() const;
    size_t recurrent_bytes() const;  // the states, and what is kept to roll them back or forward

    // Weights, cache and llama.cpp's scratch on each GPU by its name, or else on the CPU.
    std::map<std::string, size_t> device_bytes() const;

    const std::vector<int32_t>& tokens(int lane) const { return lanes_[lane].tokens; }

    // How many of a lane's first `wanted` tokens can stay in its cache; rewind() takes such a number.
    int reusable(int lane, int wanted) const;
    int reusable(const SavedLane& saved, int wanted) const;
    void rewind(int lane, int kept);

    // How much of a prompt the next one of its chat will share: all but the opening of the reply.
    int settled_length(std::span<const int32_t> prompt) const;

    // Decides where prefill() will take checkpoints in a prompt.
    void plan_checkpoints(int lane, std::span<const int32_t> prompt);

    size_t state_bytes(int lane);  // that save() would copy
    SavedLane save(int lane);
    void restore(int lane, const SavedLane& saved);

    // How many prompt tokens to read between two rounds.
    int prefill_budget(bool others_wait) const;

    // Reads on in `prompt` from the lane's length, about `budget` tokens, and returns how many. The last
    // token is left for the first round.
    int prefill(int lane, std::span<const int32_t> prompt, int budget, const Verifier::Observe& observe);

    // Ends a pass of the verifier's.
    void commit(std::span<const LaneDraft> drafts, const std::vector<std::vector<int>>& paths);

private:
    struct Lane {
        std::vector<int32_t> tokens;
        std::vector<Checkpoint> checkpoints;
        std::vector<int> planned;  // the lengths of those to come, in order
    };

    bool rewinds_freely(int lane, int kept) const;
    std::vector<uint8_t> read_state(int lane, llama_state_seq_flags flags);
    void save_checkpoint(int lane);

    const TargetModel& model_;
    const int max_checkpoints_, checkpoint_step_;
    std::optional<LlamaContext> context_;
    std::unique_ptr<Verifier> verifier_;
    std::string stock_reason_;
    size_t replay_bytes_ = 0;
    std::vector<Lane> lanes_;
};

}  // namespace pydflash
