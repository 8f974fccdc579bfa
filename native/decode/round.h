// One round for all decoding requests: draft, verify, commit.
#pragma once

#include "decode/monitor.h"

namespace pydflash {

class Rounds {
public:
    // `jobs` holds each lane's job, or null. The drafter may be null.
    Rounds(TargetContext& target, Drafter* drafter, const std::vector<std::unique_ptr<Job>>& jobs);

    void run(const std::vector<int>& lanes);

private:
    std::vector<LaneDraft> draft(const std::vector<int>& lanes);
    void verify(std::span<const LaneDraft> drafts);

    TargetContext& target_;
    Verifier& verifier_;
    Drafter* drafter_;
    const std::vector<std::unique_ptr<Job>>& jobs_;
    Policy policy_;
    Monitor monitor_;
};

}  // namespace pydflash
