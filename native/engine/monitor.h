// Watches the rounds: times them for the requests' statistics and the policy, and warns of a useless drafter.
#pragma once

#include "core/stopwatch.h"
#include "engine/job.h"
#include "speculation/drafters/drafter.h"
#include "speculation/policy.h"

namespace pydflash {

class Monitor {
public:
    // A `trained` drafter is one that reads the target's features.
    Monitor(Policy& policy, const std::vector<std::unique_ptr<Job>>& jobs, bool trained)
        : policy_(policy), jobs_(jobs), trained_(trained) {}

    void start_round();
    void time_drafter(int drafter, int slots, const std::function<void()>& work);
    void watch(Job& job, const SlotDraft& drafted);
    void end_drafting() { draft_seconds_ = round_.seconds(); }
    void time_pass(std::span<const SlotDraft> drafts, const std::function<void()>& pass);

    // A round that has also read prompts is not `typical`, and the policy learns nothing from its time.
    void end_round(std::span<const SlotDraft> drafts, bool typical);

    // Whether this job's drafts still count towards the verdict on a trained drafter.
    bool judges(const Job& job) const;

private:
    void judge(Job& job, const std::vector<int>& followed);

    Policy& policy_;
    const std::vector<std::unique_ptr<Job>>& jobs_;
    const bool trained_;
    Stopwatch round_;
    double draft_seconds_ = 0;
    int evidence_ = 0, hits_ = 0;
    bool warned_of_nan_ = false;
};

}  // namespace pydflash
