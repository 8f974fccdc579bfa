// Watches the rounds: times them for the requests' statistics and the policy, and warns of a useless drafter.
#pragma once

#include "decode/drafter.h"
#include "decode/job.h"
#include "decode/policy.h"
#include "decode/stopwatch.h"

namespace pydflash {

class Monitor {
public:
    // A `trained` drafter is one that reads the target's features.
    Monitor(Policy& policy, const std::vector<std::unique_ptr<Job>>& jobs, bool trained)
        : policy_(policy), jobs_(jobs), trained_(trained) {}

    void start_round();
    void watch(Job& job, Drafted drafted);
    void end_drafting(int lanes);
    void time_pass(std::span<const LaneDraft> drafts, const std::function<void()>& pass);
    void end_round(std::span<const LaneDraft> drafts);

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
