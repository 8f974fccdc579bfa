#include "engine/round.h"

#include <algorithm>
#include <cmath>

#include "core/threads.h"

namespace pydflash {
namespace {

// In a chain, the lookup's tokens go only as far as the path is this probable.
constexpr float kChainThreshold = 0.1;

// Where a stock pass on a GPU leaves whole rows on the host, a rejected node after these is not worth a scan.
constexpr int kScannedNodes = 8;

// Whether a drafter runs for a job. In `auto`, that is the policy's choice.
bool takes_draft(const Job& job, bool auto_wants) {
    return job.depth() && (!job.automatic() || auto_wants);
}

}  // namespace

Rounds::Rounds(const TargetModel& model, TargetContext& target, Sources& sources, PromptReader& prompts,
               const std::vector<std::unique_ptr<Job>>& jobs)
    : policy(target.verifier().pricing(), jobs.size(), sources.drafters()),
      vocab_(model.vocab_size()),
      lane_threads_(model.lane_threads()),
      target_(target),
      verifier_(target.verifier()),
      sources_(sources),
      prompts_(prompts),
      jobs_(jobs),
      monitor_(policy, jobs, target.has_features()),
      drafts_(jobs.size()) {}

void Rounds::run(std::vector<int> lanes, bool riders) {
    riders_.clear();
    monitor_.start_round();
    std::vector<LaneDraft> drafts = draft(std::move(lanes));
    monitor_.end_drafting();
    const std::vector<int> passes = verifier_.plan(drafts);
    for (int first = 0; int count : passes) {
        const auto some = std::span(drafts).subspan(first, count);
        first += count;
        int rows = 0;
        for (const LaneDraft& draft : some) rows += draft.width;
        if (riders && first == std::ssize(drafts))
            riders_ = prompts_.plan_riders(rows, policy.verifying.seconds(rows));
        const Stopwatch pass;
        verify(some, passes.size() == 1);
        if (!riders_.empty()) prompts_.commit_riders(riders_, rows, pass);
    }
    monitor_.end_round(drafts, /*typical=*/riders_.empty());
}

// Each lane's draft is a tree whose root, the anchor, is its newest token.
std::vector<LaneDraft> Rounds::draft(std::vector<int> lanes) {
    int most_rows = 0;
    for (int lane : lanes) {
        if (sources_.follow(lane, *jobs_[lane])) policy.start_request(lane);
        most_rows += 1 + jobs_[lane]->budget();
        drafts_[lane] = {Tree(jobs_[lane]->tokens.back())};
    }
    policy.start_round(lanes, most_rows);

    std::vector<int> to_price;
    for (int drafter = 0; drafter < sources_.drafters(); drafter++) {
        if (ask_drafter(drafter, lanes)) to_price.push_back(drafter);
    }
    std::erase_if(lanes, [&](int lane) { return jobs_[lane]->finished(); });
    if (lanes.empty()) return {};

    // A drafter's payoff is what the trees would lose without it. The trees to verify are merged last.
    std::vector<double> values_without;
    for (int drafter : to_price)
        values_without.push_back(policy.allocate(bids(lanes, merge(lanes, drafter))).value);
    std::vector<Draft> merged = merge(lanes);
    const auto [chosen, width] = policy.choose(bids(lanes, merged));
    std::vector<int> priced = lanes;
    std::erase_if(priced, [&](int lane) { return !jobs_[lane]->automatic() || !jobs_[lane]->depth(); });
    for (size_t i = 0; i < to_price.size(); i++) {
        for (int lane : priced)
            sources_.payoff(lane, to_price[i]).record((chosen.value - values_without[i]) / priced.size());
    }

    std::vector<LaneDraft> drafts;
    for (size_t i = 0; i < lanes.size(); i++) {
        const Job& job = *jobs_[lanes[i]];
        Draft& own = drafts_[lanes[i]] = std::move(merged[i]);
        own.truncate(chosen.sizes[i]);
        drafts.push_back({lanes[i], static_cast<int>(job.tokens.size()) - 1, own.tree,
                          std::min(1 + job.budget(), job.automatic() ? width : INT32_MAX)});
        drafts.back().run_up = prompts_.run_up(lanes[i]);
    }
    return drafts;
}

// Hands a drafter's trees to the lanes' mergers. Says whether its payoff is to be worked out in this round.
bool Rounds::ask_drafter(int drafter, const std::vector<int>& lanes) {
    std::vector<Payoff*> payoffs;
    bool on_trial = false;  // a drafter that rested too soon would never earn the warning that it is useless
    for (int lane : lanes) {
        if (!jobs_[lane]->automatic() || !jobs_[lane]->depth()) continue;
        payoffs.push_back(&sources_.payoff(lane, drafter));
        on_trial |= monitor_.judges(*jobs_[lane]);
    }
    // The policy is asked first, so that the drafts of a trial use up its probes.
    const bool wanted = !payoffs.empty() && (policy.wants(drafter, payoffs) || on_trial);

    std::vector<DraftRequest> requests;
    for (int lane : lanes) {
        const Job& job = *jobs_[lane];
        if (!takes_draft(job, wanted)) continue;
        // Other sources may raise a node's probability, so the drafter's threshold is lower than the round's.
        const TreeOptions tree{job.branching() ? job.budget() : job.depth(), !job.branching(),
                               job.automatic() ? policy.threshold() / 4 : 0, job.request.draft_p_min,
                               job.depth()};
        requests.push_back({lane, job.tokens, tree, job.branching() || sources_.merger(lane),
                            job.request.temperature, job.seed()});
        if (!job.automatic()) continue;
        requests.back().row_price = policy.threshold();
        requests.back().tokens_per_second = policy.tokens_per_second();
    }
    if (requests.empty()) return false;

    std::vector<Drafted> guesses;
    monitor_.time_drafter(drafter, requests.size(),
                          [&] { guesses = sources_.drafter(drafter).draft(requests); });
    for (size_t i = 0; i < guesses.size(); i++) {
        const int lane = requests[i].lane;
        Tree& tree = guesses[i].tree;
        if (!jobs_[lane]->branching()) tree = tree.trunk(INT32_MAX);
        monitor_.watch(*jobs_[lane], guesses[i]);
        if (Merger* merger = sources_.merger(lane)) {
            merger->offer(drafter, std::move(tree));
        } else {
            drafts_[lane].tree = std::move(tree);
            drafts_[lane].sources.resize(drafts_[lane].tree.size(), 1 << drafter);
        }
    }
    return wanted &&
           (policy.wants_payoff(drafter) || std::ranges::min(payoffs, {}, &Payoff::samples)->samples < 4);
}

std::vector<Draft> Rounds::merge(const std::vector<int>& lanes, int without) {
    std::vector<Draft> drafts(lanes.size());
    parallel_for(lanes.size(), lane_threads_, [&](int i) {
        const int lane = lanes[i];
        const Job& job = *jobs_[lane];
        Merger* merger = sources_.merger(lane);
        const MergeOptions options{
            .budget = job.started() ? job.budget() : 0,
            .branching = job.branching(),
            .lookup_depth = job.lookup_depth(),
            .threshold = job.automatic() ? policy.threshold() : 0,
            .lookup_threshold = job.automatic() || job.branching() ? 0 : kChainThreshold,
            .p_min = job.request.draft_p_min,
            .without = job.automatic() ? without : -1};
        drafts[i] = merger ? merger->merge(options) : drafts_[lane];
    });
    return drafts;
}

std::vector<Policy::Bid> Rounds::bids(const std::vector<int>& lanes, const std::vector<Draft>& drafts) const {
    std::vector<Policy::Bid> all;
    for (size_t i = 0; i < lanes.size(); i++) {
        const Job& job = *jobs_[lanes[i]];
        all.push_back({lanes[i], drafts[i].tree.logprobs, 1 + job.budget(), !job.automatic()});
    }
    return all;
}

// One pass of the target. Each request then follows its draft for as long as the draft holds the target's
// picks.
void Rounds::verify(std::span<const LaneDraft> drafts, bool only_pass) {
    int candidates = 0;
    for (const LaneDraft& draft : drafts) {
        const Job& job = *jobs_[draft.lane];
        candidates = std::max({candidates, job.candidates(), job.looks_up() ? Recycler::kTokens : 0});
    }
    monitor_.time_pass(drafts, [&] { verifier_.verify(drafts, candidates, riders_); });

    std::vector<std::vector<int>> paths;
    for (int i = 0; i < std::ssize(drafts); i++) {
        const int lane = drafts[i].lane;
        paths.push_back(
            jobs_[lane]->walk(drafts_[lane], [&](int node) { return verifier_.logits(i, node); }));
        if (target_.has_features()) sources_.observe(lane, verifier_.features(i, paths.back()));
    }
    if (only_pass && verifier_.pricing() == Pricing::kByTile) begin_drafts(drafts);
    for (int i = 0; i < std::ssize(drafts); i++) learn(i, drafts[i], paths[i]);
    target_.commit(drafts, paths);
    for (const LaneDraft& draft : drafts) sources_.advance(draft.lane, jobs_[draft.lane]->tokens, false);
}

// In a batch, the host has much to do between two passes. A GPU spends that time on the next round's drafts.
void Rounds::begin_drafts(std::span<const LaneDraft> verified) {
    for (int drafter = 0; drafter < sources_.drafters(); drafter++) {
        std::vector<Anchor> anchors;
        for (const LaneDraft& draft : verified) {
            const Job& job = *jobs_[draft.lane];
            if (!job.finished() && takes_draft(job, policy.paid(drafter)))
                anchors.push_back({draft.lane, job.tokens.back()});
        }
        if (anchors.size() > 1) sources_.drafter(drafter).begin_draft(anchors);
    }
}

// The merger learns from the new tokens, and the lookup from every row's best logits.
void Rounds::learn(int draft, const LaneDraft& verified, const std::vector<int>& path) {
    const Job& job = *jobs_[verified.lane];
    Merger* merger = sources_.merger(verified.lane);
    if (!merger) return;
    merger->accept(std::span(job.tokens).subspan(verified.length + 1));
    // Unless it was left to chance, a pick says more about the next time than the logits do.
    const Request& request = job.request;
    const bool steered = request.temperature == 0 || !request.grammar.empty() || !request.logit_bias.empty();
    for (int node = 0; job.looks_up() && node < verified.tree.size(); node++) {
        const size_t next = verified.length + 1 + verified.tree.depths[node];
        const bool in_text = std::ranges::binary_search(path, node) && next < job.tokens.size();
        if (!in_text && node >= kScannedNodes && verifier_.pricing() == Pricing::kFixedShapes) continue;
        const Logits row = verifier_.logits(draft, node);
        const std::vector<Key> scanned =
            row.best.empty() ? best_keys(row.all(), vocab_, Recycler::kTokens) : std::vector<Key>();
        merger->recycle(node, row.best.empty() ? scanned : row.best, in_text,
                        in_text && steered ? job.tokens[next] : -1);
    }
}

}  // namespace pydflash
