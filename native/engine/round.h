// One round for all decoding requests: draft, verify, commit.
#pragma once

#include "engine/monitor.h"
#include "engine/prompt_reader.h"

namespace pydflash {

class Rounds {
public:
    // `jobs` holds each lane's job, or null.
    Rounds(const TargetModel& model, TargetContext& target, Sources& sources, PromptReader& prompts,
           const std::vector<std::unique_ptr<Job>>& jobs);

    // With `riders`, the round's last pass may also read chunks of the other slots' prompts.
    void run(std::vector<int> lanes, bool riders);

    // The chunks that the last round took along, even if it failed.
    const std::vector<PromptChunk>& riders() const { return riders_; }

    Policy policy;

private:
    bool ask_drafter(int drafter, const std::vector<int>& lanes);
    std::vector<Draft> merge(const std::vector<int>& lanes, int without = -1);
    std::vector<Policy::Bid> bids(const std::vector<int>& lanes, const std::vector<Draft>& drafts) const;
    std::vector<LaneDraft> draft(std::vector<int> lanes);
    void verify(std::span<const LaneDraft> drafts, bool only_pass);
    void begin_drafts(std::span<const LaneDraft> verified);
    void learn(int draft, const LaneDraft& verified, const std::vector<int>& path);

    const int vocab_, lane_threads_;
    TargetContext& target_;
    Verifier& verifier_;
    Sources& sources_;
    PromptReader& prompts_;
    const std::vector<std::unique_ptr<Job>>& jobs_;
    Monitor monitor_;
    std::vector<Draft> drafts_;  // of each lane, in this round
    std::vector<PromptChunk> riders_;
};

}  // namespace pydflash
