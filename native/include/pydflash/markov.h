// The DSpark Markov head.
#pragma once

#include "pydflash/head.h"

namespace pydflash {

class Call;
class Vocabulary;

class MarkovChain final : public Head {
public:
    struct Weights {
        Array w1, w2;                              // [V, R]; w2 has a row for each draft token
        Array gate_weight, gate_bias;              // [R, H + R], [R]: the gated head
        Array joint_weight, joint_bias;            // [3R, 2R + H], [3R]: the rnn head
        Array target_ids;                          // [rows of w2], for a reduced vocabulary
        Array lm_head;                             // [rows of w2, H], to draft from hidden states alone
        Array confidence_weight, confidence_bias;  // [1, H + R] or [1, H], and [1]; they need lm_head
    };

    struct Options : LogitScale {
        std::optional<ggml_type> w2_type;
        bool screen = false;  // of lm_head
    };

    struct Inputs {
        Array base_logits;   // [rows, steps, V]
        Array prev;          // [rows], or any length with prev_indices
        Array prev_indices;  // [rows]
        Array hidden;        // [rows, steps, H], for the gated and rnn heads
        Array idx_map;       // [rows, steps]: each pick's slot, or -1 for padding; else row r is slot r
        Array sample_pos;    // [rows, steps]
        Array seeds, temperatures;  // [slots]
        Array logits_cache;         // [slots, steps, V]: gets the logits before temperature
        int top_k = 0;              // score only the best base logits; 0: all
    };

    struct Steps {
        Array tokens;      // [rows, steps]
        Array embeddings;  // [rows, steps, R], if wanted: w1's row for the token before each step
    };

    MarkovChain(const Weights& weights, const Options& options, const Placement& placement = {});
    ~MarkovChain() override;

    int rank() const;

    void run(const Inputs& inputs, const Steps& out, const Stream& stream = {});

    // One lattice a row, over the top_k best base logits. A gated or rnn head scores each position's
    // candidates after its own chain alone.
    std::vector<TreeScores> score_candidates(const Inputs& inputs, const Stream& stream = {});

    std::vector<TreeScores> draft(const DraftBatch& batch) override;

private:
    class Walk;

    void check(Call& call, const Inputs& inputs) const;
    void set_confidence(const Weights& weights);
    std::vector<TreeScores> score(Call& call, const Inputs& inputs, const Array& confidence);

    std::unique_ptr<Vocabulary> w2_, lm_head_;
    const Matrix *w1_, *mix_ = nullptr, *mix_bias_ = nullptr;  // mix: the gate or the joint projection
    bool rnn_ = false;
    int hidden_size_ = 0;
    const Matrix* confidence_of_hidden_ = nullptr;
    std::vector<float> confidence_of_token_;
};

}  // namespace pydflash
