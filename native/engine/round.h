// One round for all decoding requests: draft, verify, commit.
#pragma once

#include "engine/monitor.h"
#include "engine/prompt_reader.h"

namespace pydflash {

class Rounds {
public:
    // `jobs` holds each slot's job, or null.
    Rounds(const TargetModel& model, TargetContext& target, Sources& sources, PromptReader& prompts,
           const std::vector<std::unique_ptr<Job>>& jobs);

    // With `riders`, the round's last pass may also read chunks of the other slots' prompts. Without, it
    // reads `last_chunks`, which end the prompts of some of `slots`.
    void run(std::vector<int> slots, bool riders, std::vector<PromptChunk> last_chunks);

    // The chunks that the last round took along, even if it failed.
    const std::vector<PromptChunk>& riders() const { return riders_; }

    Policy policy;

private:
    bool ask_drafter(int drafter, std::span<SlotDraft> drafts);
    std::vector<SlotDraft> merge(std::vector<SlotDraft> drafts, int without = -1);
    std::vector<SlotDraft> draft(const std::vector<int>& slots);
    void verify(std::span<const SlotDraft> drafts, bool only_pass);
    void begin_drafts(std::span<const SlotDraft> verified);
    void learn(int draft, const SlotDraft& verified, const std::vector<int>& path);

    const int vocab_, slot_threads_;
    TargetContext& target_;
    Verifier& verifier_;
    Sources& sources_;
    PromptReader& prompts_;
    const std::vector<std::unique_ptr<Job>>& jobs_;
    Monitor monitor_;
    std::vector<PromptChunk> riders_;
};

}  // namespace pydflash
