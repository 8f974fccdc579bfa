// One request's way from logits to a token: llama.cpp's filters, then a pick that is seeded by its position.
#pragma once

#include "llama/logits.h"
#include "sampling/constraint.h"
#include "sampling/filters.h"

struct llama_token_data;

namespace pydflash {

// The best k of a row of logits on the host, best first.
std::vector<Key> best_keys(const float* logits, int vocab, int k);

class Sampler {
public:
    // Checks the options.
    Sampler(const TargetModel& model, ConstraintFactory& constraints, const SamplingOptions& options,
            std::span<const int32_t> prompt, int n_ctx);
    Sampler(const Sampler&) = delete;  // its filters point back to it
    ~Sampler();

    // Picks the token at `position`, and takes it into the penalties and the grammar. A `forced` token is
    // the pick, unless the grammar forbids it. It throws if a logit is NaN or +infinity.
    int32_t next(const Logits& logits, int position, std::optional<int32_t> forced = {});

    // How many of a row's best logits the next few picks need, so that the others can stay on a GPU. 0: all.
    int candidates() const;

    // With the position, it decides a draw's noise. When positions come round again, it must change.
    uint64_t seed() const { return seed_; }
    void next_seed() { seed_ += 0x9e3779b97f4a7c15; }

    // Of the token that next() has just picked.
    Logprobs logprobs(const Logits& logits, int32_t token) const;

private:
    Logprobs final_logprobs(int32_t token) const;
    int32_t pick(const Logits& logits, int position, bool constrained);
    void find_candidates(const Logits& logits, bool constrained);
    bool allows(int32_t token);
    void remember(int32_t token);

    const SamplingOptions options_;
    const int vocab_;
    uint64_t seed_;
    std::map<int32_t, float> bias_;
    Filters filters_;
    std::vector<int32_t> history_;
    std::unique_ptr<TokenConstraint> constraint_;
    std::vector<llama_token_data> candidates_;
    const llama_token_data *left_begin_ = nullptr, *left_end_ = nullptr;  // those that the filters have left
};

}  // namespace pydflash
