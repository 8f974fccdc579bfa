#include "speculation/drafters/step_drafter.h"

#include <llama.h>

#include <cmath>
#include <numeric>

#include "core/checks.h"
#include "core/stopwatch.h"
#include "sampling/sampler.h"

namespace pydflash {
namespace {

constexpr int kUsualDepth = 8, kMaxDepth = 32;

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

std::unique_ptr<TargetModel> StepDrafter::load_model(const TargetModel& target, const std::string& path,
                                                     const TargetOptions& options, TargetModel::Role role) {
    const TargetOptions beside{.device = target.output_device().name, .n_threads = options.n_threads};
    auto model = std::make_unique<TargetModel>(path, beside, target.dry_run(), "", role);
    const std::string difference = first_difference(*model, target);
    require<ModelError>(difference.empty(), path, " does not fit the target: ", difference);
    return model;
}

StepDrafter::StepDrafter(std::unique_ptr<TargetModel> model, const TargetModel& target,
                         const TargetOptions& options)
    : model_(std::move(model)),
      target_vocab_(target.vocab_size()),
      max_depth_(std::clamp(options.max_draft.value_or(kUsualDepth), 1, kMaxDepth)) {}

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

// A child is less probable than its parent, so only a leaf that is within the budget is worth a row.
std::vector<int> StepDrafter::leaves_to_grow(const Growth& growth) const {
    const TreeOptions& options = growth.request.tree;
    const Tree& guesses = growth.guesses;
    const Reach limits = reach(growth);
    const int deepest = std::min(options.max_depth, limits.depth);
    const size_t most = std::min(limits.chain ? 1 : kLeavesAPass, limits.guesses);
    const std::vector<int> best = best_nodes(guesses, options);
    std::vector<int> leaves;
    for (int guess : std::span(best).first(std::min<size_t>(best.size(), options.budget))) {
        if (leaves.size() == most || std::ranges::count(growth.grown, guess) ||
            guesses.depths[guess] >= deepest)
            continue;
        if (limits.chain && guesses.parents[guess] != growth.grown.back()) continue;
        if (std::exp(guesses.logprobs[guess]) > growth.request.row_cost) leaves.push_back(guess);
    }
    return leaves;
}

std::vector<SlotDraft> StepDrafter::draft(std::span<const DraftRequest> requests) {
    std::vector<Growth> growths;
    std::vector<Growth*> growing;
    growths.reserve(requests.size());
    for (const DraftRequest& request : requests) {
        Growth& growth = growths.emplace_back(request, Tree(request.tokens.back()));
        if (plant(request)) growing.push_back(&growth);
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
            growth->grown.insert(growth->grown.end(), growth->fresh.begin(), growth->fresh.end());
            growth->fresh =
                pass < growth->request.tree.max_depth ? leaves_to_grow(*growth) : std::vector<int>{};
            for (int guess : growth->fresh)
                promised += std::exp(growth->guesses.logprobs[guess]) - growth->request.row_cost;
            if (!growth->fresh.empty()) throughput = std::min(throughput, growth->request.tokens_per_second);
        }
        std::erase_if(growing, [](const Growth* growth) { return growth->fresh.empty(); });
        if (growing.empty() || promised < pass_seconds_ * throughput) break;
    }

    std::vector<SlotDraft> drafts;
    for (const Growth& growth : growths)
        drafts.push_back({.tree = best_tree(growth.guesses, growth.request.tree), .finite = growth.finite});
    return drafts;
}

}  // namespace pydflash
