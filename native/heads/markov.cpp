#include "pydflash/markov.h"

#include <numeric>

#include "heads/draft.h"
#include "heads/markov_walk.h"
#include "heads/sampling.h"
#include "kernels/cpu/rows.h"

namespace pydflash {

MarkovChain::MarkovChain(const Weights& weights, const Options& options, const Placement& placement)
    : Head(placement) {
    expect(weights.w1, "w1", Elements::kWeights, {kAny, kAny});
    const int64_t rank = weights.w1.shape[1];
    expect(weights.w2, "w2", Elements::kWeights, {kAny, rank});
    w1_ = runtime_->add_matrix("w1", weights.w1);
    w2_ = std::make_unique<Vocabulary>(
        *runtime_, "w2", weights.w2,
        Vocabulary::Options{options, weights.w1.shape[0], weights.target_ids, options.w2_type});

    require(!(weights.gate_weight && weights.joint_weight),
            "a head has gate_weight or joint_weight, not both");
    require(weights.gate_weight || !weights.gate_bias, "gate_bias needs gate_weight");
    require(weights.joint_weight || !weights.joint_bias, "joint_bias needs joint_weight");
    rnn_ = static_cast<bool>(weights.joint_weight);
    if (const Array& mix = rnn_ ? weights.joint_weight : weights.gate_weight) {
        const std::string name = rnn_ ? "joint" : "gate";
        const int64_t gates = rnn_ ? 3 * rank : rank;
        const int64_t other_cols = rnn_ ? 2 * rank : rank;  // the embedding's, and the rnn state's
        expect(mix, name + "_weight", Elements::kWeights, {gates, kAny});
        require(mix.shape[1] > other_cols, name, "_weight has ", mix.shape[1], " columns; expected ",
                other_cols, " and the hidden size");
        hidden_size_ = mix.shape[1] - other_cols;
        mix_ = runtime_->add_matrix(name + "_weight", mix);
        if (const Array& bias = rnn_ ? weights.joint_bias : weights.gate_bias)
            mix_bias_ = runtime_->add_vector(name + "_bias", bias, gates);
    }
    if (weights.lm_head) {
        expect(weights.lm_head, "lm_head", Elements::kWeights, {kAny, mix_ ? hidden_size_ : kAny});
        require(weights.lm_head.shape[0] >= w2_->rows(), "lm_head has fewer rows than w2's ", w2_->rows());
        hidden_size_ = weights.lm_head.shape[1];
        lm_head_ = std::make_unique<Vocabulary>(*runtime_, "lm_head", weights.lm_head,
                                                Vocabulary::Options{{}, w2_->rows(), {}, {}, options.screen});
    }
    if (weights.confidence_weight) set_confidence(weights);
    // A row's temporaries: its embedding, the rnn's input, logits and query, the candidates, and a few ids.
    const size_t floats_a_row = 7 * rank + hidden_size_ + kMaxTopK * (kMaxTopK + 2) + 8;
    runtime_->reserve(hidden_size_ + 2 * rank, kMaxTopK, kMaxRows * floats_a_row * sizeof(float));
}

MarkovChain::~MarkovChain() = default;

int MarkovChain::rank() const {
    return w1_->cols;
}

// The confidence's logit is linear in the hidden state and in the previous token's embedding. So the
// embedding's term, with the bias, is computed here for every token.
void MarkovChain::set_confidence(const Weights& weights) {
    require(lm_head_ != nullptr, "confidence_weight needs lm_head");
    const bool with_token = weights.confidence_weight.shape.back() != hidden_size_;
    expect(weights.confidence_weight, "confidence_weight", Elements::kWeights,
           {1, hidden_size_ + (with_token ? rank() : 0)});
    expect(weights.confidence_bias, "confidence_bias", Elements::kFloats, {1});
    const Array weight =
        convert(runtime_->to_host("confidence_weight", weights.confidence_weight), GGML_TYPE_F32);
    confidence_of_hidden_ =
        runtime_->add_matrix("confidence_weight", Array::of(weight.as<float>(), {1, hidden_size_}));

    const Array w1 = runtime_->to_host("w1", weights.w1),
                bias = runtime_->to_host("confidence_bias", weights.confidence_bias);
    std::vector<float> row(rank());
    read_floats(bias.data, bias.type, 1, row.data());
    confidence_of_token_.assign(w1_->rows, row[0]);
    for (int token = 0; token < w1_->rows && with_token; token++) {
        read_floats(w1.as<uint8_t>() + token * w1.strides[0], w1.type, rank(), row.data());
        confidence_of_token_[token] +=
            std::inner_product(row.begin(), row.end(), weight.as<float>() + hidden_size_, 0.0f);
    }
}

void MarkovChain::check(Call& call, const Inputs& inputs) const {
    expect(inputs.base_logits, "base_logits", Elements::kFloats, {kAny, kAny, kAny});
    const int64_t rows = inputs.base_logits.shape[0];
    const int64_t steps = in_range("the number of steps", inputs.base_logits.shape[1], 1, kMaxBlock);
    w2_->check_width("base_logits", inputs.base_logits);
    if (mix_) expect(inputs.hidden, "hidden", Elements::kFloats, {rows, steps, hidden_size_});
    if (inputs.top_k) in_range("top_k", inputs.top_k, 1, std::min(kMaxTopK, w2_->choices()));
    require(!inputs.top_k || !inputs.logits_cache, "with top_k there are no full logits for logits_cache");
    require(!inputs.top_k || !runtime_->shard, "top_k cannot be used with a shard");

    check_sampling(inputs.temperatures, inputs.seeds, inputs.sample_pos, kAny);
    if (inputs.sample_pos)
        expect_contiguous(inputs.sample_pos, "sample_pos", Elements::kIntegers, {rows, steps});
    int64_t slots = inputs.temperatures ? inputs.temperatures.shape[0] : kAny;
    if (inputs.logits_cache) {
        expect(inputs.logits_cache, "logits_cache", Elements::kFloats, {slots, kAny, kAny});
        require(inputs.logits_cache.shape[1] >= steps, "logits_cache holds fewer than ", steps, " steps");
        w2_->check_width("logits_cache", inputs.logits_cache);
        slots = inputs.logits_cache.shape[0];
    }
    if (inputs.idx_map) expect_contiguous(inputs.idx_map, "idx_map", Elements::kIntegers, {rows, steps});
    require(inputs.idx_map || slots == kAny || slots >= rows, "without idx_map, ", rows,
            " rows need as many temperatures, seeds and logits_cache slots, not ", slots);
    call.check_range("idx_map", inputs.idx_map, -1, slots == kAny ? INT32_MAX : slots - 1);

    expect(inputs.prev, "prev", Elements::kIntegers, {inputs.prev_indices ? kAny : rows});
    if (!inputs.prev_indices) return call.check_range("prev", inputs.prev, 0, w2_->tokens() - 1);
    expect(inputs.prev_indices, "prev_indices", Elements::kIntegers, {rows});
    const auto prev = call.peek("prev", inputs.prev);
    for (int64_t index : call.peek("prev_indices", inputs.prev_indices).value_or(std::vector<int64_t>{})) {
        in_range("prev_indices", index, 0, inputs.prev.shape[0] - 1);
        if (prev) in_range("prev", (*prev)[index], 0, w2_->tokens() - 1);
    }
}

void MarkovChain::run(const Inputs& inputs, const Steps& out, const Stream& stream) {
    Call call(*runtime_, stream);
    check(call, inputs);
    const int64_t rows = inputs.base_logits.shape[0], steps = inputs.base_logits.shape[1];
    expect_contiguous(out.tokens, "out.tokens", Elements::kIntegers, {rows, steps});
    if (out.embeddings)
        expect_contiguous(out.embeddings, "out.embeddings", Elements::kFloat32, {rows, steps, rank()});
    call.in_batches(rows, kMaxRows / steps, [&](int64_t first, int count) {
        Walk walk(*this, call, inputs, first, count, out);
        if (inputs.top_k) {
            walk.over_top_k(inputs.top_k);
        } else {
            walk.over_all_tokens();
        }
    });
}

std::vector<TreeScores> MarkovChain::score_candidates(const Inputs& inputs, const Stream& stream) {
    in_range("top_k", inputs.top_k, 1, kMaxTopK);
    Call call(*runtime_, {stream.handle, stream.after, true});
    check(call, inputs);
    require(!inputs.prev_indices, "score_candidates takes no prev_indices");
    return score(call, inputs, {});
}

// With top_k 0, each position has one candidate: the chain's pick. `confidence` [rows, steps, 1], if given,
// gets the hidden state's term of the confidence's logit.
std::vector<TreeScores> MarkovChain::score(Call& call, const Inputs& inputs, const Array& confidence) {
    const std::vector<int64_t> anchors = call.peek("prev", inputs.prev).value();
    const int sequences = anchors.size();
    const int steps = (inputs.base_logits ? inputs.base_logits : inputs.hidden).shape[1];
    const bool chain = inputs.top_k == 0;
    const int k = chain ? 1 : inputs.top_k;
    const int batch = (chain ? kMaxBlock : kMaxRows) / steps;  // a chain holds whole rows of base logits

    HostCandidates found(sequences, steps, k, true);
    std::vector<float> first_logits(sequences);
    call.in_batches(sequences, batch, [&](int64_t first, int count) {
        const auto batch_of = [&](const Array& array) { return array.slice(0, first, count); };
        const Array tokens = chain ? Array::of(found.ids.data(), {sequences, steps}) : Array();
        Walk walk(*this, call, inputs, first, count, {tokens});
        if (chain) {
            walk.over_all_tokens(batch_of(array_of(first_logits)));
        } else {
            walk.over_top_k(
                k, {batch_of(found.id_array()), batch_of(found.logit_array()), batch_of(found.pair_array())});
        }
        if (confidence) {
            float* out = call.out("confidence", batch_of(confidence)).as<float>();
            call->project(*confidence_of_hidden_, rows_of(walk.hidden()), out);
        }
    });
    if (chain) {
        // A chain needs no scores, but its first logit shows the caller whether the numbers are finite.
        for (int sequence = 0; sequence < sequences; sequence++)
            found.logits[sequence * steps] = first_logits[sequence];
        return found.scores(anchors);
    }

    // Where the walk wrote a sequence's step. A gated or rnn head writes each batch as [steps, sequences].
    const auto source_row = [&](int sequence, int step) {
        if (!mix_) return sequence * steps + step;
        const int first = sequence / batch * batch;
        const int count = std::min(batch, sequences - first);
        return first * steps + step * count + (sequence - first);
    };
    // The soft cap applies to a base logit and its pair's score together, so `pairs` gets the whole score.
    HostCandidates scored(sequences, steps, k, true);
    const Transform transform = w2_->transform();
    for (int row = 0; row < sequences * steps; row++) {
        const int from = source_row(row / steps, row % steps);
        for (int candidate = 0; candidate < k; candidate++) {
            scored.ids[row * k + candidate] = w2_->token_of(found.ids[from * k + candidate]);
            const float base = found.logits[from * k + candidate];
            for (int previous = 0; previous < k; previous++) {
                const float pair = found.pairs[(from * k + (mix_ ? 0 : previous)) * k + candidate];
                scored.pairs[(row * k + previous) * k + candidate] =
                    transform.capped(base + transform.multiplier * pair);
            }
        }
    }
    return scored.scores(anchors);
}

std::vector<TreeScores> MarkovChain::draft(const DraftBatch& batch) {
    require(lm_head_ != nullptr, "drafting from hidden states needs lm_head");
    const int sequences = batch.anchors.size(), n = batch.positions;
    const std::vector<int64_t> positions = drafted_positions(batch);
    Inputs inputs{.prev = array_of(batch.anchors), .hidden = batch.hidden};
    inputs.top_k = batch.branching ? std::min(kDraftCandidates, w2_->rows()) : 0;
    if (batch.sampled()) {
        inputs.sample_pos = Array::of(positions.data(), {sequences, n});
        inputs.seeds = array_of(batch.seeds);
        inputs.temperatures = array_of(batch.temperatures);
    }

    std::vector<float> hidden_terms(confidence_of_hidden_ ? sequences * n : 0);
    const Array confidence =
        hidden_terms.empty() ? Array() : Array::of(hidden_terms.data(), {sequences, n, 1});
    Call call(*runtime_, batch.stream);
    std::vector<TreeScores> all = score(call, inputs, confidence);
    for (size_t row = 0; row < hidden_terms.size(); row++) {
        TreeScores& scores = all[row / n];
        const int position = row % n;
        for (int p = 0; p < scores.k; p++) {
            const int32_t previous = position ? scores.ids[(position - 1) * scores.k + p] : scores.anchor;
            const float logit = hidden_terms[row] + confidence_of_token_[previous];
            scores.confidence.push_back(1 / (1 + std::exp(-logit)));
        }
    }
    return with_noise(std::move(all), batch);
}

}  // namespace pydflash
