#include "pydflash/selector.h"

#include "heads/draft.h"
#include "heads/sampling.h"
#include "heads/vocabulary.h"

namespace pydflash {
namespace {

Selector::Inputs sequences_of(const Selector::Inputs& all, int64_t first, int count) {
    const auto part = [&](const Array& array) { return array.slice(0, first, count); };
    return {part(all.hidden),       part(all.last_tokens), part(all.logits),
            part(all.temperatures), part(all.seeds),       part(all.positions)};
}

}  // namespace

Selector::Selector(const Weights& weights, const Options& options, const Placement& placement)
    : Head(placement), k_(in_range("top_k", options.top_k, 1, kMaxTopK)) {
    expect(weights.hidden_projection, "hidden_projection", Elements::kWeights, {kAny, kAny});
    const int64_t rank = weights.hidden_projection.shape[0], hidden = weights.hidden_projection.shape[1];
    if (weights.lm_head) expect(weights.lm_head, "lm_head", Elements::kWeights, {kAny, hidden});
    expect(weights.predecessor_codebook, "predecessor_codebook", Elements::kWeights, {kAny, rank});
    expect(weights.successor_codebook, "successor_codebook", Elements::kWeights,
           weights.predecessor_codebook.shape);
    require(weights.lm_head || !(options.screen || options.head_type),
            "screen and head_type need an lm_head");

    vocabulary_ = std::make_unique<Vocabulary>(
        *runtime_, "lm_head", weights.lm_head,
        Vocabulary::Options{options, weights.predecessor_codebook.shape[0], weights.target_ids,
                            options.head_type, options.screen});
    require(k_ <= vocabulary_->choices(), "top_k is ", k_, ", but there are only ", vocabulary_->choices(),
            " tokens");
    projection_ = runtime_->add_matrix("hidden_projection", weights.hidden_projection);
    predecessor_ =
        runtime_->add_matrix("predecessor_codebook", weights.predecessor_codebook, options.codebook_type);
    successor_ =
        runtime_->add_matrix("successor_codebook", weights.successor_codebook, options.codebook_type);
    // A row's temporaries: its projection, its k x k pairs, three lists of k, and its log-sum-exp.
    const size_t floats_a_row = rank + k_ * (k_ + 3) + 1;
    runtime_->reserve(hidden, k_, kMaxRows * floats_a_row * sizeof(float));
}

Selector::~Selector() = default;

int Selector::rank() const {
    return projection_->rows;
}

int Selector::hidden_size() const {
    return projection_->cols;
}

int Selector::vocab_size() const {
    return vocabulary_->tokens();
}

std::optional<ggml_type> Selector::head_type() const {
    return vocabulary_->matrix() ? std::optional(vocabulary_->matrix()->type) : std::nullopt;
}

// Checks the inputs, and returns them without the anchor's rows.
Selector::Inputs Selector::checked(const Inputs& given) const {
    Inputs inputs = given;
    expect(inputs.hidden, "hidden", Elements::kFloats, {kAny, kAny, hidden_size()});
    const int64_t sequences = inputs.hidden.shape[0];
    const int64_t n = in_range("the number of rows in a block", inputs.hidden.shape[1], 2, kMaxBlock) - 1;
    inputs.hidden = inputs.hidden.slice(1, 1, n);
    expect(inputs.last_tokens, "last_tokens", Elements::kIntegers, {sequences});
    check_sampling(inputs.temperatures, inputs.seeds, inputs.positions, sequences);
    if (inputs.positions) expect(inputs.positions, "positions", Elements::kIntegers, {sequences});

    require(inputs.logits || vocabulary_->matrix(), "this selector has no lm_head, so it needs logits");
    if (inputs.logits) {
        const bool with_anchor = inputs.logits.shape.size() == 3 && inputs.logits.shape[1] == n + 1;
        expect(inputs.logits, "logits", Elements::kFloats, {sequences, n + with_anchor, kAny});
        vocabulary_->check_width("logits", inputs.logits);
        inputs.logits = inputs.logits.slice(1, with_anchor, n);
    }
    return inputs;
}

Lattice Selector::find_candidates(Call& call, const Inputs& inputs, float temperature,
                                  const Candidates& out) {
    const int sequences = inputs.hidden.shape[0], n = inputs.hidden.shape[1];
    const Array ids = call.out_or_temporary("ids", out.ids, GGML_TYPE_I32, {sequences, n, k_});

    TopK best;
    best.x = rows_of(call.in("hidden", inputs.hidden));
    best.base = rows_of(call.in("logits", inputs.logits));
    best.k = k_;
    best.transform = vocabulary_->transform();
    best.projection = *projection_;
    best.projected =
        call.out_or_temporary("hproj", out.hproj, GGML_TYPE_F32, {sequences, n, rank()}).as<float>();
    best.ids = ints_of(ids);
    best.values = call.out_or_temporary("logits", out.logits, GGML_TYPE_F32, ids.shape).as<float>();
    best.log_sums = call.out("log_sums", out.log_sums).as<float>();
    best.temperature = temperature;
    if (inputs.logits) {
        vocabulary_->top_k_of_base(call, best);
    } else {
        vocabulary_->top_k(call, best);
    }

    Lattice lattice{sequences, n, k_, *predecessor_, *successor_, best.projected};
    lattice.anchors = ints_of(call.in("last_tokens", inputs.last_tokens));
    lattice.ids = ids.as<int32_t>();
    lattice.values = best.values;
    lattice.pairs =
        call.out_or_temporary("pairs", out.pairs, GGML_TYPE_F32, {sequences, n, k_, k_}).as<float>();
    return lattice;
}

void Selector::select_chains(const Inputs& given, const Chains& out, const Stream& stream) {
    const Inputs all = checked(given);
    const int64_t sequences = all.hidden.shape[0], n = all.hidden.shape[1];
    expect_contiguous(out.tokens, "out", Elements::kIntegers, {sequences, n + 1});
    if (out.ids) expect_contiguous(out.ids, "out.ids", Elements::kInt32, {sequences, n, k_});
    if (out.probabilities)
        expect_contiguous(out.probabilities, "out.probabilities", Elements::kFloat32, {sequences, n, k_});

    Call call(*runtime_, stream);
    call.check_range("last_tokens", all.last_tokens, 0, vocab_size() - 1);
    call.in_batches(sequences, kMaxRows / n, [&](int64_t first, int count) {
        const Inputs inputs = sequences_of(all, first, count);
        Sampling sampling;
        sampling.temperatures = call.in("temperatures", inputs.temperatures).as<float>();
        sampling.seeds = ints_of(call.in("seeds", inputs.seeds));
        sampling.positions = ints_of(call.in("positions", inputs.positions));
        sampling.rows_per_slot = n;
        sampling.anchored = true;

        Lattice lattice = find_candidates(call, inputs, 1, {out.ids.slice(0, first, count)});
        lattice.sampling = sampling;
        lattice.tokens = ints_of(call.out("out", out.tokens.slice(0, first, count)));
        lattice.with_anchor = true;
        lattice.probabilities =
            call.out("out.probabilities", out.probabilities.slice(0, first, count)).as<float>();
        call->lattice(lattice);
    });
}

void Selector::score_candidates(const Inputs& given, float temperature, const Candidates& out,
                                const Stream& stream) {
    const Inputs all = checked(given);
    const int64_t sequences = all.hidden.shape[0], n = all.hidden.shape[1];
    require(temperature > 0 && std::isfinite(temperature) && std::isfinite(1 / temperature),
            "temperature must be a finite number above 0, not ", temperature);
    expect_contiguous(out.ids, "out.ids", Elements::kInt32, {sequences, n, k_});
    expect_contiguous(out.logits, "out.logits", Elements::kFloat32, {sequences, n, k_});
    expect_contiguous(out.pairs, "out.pairs", Elements::kFloat32, {sequences, n, k_, k_});
    if (out.log_sums) expect_contiguous(out.log_sums, "out.log_sums", Elements::kFloat32, {sequences, n});
    if (out.hproj) expect_contiguous(out.hproj, "out.hproj", Elements::kFloat32, {sequences, n, rank()});
    score(all, temperature, out, stream);
}

void Selector::score(const Inputs& all, float temperature, const Candidates& out, const Stream& stream) {
    Call call(*runtime_, stream);
    call.check_range("last_tokens", all.last_tokens, 0, vocab_size() - 1);
    call.in_batches(all.hidden.shape[0], kMaxRows / all.hidden.shape[1], [&](int64_t first, int count) {
        const auto part = [&](const Array& array) { return array.slice(0, first, count); };
        const Candidates parts{part(out.ids), part(out.logits), part(out.pairs), part(out.log_sums),
                               part(out.hproj)};
        call->lattice(find_candidates(call, sequences_of(all, first, count), temperature, parts));
    });
}

void Selector::read_codebook(bool successor, const Array& ids, const Array& out, const Stream& stream) {
    expect(ids, "ids", Elements::kIntegers, {kAny});
    expect_contiguous(out, "out", Elements::kFloat32, {ids.shape[0], rank()});
    Call call(*runtime_, stream);
    call.in_batches(ids.shape[0], kMaxRows, [&](int64_t first, int count) {
        call->gather({successor ? *successor_ : *predecessor_,
                      ints_of(call.in("ids", ids.slice(0, first, count))),
                      rows_of(call.out("out", out.slice(0, first, count)))});
    });
}

// The vocabulary's log-sum-exp is not computed: a tree normalises each position's K scores, so it would
// cancel.
std::vector<TreeScores> Selector::draft(const DraftBatch& batch) {
    const HostCandidates found(batch.anchors.size(), batch.positions, k_, true);
    const Candidates out{found.id_array(), found.logit_array(), found.pair_array()};
    score({batch.hidden, array_of(batch.anchors)}, 1, out, batch.stream);
    return with_noise(found.scores(batch.anchors), batch);
}

}  // namespace pydflash
