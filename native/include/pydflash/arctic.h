// The Arctic speculators: MLP, sum_rnn and sum_lstm.
#pragma once

#include <map>

#include "pydflash/head.h"

namespace pydflash {

class Call;
struct Sampling;

class ArcticSpeculator final : public Head {
public:
    static constexpr int kQuantizedBatch = 32;

    // emb.I.weight, proj.I.weight, ln.I.{weight,bias} and head.I.weight, and for the LSTM
    // cell_ln.I.{weight,bias} and the forget, input, output and cell gates stacked in proj. A family's last
    // member serves the later steps.
    using Weights = std::map<std::string, Array>;

    struct Options {
        bool lstm = false;
        int n_predict = 1;
        bool scale_input = false;
        std::optional<ggml_type> head_type;  // a copy of the head for batches of up to kQuantizedBatch ...
        bool always_quantized = false;       // ... or for all, in place of the head
    };

    // Throws unless the tensors and the options agree.
    static void check(const Weights& weights, const Options& options);

    ArcticSpeculator(const Weights& weights, const Options& options, const Placement& placement = {});
    ~ArcticSpeculator() override;

    int n_predict() const { return options_.n_predict; }
    int hidden_size() const;
    int vocab_size() const;

    // hidden [batch, H] and last_tokens [batch] give tokens [batch, n].
    void propose(const Array& hidden, const Array& last_tokens, const Array& tokens,
                 const Stream& stream = {});

    std::vector<TreeScores> draft(const DraftBatch& batch) override;

private:
    struct Step;

    // Writes each step's k best ids, and their logits if `values` is given, [n, batch, k]; the best go on.
    void walk(Call& call, const Array& hidden, const Array& last_tokens, bool quantized,
              const Sampling& sampling, const Array& ids, const Array& values) const;

    Options options_;
    std::vector<Step> steps_;
};

}  // namespace pydflash
