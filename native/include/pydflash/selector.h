// The DFlash2 candidate selector.
#pragma once

#include "pydflash/head.h"

namespace pydflash {

class Call;
class Vocabulary;
struct Lattice;

class Selector final : public Head {
public:
    struct Weights {
        Array lm_head;               // [V, H]; may be left out if logits are always given
        Array hidden_projection;     // [R, H]
        Array predecessor_codebook;  // [V, R]
        Array successor_codebook;    // [V, R]
        Array target_ids;            // [rows of lm_head], for a reduced vocabulary
    };

    struct Options : LogitScale {
        int top_k = 16;
        std::optional<ggml_type> head_type;
        std::optional<ggml_type> codebook_type;
        bool screen = false;  // take a shortlist from a 2.5-bit copy of the head, and score only that exactly
    };

    struct Inputs {
        Array hidden;       // [sequences, q_len, H]; row 0 is the anchor's, and is not read
        Array last_tokens;  // [sequences]
        Array logits;       // [sequences, q_len or q_len - 1, V], in place of the head's product
        Array temperatures, seeds, positions;  // [sequences], all or none
    };

    struct Chains {
        Array tokens;              // [sequences, q_len], the anchor first
        Array ids, probabilities;  // [sequences, q_len - 1, K], if wanted: what each token was drawn from
    };

    // With n = q_len - 1. log-probability = logit / temperature - log_sum.
    struct Candidates {
        Array ids, logits;  // [sequences, n, K]
        Array pairs;     // [sequences, n, K, K]: what the codebooks add to a candidate after each predecessor
        Array log_sums;  // [sequences, n], if wanted
        Array hproj;     // [sequences, n, R], if wanted
    };

    Selector(const Weights& weights, const Options& options, const Placement& placement = {});
    ~Selector() override;

    int top_k() const { return k_; }
    int rank() const;
    int hidden_size() const;
    int vocab_size() const;
    std::optional<ggml_type> head_type() const;

    void select_chains(const Inputs& inputs, const Chains& out, const Stream& stream = {});
    void score_candidates(const Inputs& inputs, float temperature, const Candidates& out,
                          const Stream& stream = {});

    // out[i] is the row of the successor or the predecessor codebook for ids[i].
    void read_codebook(bool successor, const Array& ids, const Array& out, const Stream& stream = {});

    std::vector<TreeScores> draft(const DraftBatch& batch) override;

private:
    Inputs checked(const Inputs& inputs) const;
    void score(const Inputs& inputs, float temperature, const Candidates& out, const Stream& stream);
    Lattice find_candidates(Call& call, const Inputs& inputs, float temperature, const Candidates& out);

    int k_;
    std::unique_ptr<Vocabulary> vocabulary_;
    const Matrix *projection_, *predecessor_, *successor_;
};

}  // namespace pydflash
