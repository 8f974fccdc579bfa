#include "engine/scorer.h"

#include <algorithm>
#include <numeric>

namespace pydflash {
namespace {

// New requests, hang-ups and signals are seen only between steps.
constexpr double kScoringStepSeconds = 0.5;

// While other slots decode, scoring gets this many times the time of their round, and at least these seconds.
constexpr double kScoringShare = 2, kLeastScoringSeconds = 0.05;

// Rows of a pass: before any has been timed, and the fewest over which reading the weights is worth it.
constexpr int kFirstScoringRows = 32, kLeastScoringRows = 16;

}  // namespace

void Scorer::run(std::vector<int> slots, std::optional<double> round_seconds) {
    prompts_.finish();  // so that the timing is this pass's own
    const Stopwatch stopwatch;
    // Prompts with little left go first, so that a long one holds nobody up.
    std::ranges::stable_sort(slots, {}, [&](int slot) { return jobs_[slot]->unscored().size(); });
    std::vector<SlotDraft> all = chains(slots, affordable_rows(round_seconds));
    for (int first = 0; int count : target_.verifier().plan(all)) {
        score(std::span(all).subspan(first, count));
        first += count;
    }

    const double seconds = stopwatch.seconds();
    int rows = 0;
    for (const SlotDraft& chain : all) {
        rows += chain.width;
        jobs_[chain.slot]->stats.prompt_seconds += seconds;
    }
    if (rows >= kLeastScoringRows) row_seconds_ = std::max(seconds, 1e-9) / rows;
}

int Scorer::affordable_rows(std::optional<double> round_seconds) const {
    const double seconds =
        round_seconds ? std::clamp(kScoringShare * *round_seconds, kLeastScoringSeconds, kScoringStepSeconds)
                      : kScoringStepSeconds;
    const double rows = row_seconds_ == 0 ? kFirstScoringRows : seconds / row_seconds_;
    return std::min<double>(std::max<double>(rows, kLeastScoringRows), target_.max_rows());
}

// The row of a chain's last token scores the token after it, which is the next chain's anchor.
std::vector<SlotDraft> Scorer::chains(std::span<const int> slots, int rows) const {
    const int longest = 1 + std::max(info_.max_tree_budget, info_.draft_max);  // as in a round
    std::vector<SlotDraft> all;
    for (int slot : slots) {
        const Job& job = *jobs_[slot];
        std::vector<int32_t> run_up = prompts_.run_up(slot);
        const int size = std::min<int>(
            {longest, rows - static_cast<int>(run_up.size()), static_cast<int>(job.unscored().size())});
        if (size < 1) continue;
        rows -= run_up.size() + size;
        Tree chain(job.tokens.back());
        for (int32_t token : job.unscored().first(size - 1)) chain.add(chain.size() - 1, token);
        all.push_back({.slot = slot,
                       .length = static_cast<int>(job.tokens.size()) - 1,
                       .tree = std::move(chain),
                       .width = size,
                       .run_up = std::move(run_up)});
        // ggml's pass would pad several chains to one width, by more than a recurrent state can roll back.
        if (!target_.verifier().mixes_prompts()) break;
    }
    return all;
}

// One pass of the target. The drafters follow the text, since the request may go on to generate.
void Scorer::score(std::span<const SlotDraft> chains) {
    Verifier& verifier = target_.verifier();
    verifier.verify(chains, /*best=*/0);
    std::vector<std::vector<int>> paths;
    for (int i = 0; i < std::ssize(chains); i++) {
        const int slot = chains[i].slot;
        std::vector<int>& path = paths.emplace_back(chains[i].tree.size());
        std::iota(path.begin(), path.end(), 0);
        for (int node : path) jobs_[slot]->score_next(verifier.logits(i, node));
        if (target_.has_features()) sources_.observe(slot, verifier.features(i, path));
    }
    target_.commit(chains, paths);
    for (const SlotDraft& chain : chains) {
        const Job& job = *jobs_[chain.slot];
        sources_.advance(chain.slot, job.tokens, job.budget() > 0);
    }
}

}  // namespace pydflash
