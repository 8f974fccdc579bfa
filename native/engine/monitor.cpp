#include "engine/monitor.h"

#include <utility>

namespace pydflash {
namespace {

// A drafter is judged once, by its first drafts. A tree's first level has several tries, so it says more.
constexpr int kEvidenceToJudge = 48, kTreeEvidence = 6, kChainEvidence = 2;
constexpr int kMostTriesPerHit = 8;

}  // namespace

void Monitor::start_round() {
    round_ = {};
    draft_seconds_ = 0;
}

void Monitor::time_drafter(int drafter, int slots, const std::function<void()>& work) {
    const Stopwatch drafting;
    work();
    policy_.record_draft(drafter, slots, drafting.seconds());
}

void Monitor::watch(Job& job, const SlotDraft& drafted) {
    if (drafted.error) job.fail(drafted.error);
    if (!drafted.finite && !std::exchange(warned_of_nan_, true))
        job.warn("the drafter's scores are not finite, so its drafts are useless; the text is not affected");
    if (judges(job)) job.watch(drafted.tree);
}

void Monitor::time_pass(std::span<const SlotDraft> drafts, const std::function<void()>& pass) {
    const Stopwatch verifying;
    pass();
    const double seconds = verifying.seconds();
    for (const SlotDraft& draft : drafts) {
        if (Job& job = *jobs_[draft.slot]; job.started()) job.stats.verify_seconds += seconds;
    }
}

void Monitor::end_round(std::span<const SlotDraft> drafts, bool typical) {
    const double seconds = round_.seconds();
    int rows = 0;
    for (const SlotDraft& draft : drafts) rows += draft.width;
    if (rows) policy_.record_round(rows, typical ? std::optional(seconds - draft_seconds_) : std::nullopt);
    for (const SlotDraft& draft : drafts) {
        Job& job = *jobs_[draft.slot];
        (job.stats.rounds ? job.stats.decode_seconds : job.stats.prompt_seconds) += seconds;
        if (job.stats.rounds && job.budget()) job.stats.draft_seconds += draft_seconds_;
        for (const std::vector<int>& followed : job.take_outcomes()) judge(job, followed);
    }
}

bool Monitor::judges(const Job& job) const {
    return evidence_ < kEvidenceToJudge && !warned_of_nan_ && trained_ && job.request.temperature <= 1 &&
           job.request.grammar.empty() && job.request.logit_bias.empty();
}

void Monitor::judge(Job& job, const std::vector<int>& followed) {
    if (!judges(job)) return;
    const int weight = job.branching() ? kTreeEvidence : kChainEvidence;
    evidence_ += weight;
    if (!followed.empty()) hits_ += followed[0] == 1 ? weight : weight / 2;  // node 1 is its best guess
    if (evidence_ >= kEvidenceToJudge && hits_ * kMostTriesPerHit < evidence_)
        job.warn("the drafter is almost never right; it was probably trained for another target");
}

}  // namespace pydflash
