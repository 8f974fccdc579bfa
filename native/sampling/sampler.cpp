#include "sampling/sampler.h"

#include <llama.h>

#include <set>

#include "core/checks.h"
#include "kernels/cpu/products.h"
#include "kernels/cpu/top_k.h"

namespace pydflash {
namespace {

constexpr int kMaxShortlist = 512;
constexpr float kBanningBias = -100;  // as in OpenAI's API

// Single logits may be -infinity, with which some models rule tokens out. A GPU gives only a row's best
// logits, among which a NaN comes first as +infinity.
bool finite_logits(const Logits& row, int vocab) {
    if (!row.best.empty()) return std::isfinite(key_value(row.best.front()));
    const float* logits = row.all();
    int broken = 0, usable = 0;
#pragma omp simd reduction(| : broken, usable)
    for (int token = 0; token < vocab; token++) {
        broken |= !(logits[token] < INFINITY);
        usable |= logits[token] > -INFINITY;
    }
    return usable && !broken;
}

Best best_logits(const float* logits, int vocab, int k, bool with_sum) {
    TopK args;
    float unused;
    if (with_sum) args.log_sums = &unused;
    Best best(std::min(k, vocab));
    for (int first = 0; first < vocab; first += kTile) {
        const int count = std::min(kTile, vocab - first);
        if (!with_sum && count == kTile && best.keys.back() &&
            !best_kernels().above(logits + first, key_value(best.keys.back())))
            continue;
        float tile[kTile];
        std::copy_n(logits + first, count, tile);
        best.reduce(args, 0, tile, first, count);
    }
    return best;
}

}  // namespace

std::vector<Key> best_keys(const float* logits, int vocab, int k) {
    return best_logits(logits, vocab, k, false).keys;
}

Sampler::Sampler(const TargetModel& model, ConstraintFactory& constraints, const SamplingOptions& options,
                 std::span<const int32_t> prompt, int n_ctx)
    : options_(options),
      vocab_(model.vocab_size()),
      seed_(options.seed),
      bias_(options.logit_bias),
      filters_(model, options, n_ctx, [this](int32_t token) { return allows(token); }) {
    in_range("logprobs", options.logprobs.value_or(0), 0, kMaxLogprobs);
    for (const auto& [token, bias] : bias_) {
        in_range("a token of logit_bias", token, 0, vocab_ - 1);
        in_range("a value of logit_bias", bias, -INFINITY, 1e6);
    }
    for (int32_t token = 0; token < vocab_ && options.ignore_eos; token++) {
        if (model.ends_generation(token)) bias_[token] = -INFINITY;
    }
    int32_t count = 0;
    const llama_token* suppressed = llama_vocab_get_suppress_tokens(model.vocab(), &count);
    for (int32_t token : std::span(suppressed, count)) {
        if (token >= 0 && token < vocab_) bias_[token] = -INFINITY;
    }

    for (int32_t token : prompt.last(std::min(filters_.history, prompt.size()))) remember(token);

    const Markup& markup = options.markup;
    for (int32_t token : markup.shown_tokens) in_range("a shown token", token, 0, vocab_ - 1);
    for (int32_t token : markup.reasoning_closing) in_range("a closing token", token, 0, vocab_ - 1);
    constraint_ = constraints.make(options);
}

Sampler::~Sampler() = default;

bool Sampler::allows(int32_t token) {
    const auto bias = bias_.find(token);
    return (bias == bias_.end() || bias->second > kBanningBias) &&
           (!constraint_ || constraint_->allows(token));
}

void Sampler::remember(int32_t token) {
    if (filters_.history) history_.push_back(token);
    llama_sampler_accept(filters_.chain.get(), token);
}

// Tokens that are only ever lowered can drop out of the best k, but none can climb into them.
int Sampler::candidates() const {
    const int64_t k = filters_.kept, needed = k + bias_.size() + filters_.history;
    const bool raises =
        options_.repeat_penalty < 1 || options_.presence_penalty < 0 || options_.frequency_penalty < 0;
    if (k == 0 || needed > kMaxTopK || raises) return 0;
    return std::ranges::any_of(bias_, [](const auto& entry) { return entry.second > 0; }) ? 0 : needed;
}

// Only a token that has a bias or a penalty can climb into the best k from below them, so few need sorting.
void Sampler::find_candidates(const Logits& row, bool constrained) {
    candidates_.clear();
    const auto offer = [&](int32_t token, float value) {
        const auto bias = bias_.find(token);
        const float logit = bounded(value) + (bias == bias_.end() ? 0 : bias->second);
        if (logit > -INFINITY) candidates_.push_back({token, logit, 0});
    };
    if (const size_t few = std::min(candidates(), vocab_); few && !constrained && row.best.size() >= few) {
        for (Key key : row.best.first(few)) offer(key_id(key), key_value(key));
        return;
    }

    std::set<int32_t> tokens(history_.end() - std::min(filters_.history, history_.size()), history_.end());
    for (const auto& [token, bias] : bias_) tokens.insert(token);
    const int64_t k = filters_.kept, shortlist = k + tokens.size();
    const float* logits = row.all();
    const auto add = [&](int32_t token) { offer(token, logits[token]); };
    if (constrained) {
        const std::vector<bool> allowed = constraint_->allowed_tokens();
        for (int32_t token = 0; token < vocab_; token++) {
            if (allowed[token]) add(token);
        }
    } else if (k == 0 || shortlist > kMaxShortlist) {
        for (int32_t token = 0; token < vocab_; token++) add(token);
    } else {
        for (Key key : best_keys(logits, vocab_, shortlist)) tokens.insert(key_id(key));
        for (int32_t token : tokens) add(token);
    }
}

int32_t Sampler::pick(const Logits& logits, int position, bool constrained) {
    find_candidates(logits, constrained);
    require(!candidates_.empty(), "the grammar, logit_bias and ignore_eos leave no token to pick");
    llama_token_data_array left{candidates_.data(), candidates_.size(), -1, false};
    llama_sampler_apply(filters_.chain.get(), &left);
    left_begin_ = left.data, left_end_ = left.data + left.size;
    if (left.selected >= 0) return left.data[left.selected].id;
    const Draw draw{seed_, filters_.temperature, static_cast<uint32_t>(position)};
    float top = -INFINITY;
    for (const llama_token_data& candidate : std::span(left.data, left.size))
        top = std::max(top, candidate.logit);
    Key best = 0;
    for (const llama_token_data& candidate : std::span(left.data, left.size)) {
        best = std::max(best, make_key(draw.rank(candidate.logit - top, candidate.id), candidate.id));
    }
    return key_id(best);
}

// As in llama.cpp, the grammar goes over the whole vocabulary only if it forbids the free pick.
int32_t Sampler::next(const Logits& logits, int position, std::optional<int32_t> forced) {
    require<std::runtime_error>(
        finite_logits(logits, vocab_), "the target's logits for position ", position,
        " are not finite (NaN or infinity): its weights are damaged, or its activations overflow");
    left_begin_ = left_end_ = nullptr;
    int32_t token = forced ? *forced : pick(logits, position, false);
    if (constraint_ && !constraint_->allows(token)) token = pick(logits, position, true);
    if (constraint_) constraint_->accept(token);
    remember(token);
    return token;
}

Logprobs Sampler::final_logprobs(int32_t token) const {
    const std::span left(left_begin_, left_end_);
    if (left.empty() || filters_.temperature == 0) {  // A forced or greedy pick is certain.
        return {0, std::vector(std::min(1, *options_.logprobs), std::pair(token, 0.0f))};
    }
    const float top = std::ranges::max(left, {}, &llama_token_data::logit).logit;
    std::vector<float> scaled;
    for (const llama_token_data& candidate : left)
        scaled.push_back(bounded((candidate.logit - top) / filters_.temperature));
    const Best best = best_logits(scaled.data(), scaled.size(), std::max(1, *options_.logprobs), true);
    Logprobs result{scaled[std::ranges::find(left, token, &llama_token_data::id) - left.begin()] -
                    best.sum.log()};
    for (Key key : std::span(best.keys).first(std::min<size_t>(*options_.logprobs, left.size()))) {
        const llama_token_data& candidate = left[key_id(key)];
        if (candidate.logit > -INFINITY)
            result.top.emplace_back(candidate.id, key_value(key) - best.sum.log());
    }
    return result;
}

Logprobs Sampler::logprobs(const Logits& row, int32_t token) const {
    if (options_.post_sampling_probs) return final_logprobs(token);
    const float* logits = row.all();
    const Best best = best_logits(logits, vocab_, std::max(1, *options_.logprobs), true);
    Logprobs result{bounded(logits[token]) - best.sum.log()};
    for (Key key : std::span(best.keys).first(std::min(*options_.logprobs, vocab_))) {
        result.top.emplace_back(key_id(key), bounded(key_value(key)) - best.sum.log());
    }
    return result;
}

}  // namespace pydflash
