#include "decode/round.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace pydflash {
namespace {

// A drafter is judged once, by its first drafts. A tree's first level has several tries, so it says more.
constexpr int kEvidenceToJudge = 48, kTreeEvidence = 6, kChainEvidence = 2;

}  // namespace

Rounds::Rounds(const TargetModel& model, TargetContext& target, Drafter* drafter,
               const std::vector<std::unique_ptr<Job>>& jobs)
    : target_(target),
      drafter_(drafter),
      jobs_(jobs),
      fixed_shapes_(!model.on_cpu()),
      recurrent_(model.recurrent()),
      policy_(fixed_shapes_) {}

void Rounds::run(const std::vector<int>& lanes) {
    const Stopwatch round;
    std::vector<Plan> plans = draft(lanes);
    const double draft_seconds = round.seconds();

    // A pass takes as many lanes as fit. Recurrent layers roll back only lanes of one length.
    int total = 0;
    if (recurrent_) std::ranges::stable_sort(plans, {}, &Plan::width);
    for (size_t first = 0, end = 0; first < plans.size(); first = end) {
        int rows = 0;
        while (end < plans.size() && rows + plans[end].width <= target_.max_rows() &&
               (!recurrent_ || plans[end].width == plans[first].width)) {
            rows += plans[end++].width;
        }
        // Padding stands in for lanes that have left.
        const int spare = (padded_lanes(plans.size()) - plans.size()) * plans[0].width;
        if (end - first == plans.size() && rows + spare <= target_.max_rows())
            plans.back().width += spare, rows += spare;
        verify(std::span(plans).subspan(first, end - first));
        total += rows;
    }

    const double seconds = round.seconds();
    policy_.record_round(total, seconds - draft_seconds);
    for (const Plan& plan : plans) {
        Stats& stats = plan.job->stats;
        (stats.rounds ? stats.decode_seconds : stats.prompt_seconds) += seconds;
        if (stats.rounds) stats.draft_seconds += draft_seconds;
        for (const std::vector<int>& followed : plan.job->take_outcomes()) {
            if (plan.job->request.speculation == Speculation::kAuto) policy_.record_outcome(followed);
            judge(*plan.job, followed);
        }
    }
}

// A GPU runs few shapes, so that each keeps its CUDA graph.
int Rounds::padded_lanes(size_t lanes) const {
    return fixed_shapes_ && !recurrent_ ? std::min(std::bit_ceil(lanes), jobs_.size()) : lanes;
}

std::vector<Rounds::Plan> Rounds::draft(const std::vector<int>& lanes) {
    int widest = 1;
    for (int lane : lanes) {
        const Job& job = *jobs_[lane];
        if (job.request.speculation == Speculation::kAuto && job.budget() > 0)
            widest = std::max(widest, 1 + job.budget());
    }
    // A power of two suits a GPU's kernels, so one node more than that is not worth a width of its own.
    if (widest > 16 && std::has_single_bit(static_cast<unsigned>(widest - 1))) widest--;
    const Policy::Choice choice = policy_.choose(padded_lanes(lanes.size()), widest);

    std::vector<Plan> plans;
    std::vector<DraftRequest> requests;
    for (int lane : lanes) {
        Job& job = *jobs_[lane];
        const Request& asked = job.request;
        const bool automatic = asked.speculation == Speculation::kAuto;
        const bool branching = job.branching();
        const int width = std::min(1 + job.budget(), automatic ? choice.width : INT32_MAX);
        plans.push_back({lane, &job, width,
                         branching && width > 2 ? std::min(width - 1, target_.max_leaves()) : 0,
                         Tree(job.tokens.back())});
        if (job.depth() <= 0 || (automatic && !choice.draft)) continue;
        const TreeOptions tree{branching ? job.budget() : job.depth(), !branching, 0, asked.draft_p_min,
                               job.depth()};
        requests.push_back({lane, job.tokens, tree, branching || automatic, asked.temperature, asked.seed});
    }

    if (!requests.empty()) {
        const Stopwatch drafting;
        std::vector<Drafted> drafts = drafter_->draft(requests);
        for (size_t i = 0; i < drafts.size(); i++) {
            Plan& plan = *std::ranges::find(plans, requests[i].lane, &Plan::lane);
            const bool automatic = plan.job->request.speculation == Speculation::kAuto;
            check_health(*plan.job, drafts[i]);
            if (!plan.job->branching()) drafts[i].tree = drafts[i].tree.trunk(INT32_MAX);
            plan.draft = fitted(drafts[i].tree, plan.width, automatic ? choice.min_logprob : -INFINITY);
            plan.job->watch(std::move(drafts[i].tree));
        }
        policy_.record_draft(padded_lanes(lanes.size()), drafting.seconds());
    }
    std::erase_if(plans, [](const Plan& plan) { return plan.job->finished(); });
    for (Plan& plan : plans) {
        if (!fixed_shapes_ && !(recurrent_ && plans.size() > 1)) plan.width = plan.draft.size();
        if (!fixed_shapes_ && plan.draft.is_chain()) plan.leaves = 0;
    }
    return plans;
}

// The first nodes of a tree, without those that would give it more leaves than the target has ids for.
Tree Rounds::fitted(const Tree& tree, int width, float min_logprob) const {
    std::vector<bool> has_child(tree.size());
    int nodes = 1, leaves = 1;
    return tree.filtered([&](int node) {
        const bool forks = has_child[tree.parents[node]];
        if (nodes == width || leaves + forks > target_.max_leaves() || tree.logprobs[node] < min_logprob)
            return false;
        nodes++, leaves += forks;
        return static_cast<bool>(has_child[tree.parents[node]] = true);
    });
}

void Rounds::check_health(Job& job, const Drafted& drafted) {
    if (drafted.error) job.fail(drafted.error);
    if (!drafted.finite && !std::exchange(warned_of_nan_, true)) {
        job.warn("the drafter's scores are not finite, so its drafts are useless; the text is not affected");
    }
}

void Rounds::judge(Job& job, const std::vector<int>& followed) {
    if (evidence_ >= kEvidenceToJudge || warned_of_nan_) return;
    if (job.request.temperature > 1 || !job.request.grammar.empty() || !job.request.logit_bias.empty())
        return;
    const int weight = job.branching() ? kTreeEvidence : kChainEvidence;
    evidence_ += weight;
    if (!followed.empty()) hits_ += followed[0] == 1 ? weight : weight / 2;  // node 1 is its best guess
    if (evidence_ >= kEvidenceToJudge && hits_ * 8 < evidence_ && !drafter_->features().layers.empty()) {
        job.warn("the drafter is almost never right; it was probably trained for another target");
    }
}

void Rounds::verify(std::span<const Plan> plans) {
    const Stopwatch verifying;
    std::vector<TargetContext::Draft> drafts;
    for (const Plan& plan : plans) {
        Tree padded = plan.draft;
        while (padded.size() < plan.width) padded.add(padded.size() - 1, 0);
        drafts.push_back({plan.lane, std::move(padded), plan.leaves});
    }
    target_.verify(std::move(drafts));
    const double seconds = verifying.seconds();

    std::vector<std::vector<int>> paths;
    for (int first = 0; const Plan& plan : plans) {
        if (plan.job->started()) plan.job->stats.verify_seconds += seconds;
        paths.push_back(plan.job->walk(plan.draft, [&](int node) { return target_.logits(first + node); }));
        for (int node : paths.back()) {
            if (target_.has_features()) drafter_->observe(plan.lane, target_.features(first + node));
        }
        first += plan.width;
    }
    target_.commit(paths);
}

}  // namespace pydflash
