#include "speculation/drafters/step_drafter.h"

#include <llama.h>

#include <cmath>
#include <numeric>
#include <utility>

#include "core/checks.h"
#include "core/stopwatch.h"
#include "runtime/pass.h"
#include "sampling/sampler.h"

namespace pydflash {
namespace {

constexpr int kUsualDepth = 8, kMaxDepth = 32;
constexpr int kCandidates = 8;            // children of a node
constexpr int kLeavesAPass = 4;           // of each slot
constexpr int kMaxRunUp = 16;             // unread tokens that join a draft's first pass; more are prefilled
constexpr int kMaxNodes = kMaxAncestors;  // that run for one draft
constexpr int kPromptRows = 512;          // in a pass; more would take as much scratch as the target's

TargetOptions beside(const TargetModel& target, const TargetOptions& options) {
    TargetOptions own;
    own.device = target.output_device().name;
    own.n_threads = options.n_threads;
    own.max_tree_budget = kMaxNodes - 1;
    own.n_batch = kPromptRows;
    own.ctx_checkpoints = options.ctx_checkpoints;
    own.checkpoint_min_step = options.checkpoint_min_step;
    own.cache_ram = options.cache_ram;
    return own;
}

// Models of one family pad their vocabularies to different sizes, and fine-tunes add tokens or rename special
// ones. That can only spoil a few drafts, so just the ordinary tokens that both have are compared.
std::string first_difference(const TargetModel& draft, const TargetModel& target) {
    const auto text = [](const TargetModel& model, int id) -> std::string_view {
        return llama_vocab_get_text(model.vocab(), id);
    };
    const auto ordinary = [&](const TargetModel& model, int id) {
        constexpr int kSpecial =
            LLAMA_TOKEN_ATTR_UNUSED | LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED;
        return !(llama_vocab_get_attr(model.vocab(), id) & kSpecial) && !text(model, id).starts_with("[PAD");
    };
    for (int id = 0; id < std::min(draft.vocab_size(), target.vocab_size()); id++) {
        if (text(draft, id) == text(target, id) || !ordinary(draft, id) || !ordinary(target, id)) continue;
        return concat("token ", id, " is '", text(draft, id), "' in the drafter's vocabulary, but '",
                      text(target, id), "' in the target's");
    }
    return "";
}

// The most probable nodes within the budget, best first. So parents come before their children.
std::vector<int> best_nodes(const Tree& tree, const TreeOptions& options) {
    std::vector<int> nodes(tree.size());
    std::iota(nodes.begin(), nodes.end(), 0);
    if (!options.chain_seed)
        std::erase_if(nodes, [&](int node) { return tree.logprobs[node] < std::log(options.threshold); });
    std::ranges::stable_sort(nodes, std::greater<>(), [&](int node) { return tree.logprobs[node]; });
    nodes.resize(std::min<size_t>(nodes.size(), 1 + options.budget));
    return nodes;
}

Tree best_tree(const Tree& all, const TreeOptions& options) {
    Tree tree(all.tokens[0]);
    std::vector<int> places(all.size());
    for (int node : best_nodes(all, options)) {
        if (node) places[node] = tree.add(places[all.parents[node]], all.tokens[node], all.logprobs[node]);
    }
    return tree;
}

}  // namespace

// One request's draft while it grows.
struct StepDrafter::Growth {
    const DraftRequest& request;
    Tree guesses;             // every candidate so far
    std::map<int, int> runs;  // the guesses that have run or are about to, and their nodes in the slot's tree
    std::vector<int> fresh;   // those that are about to
    bool finite = true;
};

std::unique_ptr<TargetModel> StepDrafter::load(const TargetModel& target, const std::string& path,
                                               const TargetOptions& options, TargetModel::Role role) {
    auto model = std::make_unique<TargetModel>(path, beside(target, options), target.dry_run(), "", role);
    const std::string difference = first_difference(*model, target);
    require<ModelError>(difference.empty(), path, " does not fit the target: ", difference);
    return model;
}

StepDrafter::StepDrafter(std::unique_ptr<TargetModel> model, const TargetModel& target,
                         const TargetOptions& options)
    : model_(std::move(model)),
      own_executor_(model_->executor() != target.executor()),
      options_(beside(target, options)),
      target_vocab_(target.vocab_size()),
      max_depth_(std::clamp(options.max_draft.value_or(kUsualDepth), 1, kMaxDepth)) {}

void StepDrafter::start(int n_ctx, int slots) {
    options_.n_ctx = n_ctx, options_.n_parallel = slots;
    if (model_->is_mtp()) options_.ctx_checkpoints = 0;  // it can go back to any token
    context_.emplace(*model_, options_, own_features());
    require<ModelError>(context_->fallback_reason().empty() || !model_->recurrent(), model_->path(),
                        " cannot draft: its recurrent layers would run on ggml's kernels, since ",
                        context_->fallback_reason());
    slots_.resize(slots);
}

void StepDrafter::describe(GeneratorInfo& info) const {
    const bool ours = context_->fallback_reason().empty();
    info.draft_path = ours ? "fused" : "ggml";
    info.draft_kernels = ours ? model_->executor()->name() : "ggml";
    info.draft_weight_bytes = llama_model_size(model_->get());
    info.draft_cache_bytes = context_->cache_bytes();
    info.draft_scratch_bytes = context_->scratch_bytes();
}

void StepDrafter::settle(int index, std::span<const int32_t> tokens) {
    Slot& slot = slots_[index];
    if (!std::exchange(slot.unsettled, false)) return;
    // An MTP layer's guesses ran on its own hidden states, and must run again on the target's.
    const int last = model_->is_mtp() ? slot.anchor : slot.tree.tree.size();
    std::vector<int> path;
    for (int node = 0, at = length(index); node >= 0 && node <= last && at + 1 < std::ssize(tokens);) {
        path.push_back(node);
        node = slot.tree.tree.child(node, own_token(tokens[++at]));
    }
    context_->commit({&slot.tree, 1}, {path});
}

void StepDrafter::catch_up(int slot, std::span<const int32_t> tokens) {
    settle(slot, tokens);
    tokens = tokens.first(std::min<size_t>(tokens.size(), context_->n_ctx()));
    std::vector<int32_t> own;
    if (model_->vocab_size() < target_vocab_) {
        for (int32_t token : tokens) own.push_back(own_token(token));
        tokens = own;
    }
    while (length(slot) + 1 < std::ssize(tokens)) {
        const PromptChunk chunk = context_->next_chunk(slot, tokens, kPromptRows);
        context_->prefill({&chunk, 1}, {});
    }
    if (own_executor_ && model_->executor()) model_->executor()->wait();
}

void StepDrafter::begin_prompt(int slot, std::span<const int32_t> prompt, std::span<const int>) {
    if (std::ssize(prompt) <= context_->n_ctx()) context_->plan_checkpoints(slot, prompt);
}

void StepDrafter::rewind(int slot, int kept, int) {
    slots_[slot].unsettled = false;
    context_->rewind(slot, context_->reusable(slot, std::min(kept, length(slot))));
}

SavedDrafter StepDrafter::save(int slot) {
    TargetContext::SavedSlot saved = context_->save(slot);
    const size_t bytes = saved.bytes();
    return {std::move(saved), bytes};
}

void StepDrafter::restore(int slot, const SavedDrafter& saved) {
    slots_[slot].unsettled = false;
    context_->restore(slot, std::any_cast<const TargetContext::SavedSlot&>(saved.state));
}

// Starts the slot's tree as a chain of the tokens that the model has not read, down to the anchor.
void StepDrafter::plant(const DraftRequest& request) {
    const bool resumes = context_->verifier().resumes();
    if (!resumes || context_->checkpoint_due(request.slot) ||
        std::ssize(request.tokens) - length(request.slot) > kMaxRunUp)
        catch_up(request.slot, request.tokens);
    const auto unread = request.tokens.subspan(length(request.slot));
    Tree chain(own_token(unread[0]));
    for (int32_t token : unread.subspan(1)) chain.add(chain.size() - 1, own_token(token));
    const int anchor = chain.size() - 1;
    slots_[request.slot] = {{request.slot, length(request.slot), std::move(chain)}, anchor, resumes};
}

void StepDrafter::add_children(Growth& growth, int guess, const Logits& logits) const {
    const DraftRequest& request = growth.request;
    const int vocab = std::min(target_vocab_, model_->vocab_size());
    std::vector<Key> keys(logits.best.begin(), logits.best.end());
    if (keys.empty()) keys = best_keys(logits.all(), vocab, std::min(kCandidates, vocab));
    std::vector<int32_t> ids;
    std::vector<float> values;
    for (Key key : keys) {
        if (key_id(key) >= 0 && key_id(key) < vocab)
            ids.push_back(key_id(key)), values.push_back(key_value(key));
    }
    if (ids.empty() || !std::isfinite(values[0])) {
        growth.finite &= ids.empty();
        return;
    }
    Tree& tree = growth.guesses;
    TreeScores scores(tree.tokens[guess], ids.size(), ids, values);
    scores.add_noise(request.seed, request.temperature, request.tokens.size() - 1 + tree.depths[guess]);
    std::vector<TreeScores::Child> children = scores.children(0, 0);
    if (children[0].logprob < std::log(request.tree.p_min)) return;
    if (request.tree.chain_seed) children.resize(1);
    for (const TreeScores::Child& child : children)
        tree.add(guess, child.token, tree.logprobs[guess] + child.logprob);
}

void StepDrafter::run(std::span<Growth* const> growths) {
    Verifier& verifier = context_->verifier();
    std::vector<SlotDraft> drafts;
    for (const Growth* growth : growths) {
        SlotDraft& draft = drafts.emplace_back(slots_[growth->request.slot].tree);
        draft.width = draft.tree.size();
    }
    for (int first = 0; int count : verifier.plan(drafts)) {
        const auto some = std::span(drafts).subspan(first, count);
        verifier.verify(some, kCandidates);
        for (int i = 0; i < count; i++) {
            const auto slot_of = [](const Growth* growth) { return growth->request.slot; };
            Growth& growth = **std::ranges::find(growths, some[i].slot, slot_of);
            for (int guess : growth.fresh) {
                add_children(growth, guess, verifier.logits(i, growth.runs[guess]));
                ran(some[i].slot, i, growth.runs[guess]);
            }
            if (verifier.resumes()) slots_[some[i].slot].tree.known = some[i].tree.size();
        }
        verifier.discard(some);
        first += count;
    }
}

// A child is less probable than its parent, so only a leaf that is within the budget is worth a row.
std::vector<int> StepDrafter::leaves_to_grow(const Growth& growth) const {
    const TreeOptions& options = growth.request.tree;
    const Tree &guesses = growth.guesses, &tree = last_tree(growth.request.slot).tree;
    const int deepest = std::min<int>(options.max_depth, context_->n_ctx() - growth.request.tokens.size());
    // ggml's kernels run a chain. Its nodes' siblings are drafted all the same.
    const bool chain = !context_->fallback_reason().empty();
    const size_t most = std::min(chain ? 1 : kLeavesAPass, kMaxNodes - tree.size());
    const std::vector<int> best = best_nodes(guesses, options);
    std::vector<int> leaves;
    for (int guess : std::span(best).first(std::min<size_t>(best.size(), options.budget))) {
        if (leaves.size() == most || growth.runs.contains(guess) || guesses.depths[guess] >= deepest)
            continue;
        if (chain && growth.runs.at(guesses.parents[guess]) != tree.size() - 1) continue;
        if (std::exp(guesses.logprobs[guess]) > growth.request.row_cost) leaves.push_back(guess);
    }
    return leaves;
}

std::vector<Drafted> StepDrafter::draft(std::span<const DraftRequest> requests) {
    std::vector<Growth> growths;
    std::vector<Growth*> growing;
    growths.reserve(requests.size());
    for (const DraftRequest& request : requests) {
        Growth& growth = growths.emplace_back(request, Tree(request.tokens.back()));
        if (std::ssize(request.tokens) > context_->n_ctx()) continue;  // past its table of positions
        plant(request);
        growth.runs[0] = last_anchor(request.slot), growth.fresh = {0};
        growing.push_back(&growth);
    }

    for (int pass = 1; !growing.empty(); pass++) {
        const Stopwatch running;
        run(growing);
        // Noise only ever adds time.
        const double seconds = running.seconds();
        pass_seconds_ =
            pass_seconds_ ? std::lerp(pass_seconds_, std::min(seconds, 2 * pass_seconds_), 0.2) : seconds;

        // Another pass must promise more tokens than its time would bring otherwise.
        double promised = 0, throughput = INFINITY;
        for (Growth* growth : growing) {
            growth->fresh =
                pass < growth->request.tree.max_depth ? leaves_to_grow(*growth) : std::vector<int>{};
            for (int guess : growth->fresh)
                promised += std::exp(growth->guesses.logprobs[guess]) - growth->request.row_cost;
            if (!growth->fresh.empty()) throughput = std::min(throughput, growth->request.tokens_per_second);
        }
        std::erase_if(growing, [](const Growth* growth) { return growth->fresh.empty(); });
        if (growing.empty() || promised < pass_seconds_ * throughput) break;
        for (Growth* growth : growing) {
            Tree& tree = slots_[growth->request.slot].tree.tree;
            for (int guess : growth->fresh) {
                const int parent = growth->runs[growth->guesses.parents[guess]];
                growth->runs[guess] = tree.add(parent, growth->guesses.tokens[guess]);
            }
        }
    }

    std::vector<Drafted> drafts;
    for (const Growth& growth : growths)
        drafts.push_back({best_tree(growth.guesses, growth.request.tree), growth.finite});
    return drafts;
}

}  // namespace pydflash
