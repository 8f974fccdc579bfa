#include "decode/round.h"

#include <algorithm>
#include <cmath>

namespace pydflash {
namespace {

// The first `width` nodes of a tree that are likely enough, without those that would give it too many leaves.
Tree pruned(const Tree& tree, int width, int max_leaves, float min_logprob) {
    std::vector<bool> has_child(tree.size());
    int nodes = 1, leaves = 1;
    return tree.filtered([&](int node) {
        const bool forks = has_child[tree.parents[node]];
        if (nodes == width || leaves + forks > max_leaves || tree.logprobs[node] < min_logprob) return false;
        nodes++, leaves += forks;
        has_child[tree.parents[node]] = true;
        return true;
    });
}

}  // namespace

Rounds::Rounds(TargetContext& target, Drafter* drafter, const std::vector<std::unique_ptr<Job>>& jobs)
    : target_(target),
      verifier_(target.verifier()),
      drafter_(drafter),
      jobs_(jobs),
      policy_(verifier_.pricing()),
      monitor_(policy_, jobs, target.has_features()) {}

void Rounds::run(const std::vector<int>& lanes) {
    monitor_.start_round();
    std::vector<LaneDraft> drafts = draft(lanes);
    const std::vector<int> passes = verifier_.plan(drafts);
    for (int first = 0; int count : passes) {
        verify(std::span(drafts).subspan(first, count));
        first += count;
    }
    monitor_.end_round(drafts);
}

// Each lane's draft is a tree whose root, the anchor, is its newest token.
std::vector<LaneDraft> Rounds::draft(const std::vector<int>& lanes) {
    int widest = 1;
    for (int lane : lanes) {
        if (jobs_[lane]->automatic()) widest = std::max(widest, 1 + jobs_[lane]->budget());
    }
    const int priced_lanes = verifier_.padded_lanes(lanes.size());
    const Policy::Choice choice = policy_.choose(priced_lanes, widest);

    std::vector<LaneDraft> drafts;
    std::vector<DraftRequest> requests;
    for (int lane : lanes) {
        const Job& job = *jobs_[lane];
        const int width = std::min(1 + job.budget(), job.automatic() ? choice.width : INT32_MAX);
        drafts.push_back(
            {lane, static_cast<int>(job.tokens.size()) - 1, Tree(job.tokens.back()), width, job.branching()});
        if (job.depth() <= 0 || (job.automatic() && !choice.draft)) continue;
        const TreeOptions tree{job.branching() ? job.budget() : job.depth(), !job.branching(), 0,
                               job.request.draft_p_min, job.depth()};
        requests.push_back({lane, job.tokens, tree, job.branching() || job.automatic(),
                            job.request.temperature, job.request.seed});
    }
    if (requests.empty()) return drafts;

    std::vector<Drafted> guesses = drafter_->draft(requests);
    for (size_t i = 0; i < guesses.size(); i++) {
        LaneDraft& draft = *std::ranges::find(drafts, requests[i].lane, &LaneDraft::lane);
        Job& job = *jobs_[draft.lane];
        Tree& tree = guesses[i].tree;
        if (!job.branching()) tree = tree.trunk(INT32_MAX);
        draft.tree = pruned(tree, draft.width, verifier_.max_leaves(),
                            job.automatic() ? choice.min_logprob : -INFINITY);
        monitor_.watch(job, std::move(guesses[i]));
    }
    std::erase_if(drafts, [&](const LaneDraft& draft) { return jobs_[draft.lane]->finished(); });
    monitor_.end_drafting(priced_lanes);
    return drafts;
}

// One pass of the target. Each request then follows its draft for as long as the draft holds the target's
// picks.
void Rounds::verify(std::span<const LaneDraft> drafts) {
    int candidates = 0;
    for (const LaneDraft& draft : drafts) candidates = std::max(candidates, jobs_[draft.lane]->candidates());
    monitor_.time_pass(drafts, [&] { verifier_.verify(drafts, candidates); });

    std::vector<std::vector<int>> paths;
    for (int i = 0; i < std::ssize(drafts); i++) {
        paths.push_back(
            jobs_[drafts[i].lane]->walk(drafts[i].tree, [&](int node) { return verifier_.logits(i, node); }));
        if (target_.has_features()) drafter_->observe(drafts[i].lane, verifier_.features(i, paths.back()));
    }
    target_.commit(drafts, paths);
}

}  // namespace pydflash
