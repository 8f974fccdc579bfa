// One round for all decoding requests: draft, verify, commit.
#pragma once

#include <chrono>

#include "decode/drafter.h"
#include "decode/job.h"
#include "decode/policy.h"

namespace pydflash {

class Stopwatch {
public:
    double seconds() const {
        return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
    }

private:
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

class Rounds {
public:
    // `jobs` holds each lane's job, or null. The drafter may be null.
    Rounds(const TargetModel& model, TargetContext& target, Drafter* drafter,
           const std::vector<std::unique_ptr<Job>>& jobs);

    void run(const std::vector<int>& lanes);

private:
    struct Plan {
        int lane;
        Job* job;
        int width;   // that a GPU runs, however few nodes the draft has
        int leaves;  // that the target sets ids aside for; 0 for a chain
        Tree draft;
    };

    int padded_lanes(size_t lanes) const;
    std::vector<Plan> draft(const std::vector<int>& lanes);
    void verify(std::span<const Plan> plans);
    Tree fitted(const Tree& tree, int width, float min_logprob) const;
    void check_health(Job& job, const Drafted& drafted);
    void judge(Job& job, const std::vector<int>& followed);

    TargetContext& target_;
    Drafter* drafter_;
    const std::vector<std::unique_ptr<Job>>& jobs_;
    const bool fixed_shapes_, recurrent_;
    Policy policy_;
    int evidence_ = 0, hits_ = 0;
    bool warned_of_nan_ = false;
};

}  // namespace pydflash
