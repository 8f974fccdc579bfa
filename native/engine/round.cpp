#include "engine/round.h"

#include <algorithm>
#include <cmath>

#include "core/threads.h"

namespace pydflash {
namespace {

// In a chain, the lookup's tokens go only as far as the path is this probable.
constexpr float kChainThreshold = 0.1;

// Where a pass of the fallback on a GPU leaves whole rows on the host, a rejected node after these is not
// worth a scan.
constexpr int kScannedNodes = 8;

// Other sources may raise a node's probability, so a drafter's threshold is lower than the round's.
constexpr float kDrafterThresholdShare = 0.25;

// A drafter's gain is measured in every round until it has so many samples.
constexpr int kFirstGains = 4;

// Whether a drafter runs for a job. In `auto`, that is the policy's choice.
bool takes_draft(const Job& job, bool auto_wants) {
    return job.depth() && (!job.automatic() || auto_wants);
}

}  // namespace

Rounds::Rounds(const TargetModel& model, TargetContext& target, Sources& sources, PromptReader& prompts,
               const std::vector<std::unique_ptr<Job>>& jobs)
    : policy(target.verifier().cost_model(), jobs.size(), sources.drafters()),
      vocab_(model.vocab_size()),
      slot_threads_(model.slot_threads()),
      target_(target),
      verifier_(target.verifier()),
      sources_(sources),
      prompts_(prompts),
      jobs_(jobs),
      monitor_(policy, jobs, target.has_features()) {}

void Rounds::run(std::vector<int> slots, bool riders, std::vector<PromptChunk> last_chunks) {
    riders_ = std::move(last_chunks);
    monitor_.start_round();
    std::vector<SlotDraft> drafts = draft(slots);
    monitor_.end_drafting();
    const std::vector<int> passes = verifier_.plan(drafts);
    for (int first = 0; int count : passes) {
        const auto some = std::span(drafts).subspan(first, count);
        first += count;
        int rows = 0;
        for (const SlotDraft& draft : some) rows += draft.width;
        if (riders && first == std::ssize(drafts))
            riders_ = prompts_.plan_riders(rows, policy.verifying.seconds(rows));
        verify(some, passes.size() == 1);
    }
    monitor_.end_round(drafts, /*typical=*/riders_.empty());
}

// Each slot's draft is a tree whose root, the anchor, is its newest token.
std::vector<SlotDraft> Rounds::draft(const std::vector<int>& slots) {
    std::vector<SlotDraft> drafts;
    int most_rows = 0;
    for (int slot : slots) {
        const Job& job = *jobs_[slot];
        if (sources_.follow(slot, job)) policy.start_request(slot);
        drafts.push_back({.slot = slot,
                          .length = static_cast<int>(job.tokens.size()) - 1,
                          .tree = Tree(job.tokens.back()),
                          .width = 1 + job.budget(),
                          .fixed = !job.automatic()});
        most_rows += drafts.back().width;
    }
    policy.start_round(slots, most_rows);

    std::vector<int> to_measure;
    for (int drafter = 0; drafter < sources_.drafters(); drafter++) {
        if (ask_drafter(drafter, drafts)) to_measure.push_back(drafter);
    }
    std::erase_if(drafts, [&](const SlotDraft& draft) { return jobs_[draft.slot]->finished(); });
    if (drafts.empty()) return {};

    // A drafter's gain is what the trees would lose without it. The trees to verify are merged last.
    std::vector<double> values_without;
    for (int drafter : to_measure) values_without.push_back(policy.allocate(merge(drafts, drafter)).value);
    drafts = merge(std::move(drafts));
    const auto [chosen, width] = policy.choose(drafts);
    std::vector<int> measured;
    for (const SlotDraft& draft : drafts) {
        if (!draft.fixed && jobs_[draft.slot]->depth()) measured.push_back(draft.slot);
    }
    for (size_t i = 0; i < to_measure.size(); i++) {
        for (int slot : measured)
            sources_.gain(slot, to_measure[i]).record((chosen.value - values_without[i]) / measured.size());
    }

    for (size_t i = 0; i < drafts.size(); i++) {
        SlotDraft& draft = drafts[i];
        draft.truncate(chosen.sizes[i]);
        if (!draft.fixed) draft.width = std::min(draft.width, width);
        if (!std::ranges::count(riders_, draft.slot, &PromptChunk::slot))
            draft.run_up = prompts_.run_up(draft.slot);
    }
    return drafts;
}

// Hands a drafter's trees to the slots' mergers. Says whether its gain is to be worked out in this round.
bool Rounds::ask_drafter(int drafter, std::span<SlotDraft> drafts) {
    std::vector<DrafterGain*> gains;
    bool monitored = false;  // a drafter that rested too soon would never earn the warning that it is useless
    for (const SlotDraft& draft : drafts) {
        if (draft.fixed || !jobs_[draft.slot]->depth()) continue;
        gains.push_back(&sources_.gain(draft.slot, drafter));
        monitored |= monitor_.judges(*jobs_[draft.slot]);
    }
    // The policy is asked first, so that monitored drafts use up its probes.
    const bool wanted = !gains.empty() && (policy.wants(drafter, gains) || monitored);

    std::vector<DraftRequest> requests;
    for (const SlotDraft& draft : drafts) {
        const int slot = draft.slot;
        const Job& job = *jobs_[slot];
        if (!takes_draft(job, wanted)) continue;
        const TreeOptions tree{job.branching() ? job.budget() : job.depth(), !job.branching(),
                               job.automatic() ? policy.threshold() * kDrafterThresholdShare : 0,
                               job.request.draft_p_min, job.depth()};
        requests.push_back({slot, job.tokens, tree, job.branching() || sources_.merger(slot),
                            job.request.temperature, job.seed()});
        if (!job.automatic()) continue;
        requests.back().row_cost = policy.threshold();
        requests.back().tokens_per_second = policy.tokens_per_second();
        requests.back().long_depth = job.long_depth();
    }
    if (requests.empty()) return false;

    std::vector<SlotDraft> guesses;
    monitor_.time_drafter(drafter, requests.size(),
                          [&] { guesses = sources_.drafter(drafter).draft(requests); });
    for (size_t i = 0; i < guesses.size(); i++) {
        const int slot = requests[i].slot;
        Tree& tree = guesses[i].tree;
        if (!jobs_[slot]->branching()) tree = tree.trunk(INT32_MAX);
        monitor_.watch(*jobs_[slot], guesses[i]);
        if (Merger* merger = sources_.merger(slot)) {
            merger->offer(drafter, std::move(tree));
        } else {
            SlotDraft& draft = *std::ranges::find(drafts, slot, &SlotDraft::slot);
            draft.tree = std::move(tree);
            draft.sources.resize(draft.tree.size(), 1 << drafter);
        }
    }
    return wanted && (policy.wants_gain(drafter) ||
                      std::ranges::min(gains, {}, &DrafterGain::samples)->samples < kFirstGains);
}

// Gives each draft the tree of all its sources, if it has several.
std::vector<SlotDraft> Rounds::merge(std::vector<SlotDraft> drafts, int without) {
    parallel_for(drafts.size(), slot_threads_, [&](int i) {
        const Job& job = *jobs_[drafts[i].slot];
        Merger* merger = sources_.merger(drafts[i].slot);
        if (!merger) return;
        const MergeOptions options{
            .budget = job.started() ? job.budget() : 0,
            .branching = job.branching(),
            .lookup_depth = job.lookup_depth(),
            .threshold = job.automatic() ? policy.threshold() : 0,
            .lookup_threshold = job.automatic() || job.branching() ? 0 : kChainThreshold,
            .p_min = job.request.draft_p_min,
            .without = job.automatic() ? without : -1};
        SlotDraft merged = merger->merge(options);
        drafts[i].tree = std::move(merged.tree);
        drafts[i].sources = std::move(merged.sources);
    });
    return drafts;
}

// One pass of the target. Each request then follows its draft for as long as the draft holds the target's
// picks.
void Rounds::verify(std::span<const SlotDraft> drafts, bool only_pass) {
    int candidates = 0;
    for (const SlotDraft& draft : drafts) {
        const Job& job = *jobs_[draft.slot];
        candidates = std::max({candidates, job.candidates(), job.looks_up() ? Recycler::kTokens : 0});
    }
    const Stopwatch pass;
    monitor_.time_pass(drafts, [&] { verifier_.verify(drafts, candidates, riders_); });
    if (!riders_.empty()) prompts_.commit_riders(riders_, drafts, pass);

    std::vector<std::vector<int>> paths;
    for (int i = 0; i < std::ssize(drafts); i++) {
        const int slot = drafts[i].slot;
        paths.push_back(jobs_[slot]->walk(drafts[i], [&](int node) { return verifier_.logits(i, node); }));
        if (target_.has_features()) sources_.observe(slot, verifier_.features(i, paths.back()));
    }
    if (only_pass && verifier_.asynchronous()) begin_drafts(drafts);
    for (int i = 0; i < std::ssize(drafts); i++) learn(i, drafts[i], paths[i]);
    target_.commit(drafts, paths);
    for (const SlotDraft& draft : drafts) sources_.advance(draft.slot, jobs_[draft.slot]->tokens, false);
}

// In a batch, the host has much to do between two passes. A GPU spends that time on the next round's drafts.
void Rounds::begin_drafts(std::span<const SlotDraft> verified) {
    for (int drafter = 0; drafter < sources_.drafters(); drafter++) {
        std::vector<Anchor> anchors;
        for (const SlotDraft& draft : verified) {
            const Job& job = *jobs_[draft.slot];
            if (!job.finished() && takes_draft(job, policy.paid(drafter)))
                anchors.push_back({draft.slot, job.tokens.back()});
        }
        if (anchors.size() > 1) sources_.drafter(drafter).begin_draft(anchors);
    }
}

// The merger learns from the new tokens, and the lookup from every row's best logits.
void Rounds::learn(int draft, const SlotDraft& verified, const std::vector<int>& path) {
    const Job& job = *jobs_[verified.slot];
    Merger* merger = sources_.merger(verified.slot);
    if (!merger) return;
    merger->accept(std::span(job.tokens).subspan(verified.length + 1));
    // Unless it was left to chance, a pick says more about the next time than the logits do.
    const Request& request = job.request;
    const bool steered = request.temperature == 0 || !request.grammar.empty() || !request.logit_bias.empty();
    for (int node = 0; job.looks_up() && node < verified.tree.size(); node++) {
        const size_t next = verified.length + 1 + verified.tree.depths[node];
        const bool in_text = std::ranges::binary_search(path, node) && next < job.tokens.size();
        if (!in_text && node >= kScannedNodes && verifier_.cost_model() == CostModel::kFixedShapes) continue;
        const Logits row = verifier_.logits(draft, node);
        const std::vector<Key> scanned =
            row.best.empty() ? best_keys(row.all(), vocab_, Recycler::kTokens) : std::vector<Key>();
        merger->recycle(node, row.best.empty() ? scanned : row.best, in_text,
                        in_text && steered ? job.tokens[next] : -1);
    }
}

}  // namespace pydflash
