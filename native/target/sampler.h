// One request's way from logits to a token: llama.cpp's filters, then a pick that is seeded by its position.
#pragma once

#include "target/logits.h"
#include "target/model.h"

struct llama_sampler;
struct llama_token_data;

namespace pydflash {

// The best k of a row of logits on the host, best first.
std::vector<Key> best_keys(const float* logits, int vocab, int k);

class Sampler {
public:
    // Checks the options.
    Sampler(const TargetModel& model, const SamplingOptions& options, std::span<const int32_t> prompt,
            int n_ctx);
    ~Sampler();

    // Picks the token at `position`, and takes it into the penalties and the grammar.
    int32_t next(const Logits& logits, int position);

    // How many of a row's best logits the next few picks need, so that the others can stay on a GPU. 0: all.
    int candidates() const;

    Logprobs logprobs(const float* logits, int32_t token) const;

private:
    int32_t pick(const Logits& logits, int position, bool constrained);
    void find_candidates(const Logits& logits, bool constrained);
    void remember(int32_t token);

    const SamplingOptions options_;
    const int vocab_;
    std::map<int32_t, float> bias_;
    size_t remembered_ = 0;  // how many tokens the penalties look at
    std::vector<int32_t> history_;
    std::shared_ptr<llama_sampler> filters_;
    std::optional<Matcher> grammar_;
    std::vector<llama_token_data> candidates_;
};

}  // namespace pydflash
