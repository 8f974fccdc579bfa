#include "pydflash/arctic.h"

#include "core/checks.h"
#include "heads/draft.h"
#include "heads/vocabulary.h"

namespace pydflash {
namespace {

constexpr int kBatch = 224;  // the most sequences in one pass over the weights

}  // namespace

struct NormWeights {
    const Matrix *weight = nullptr, *bias = nullptr;

    Norm view() const {
        return weight ? Norm{static_cast<const float*>(weight->data), static_cast<const float*>(bias->data)}
                      : Norm{};
    }
};

struct ArcticSpeculator::Step {
    const Matrix *embedding, *projection;
    NormWeights norm, cell_norm;
    std::shared_ptr<Vocabulary> head, quantized_head;
};

void ArcticSpeculator::check(const Weights& weights, const Options& options) {
    in_range("n_predict", options.n_predict, 1, kMaxBlock);
    require(options.head_type || !options.always_quantized, "always_quantized needs a head_type");
    require(weights.contains("head.0.weight"), "tensor head.0.weight is missing");
    expect(weights.at("head.0.weight"), "head.0.weight", Elements::kWeights, {kAny, kAny});
    const int64_t vocab = weights.at("head.0.weight").shape[0], width = weights.at("head.0.weight").shape[1];

    // A step that has no tensor of its own uses the step before's, so mostly only step 0's are required.
    Weights left = weights;
    for (int i = 0; i < options.n_predict; i++) {
        const auto take = [&](const char* family, const char* part, const std::vector<int64_t>& shape,
                              bool needed) {
            const std::string name = concat(family, ".", i, ".", part);
            const auto found = left.extract(name);
            require(found || !needed, "tensor ", name, " is missing");
            if (found)
                expect(found.mapped(), name, shape.size() == 1 ? Elements::kFloats : Elements::kWeights,
                       shape);
        };
        take("head", "weight", {vocab, width}, i == 0);
        take("emb", "weight", {vocab, width}, i == 0);
        // The first projection reads the target's hidden state. Later steps can share it only if it is as
        // wide.
        const bool needs_projection = i == 0 || (i == 1 && weights.at("proj.0.weight").shape[1] != width);
        take("proj", "weight", {options.lstm ? 4 * width : width, i ? width : kAny}, needs_projection);
        for (const char* part : {"weight", "bias"}) {
            take("ln", part, {width}, i == 0);
            if (options.lstm) take("cell_ln", part, {width}, i == 0);
        }
    }
    for (const auto& [name, array] : left)
        require(false, "tensor ", name, " is unknown, or n_predict and the method have no place for it");
}

ArcticSpeculator::ArcticSpeculator(const Weights& weights, const Options& options, const Placement& placement)
    : Head(placement), options_(options) {
    check(weights, options);
    const int64_t vocab = weights.at("head.0.weight").shape[0], width = weights.at("head.0.weight").shape[1];
    const auto& shard = runtime_->shard;
    require(!shard || shard->stop <= vocab, "the shard ends past the vocabulary of ", vocab, " tokens");

    Step step{};
    for (int i = 0; i < options.n_predict; i++) {
        const auto update = [&](const char* family, const char* part, const Matrix*& kept) {
            const auto found = weights.find(concat(family, ".", i, ".", part));
            if (found == weights.end()) return;
            const auto& [name, array] = *found;
            kept = array.shape.size() == 1 ? runtime_->add_vector(name, array, width)
                                           : runtime_->add_matrix(name, array);
        };
        update("emb", "weight", step.embedding);
        update("proj", "weight", step.projection);
        update("ln", "weight", step.norm.weight);
        update("ln", "bias", step.norm.bias);
        update("cell_ln", "weight", step.cell_norm.weight);
        update("cell_ln", "bias", step.cell_norm.bias);
        if (const auto head = weights.find(concat("head.", i, ".weight")); head != weights.end()) {
            const Array rows =
                shard ? head->second.slice(0, shard->start, shard->stop - shard->start) : head->second;
            const auto make = [&](std::optional<ggml_type> type) {
                return std::make_shared<Vocabulary>(*runtime_, head->first, rows,
                                                    Vocabulary::Options{{}, vocab, {}, type});
            };
            step.quantized_head = make(options.head_type);
            step.head = options.head_type && !options.always_quantized ? make({}) : step.quantized_head;
        }
        steps_.push_back(step);
    }
    const int64_t floats_a_row = hidden_size() + step.projection->rows + 3 * width + 3 * options.n_predict;
    runtime_->reserve(std::max<int>(width, hidden_size()), kDraftCandidates,
                      kBatch * floats_a_row * sizeof(float));
}

ArcticSpeculator::~ArcticSpeculator() = default;

int ArcticSpeculator::hidden_size() const {
    return steps_[0].projection->cols;
}

int ArcticSpeculator::vocab_size() const {
    return steps_[0].embedding->rows;
}

void ArcticSpeculator::walk(Call& call, const Array& hidden, const Array& last_tokens, bool quantized,
                            const Sampling& sampling, const Array& ids, const Array& values) const {
    const int rows = hidden.shape[0], width = steps_[0].embedding->cols;
    const auto floats = [&](int cols) { return rows_of(call.temporary(GGML_TYPE_F32, {rows, cols})); };
    const Rows input = floats(hidden_size()), products = floats(steps_[0].projection->rows);
    const Rows embedded = floats(width), state = floats(width), cell = floats(width);
    // Arctic's weights for the state and the embedding, chosen so that the target's hidden state makes up
    // half of the last state's variance. The norm that follows lets only their ratio matter.
    const double state_weight = std::pow(0.5, 0.5 / options_.n_predict);
    const double embedding_weight = std::sqrt((1 - state_weight * state_weight) * width / 2);
    const float alpha = embedding_weight / state_weight;

    Ints tokens = ints_of(call.in("last_tokens", last_tokens));
    call->activate({options_.scale_input ? Activation::kNormalize : Activation::kCopy,
                    rows_of(call.in("hidden", hidden)), input});
    if (options_.lstm) call->activate({Activation::kCopy, {}, cell});
    for (int i = 0; i < ids.shape[0]; i++) {
        const Step& step = steps_[i];
        call->gather({*step.embedding, tokens, embedded});
        call->project(*step.projection, i ? state : input, static_cast<float*>(products.data));
        call->activate({options_.lstm ? Activation::kLstm : Activation::kMlp, products, state, embedded, cell,
                        nullptr, alpha, step.norm.view(), step.cell_norm.view()});
        TopK best;
        best.x = state;
        best.k = ids.shape[2];
        best.previous = tokens;
        best.previous_limit = vocab_size();
        best.sampling = sampling;
        best.sampling.positions = sampling.positions.slice(i, ids.shape[0]);
        best.ids = ints_of(best.k == 1 ? ids.at(0, i).at(1, 0) : ids.at(0, i));
        best.values = values.at(0, i).as<float>();
        (quantized ? step.quantized_head : step.head)->top_k(call, best);
        tokens = best.ids.slice(0, best.k);
    }
}

void ArcticSpeculator::propose(const Array& hidden, const Array& last_tokens, const Array& tokens,
                               const Stream& stream) {
    expect(hidden, "hidden", Elements::kFloats, {kAny, hidden_size()});
    const int64_t batch = hidden.shape[0];
    expect(last_tokens, "last_tokens", Elements::kIntegers, {batch});
    expect_contiguous(tokens, "out", Elements::kIntegers, {batch, kAny});
    const int64_t n = in_range("n (this drafter's n_predict is the limit)", tokens.shape[1], 1, n_predict());

    Call call(*runtime_, stream);
    call.check_range("last_tokens", last_tokens, 0, vocab_size() - 1);
    call.in_batches(batch, kBatch, [&](int64_t first, int count) {
        // walk() writes [steps, sequences, 1], so it gets a transposed view of `tokens`.
        Array by_step = call.out("out", tokens.slice(0, first, count));
        const int64_t item = ggml_type_size(by_step.type);
        by_step.shape = {n, count, 1};
        by_step.strides = {item, n * item, item};
        walk(call, hidden.slice(0, first, count), last_tokens.slice(0, first, count),
             batch <= kQuantizedBatch, {}, by_step, {});
    });
}

// Only the best token of a step feeds the next step. So in a tree, all nodes of one depth get the same
// children.
std::vector<TreeScores> ArcticSpeculator::draft(const DraftBatch& batch) {
    const int sequences = batch.anchors.size(), n = batch.positions,
              k = std::min(kDraftCandidates, vocab_size());
    const std::vector<int64_t> positions = drafted_positions(batch);
    const HostCandidates by_step(n, sequences, k, false);
    Call call(*runtime_, batch.stream);
    call.in_batches(sequences, kBatch, [&](int64_t first, int count) {
        const auto batch_of = [&](const Array& array) { return array.slice(0, first, count); };
        Sampling sampling;
        if (batch.sampled()) {
            sampling.temperatures =
                call.in("temperatures", batch_of(array_of(batch.temperatures))).as<float>();
            sampling.seeds = ints_of(call.in("seeds", batch_of(array_of(batch.seeds))));
            sampling.positions =
                ints_of(call.in("positions", batch_of(Array::of(positions.data(), {sequences, n}))));
        }
        walk(call, batch_of(batch.hidden).at(1, 0), batch_of(array_of(batch.anchors)),
             sequences <= kQuantizedBatch, sampling,
             call.out("ids", by_step.id_array().slice(1, first, count)),
             call.out("logits", by_step.logit_array().slice(1, first, count)));
    });

    HostCandidates found(sequences, n, k, false);
    for (int row = 0; row < sequences * n; row++) {
        const int sequence = row / n, step = row % n;
        const int from = step * sequences + sequence;
        std::copy_n(&by_step.ids[from * k], k, &found.ids[row * k]);
        std::copy_n(&by_step.logits[from * k], k, &found.logits[row * k]);
    }
    return found.scores(batch.anchors);
}

}  // namespace pydflash
