#include "engine/job.h"

#include <utility>

#include "core/checks.h"
#include "llama/projector.h"

namespace pydflash {
namespace {

constexpr int kUsualTreeBudget = 31;
constexpr int kUsualLookupChain = 15;

const Request& checked(const Request& request, const GeneratorInfo& info) {
    require(!request.prompt.empty(), "the prompt is empty");
    require(std::ssize(request.prompt) < info.n_ctx, "the prompt has ", request.prompt.size(),
            " tokens, but the context of ", info.n_ctx, " takes at most ", info.n_ctx - 1,
            std::ssize(request.prompt) < info.n_ctx_train ? "; raise n_ctx (-c)" : "");
    for (int32_t token : request.prompt) {
        if (token != kImageToken) in_range("a token of the prompt", token, 0, info.vocab_size - 1);
    }
    in_range("max_tokens", request.max_tokens, -1, INT32_MAX);
    require(!request.save_conversation || request.max_tokens == 0,
            "saving a conversation needs a max_tokens of 0");
    for (const std::string& stop : request.stop) require(!stop.empty(), "a stop string is empty");
    for (int32_t token : request.stop_token_ids)
        in_range("a token of stop_token_ids", token, 0, info.vocab_size - 1);
    in_range("n_keep", request.n_keep, -1, INT32_MAX);
    in_range("n_discard", request.n_discard, 0, INT32_MAX);
    in_range("n_indent", request.n_indent, 0, INT32_MAX);
    in_range("t_max_predict_ms", request.t_max_predict_ms, -1, INT32_MAX);
    in_range("draft_p_min", request.draft_p_min, 0, 1);
    if (request.draft_max) in_range("draft_max", *request.draft_max, 0, INT32_MAX);
    if (request.lookup_max) in_range("lookup_max", *request.lookup_max, 0, INT32_MAX);
    if (request.tree_budget)
        in_range("tree_budget (max_tree_budget is its limit)", *request.tree_budget, 1, info.max_tree_budget);
    in_range("prompt_logprobs", request.prompt_logprobs.value_or(0), 0, kMaxLogprobs);
    in_range("prompt_logprobs_start", request.prompt_logprobs_start.value_or(1), 1,
             std::ssize(request.prompt));
    require(request.prompt_logprobs || !request.prompt_logprobs_start,
            "prompt_logprobs_start needs prompt_logprobs");
    return request;
}

// Only the target's pass tells an image's rows from tokens, by the job's layout.
Request as_read(Request request, const Projector* projector) {
    if (request.prompt_logprobs) request.prompt.resize(request.prompt_logprobs_start.value_or(1));
    if (projector) std::ranges::replace(request.prompt, kImageToken, projector->placeholder());
    return request;
}

ImageLayout layout_of(const Request& request, const Projector* projector) {
    require(projector || request.images.empty(), "the model has no projector to read images with");
    ImageLayout layout = projector ? projector->lay_out(request.prompt, request.images) : ImageLayout();
    const auto rest = std::span(request.prompt).subspan(layout.end());
    require(!std::ranges::count(rest, kImageToken),
            "a token of the prompt is -1, which stands for an image's row, but no image comes with it");
    require(!request.prompt_logprobs || request.prompt_logprobs_start.value_or(1) > layout.end(),
            "an image has no log-probabilities, so only a continuation after it can be scored");
    return layout;
}

std::vector<int32_t> text_tokens(std::vector<int32_t> prompt) {
    std::erase(prompt, kImageToken);
    return prompt;
}

}  // namespace

Job::Job(uint64_t id, const Request& given, const TargetModel& model, ConstraintFactory& constraints,
         const GeneratorInfo& info, int max_rows)
    : id(id),
      request(as_read(checked(given, info), model.projector())),
      images(layout_of(given, model.projector())),
      tokens(request.prompt),
      model_(model),
      to_score_(given.prompt.begin() + tokens.size(), given.prompt.end()),
      sampler_(model, constraints, given, text_tokens(given.prompt), info.n_ctx),
      stops_(request.stop),
      reasoning_(request.markup),
      n_ctx_(info.n_ctx),
      limit_(given.max_tokens < 0 ? INT64_MAX : std::ssize(given.prompt) + given.max_tokens) {
    if (!request.context_shift) limit_ = std::min<int64_t>(limit_, n_ctx_);
    stats.prompt_tokens = given.prompt.size();
    if (request.prompt_logprobs)
        scoring_sampler_.emplace(model, constraints, SamplingOptions{.logprobs = request.prompt_logprobs},
                                 tokens, n_ctx_);
    for (const std::string& name : info.draft_sources) stats.sources.push_back({name});
    if (request.speculation == Speculation::kOff) return;

    require(automatic() || info.chain_refusal.empty(), "no draft can be verified: ", info.chain_refusal);
    // On ggml's kernels, a request for a tree gets a chain.
    require(request.speculation != Speculation::kTree || info.tree_refusal.empty() || !info.exact,
            "no tree can be verified: ", info.tree_refusal);
    depth_ = std::min(request.draft_max.value_or(INT32_MAX), info.draft_max);
    // A chain is verified whole, so the lookup makes it no longer than the drafter's unless it is told to.
    const bool chain = request.speculation == Speculation::kChain || (!automatic() && !info.exact);
    const int usual = !chain ? INT32_MAX : depth_ ? depth_ : kUsualLookupChain;
    lookup_depth_ = std::min(request.lookup_max.value_or(request.draft_max.value_or(usual)), info.lookup_max);
    budget_ = std::max(depth_, lookup_depth_);
    if (chain || !info.tree_refusal.empty() || !budget_) return;
    branching_ = true;
    budget_ = request.tree_budget.value_or(std::min(
        {automatic() ? info.max_tree_budget : kUsualTreeBudget, info.max_tree_budget, max_rows - 1}));
    require(automatic() || budget_ < max_rows, "a tree of ", budget_,
            " tokens needs an n_batch (and with a sliding window, an n_ubatch) of ", budget_ + 1, ", not ",
            max_rows);
    budget_ = std::min(budget_, max_rows - 1);
}

int Job::depth_now(int depth) const {
    if (!started()) return 0;
    return std::min<int>({depth, budget_, limit() - static_cast<int>(tokens.size()) - 1});
}

bool Job::shift_context() {
    if (finished() || std::ssize(tokens) < n_ctx_) return false;
    const int64_t wanted =
        request.n_keep < 0 ? stats.prompt_tokens : int64_t{request.n_keep} + model_.adds_bos();
    const int kept = std::max<int>(images.end(), std::min<int64_t>(wanted, std::max(0, n_ctx_ - 4)));
    const int others = n_ctx_ - kept;
    const int dropped = std::min(request.n_discard ? request.n_discard : others / 2, others - 1);
    tokens.erase(tokens.begin() + kept, tokens.begin() + kept + dropped);
    limit_ -= dropped;
    sampler_.next_seed();
    return true;
}

void Job::score_next(const Logits& logits) {
    const int32_t token = to_score_[scored_++];
    try {
        scoring_sampler_->next(logits, tokens.size(), token);  // which refuses logits that are not finite
        event_.prompt_logprobs.push_back(scoring_sampler_->logprobs(logits, token));
    } catch (const std::exception&) {
        if (!finished()) fail(std::current_exception());
    }
    tokens.push_back(token);
}

int32_t Job::pick(const Logits& logits) {
    const int32_t token = sampler_.next(logits, tokens.size(), reasoning_.forced_token());
    tokens.push_back(token);
    stats.tokens++;
    event_.tokens.push_back(token);
    if (request.logprobs) event_.logprobs.push_back(sampler_.logprobs(logits, token));
    follow(token);

    if (model_.ends_generation(token)) {
        event_.finish_reason = "stop";
    } else {
        add_text(token);
        if (std::ssize(tokens) == limit_) event_.finish_reason = "length";
        if (std::ranges::count(request.stop_token_ids, token)) event_.finish_reason = "stop";
    }
    if (finished()) stops_.end();
    if (stops_.found()) event_.finish_reason = "stop", event_.stop = *stops_.found();
    event_.text += stops_.take_text();
    return token;
}

void Job::add_text(int32_t token) {
    const std::string shown = model_.piece(token, std::ranges::count(request.markup.shown_tokens, token));
    if (shown.empty()) stops_.add_hidden(model_.piece(token, true));
    const bool late = request.t_max_predict_ms > 0 && stats.decode_seconds * 1e3 > request.t_max_predict_ms;
    for (const char& byte : shown) {
        const bool indents = byte == ' ' || byte == '\t';
        if (!indents && indent_ >= 0 && indent_ < request.n_indent)
            return void(event_.finish_reason = "length");
        indent_ = byte == '\n' ? 0 : indents && indent_ >= 0 ? indent_ + 1 : -1;
        reasoning_.read(byte) ? stops_.add_exempt(byte) : stops_.add({&byte, 1});
        if (late && byte == '\n') event_.finish_reason = "length";
    }
}

void Job::count(uint8_t sources, int SourceStats::* tokens) {
    for (int drafter = 0; drafter < kMaxDrafters; drafter++) {
        if (sources & 1 << drafter) stats.sources[drafter].*tokens += 1;
    }
    if (sources & 1 << kLookupSource) stats.sources.back().*tokens += 1;
}

std::vector<int> Job::walk(const SlotDraft& merged, const std::function<Logits(int)>& logits) {
    const Tree& draft = merged.tree;
    for (uint8_t sources : merged.sources) count(sources, &SourceStats::drafted_tokens);
    stats.rounds += started();
    stats.drafted_tokens += draft.size() - 1;
    event_.draft = draft;
    std::vector<int> path = {0};
    try {
        while (true) {
            const int child = draft.child(path.back(), pick(logits(path.back())));
            stats.accepted_tokens += child >= 0;
            event_.accepted += child >= 0;
            if (child >= 0) count(merged.sources[child], &SourceStats::accepted_tokens);
            if (child < 0 || finished()) break;
            path.push_back(child);
        }
    } catch (const std::exception&) {
        fail(std::current_exception());
    }
    return path;
}

void Job::watch(Tree draft) {
    watched_.push_back({std::move(draft), {}});
}

void Job::follow(int32_t token) {
    std::erase_if(watched_, [&](Watched& draft) {
        const int child = draft.tree.child(draft.followed.empty() ? 0 : draft.followed.back(), token);
        child < 0 ? outcomes_.push_back(draft.followed) : draft.followed.push_back(child);
        return child < 0;
    });
}

std::vector<std::vector<int>> Job::take_outcomes() {
    return std::exchange(outcomes_, {});
}

std::optional<Event> Job::take_event() {
    if (event_.tokens.empty() && !finished()) return {};
    Event event = std::exchange(event_, {});
    event.request = id;
    event.stats = stats;
    return event;
}

}  // namespace pydflash
