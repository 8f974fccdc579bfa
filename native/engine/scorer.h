// Gives the log-probabilities of prompts' tokens.
//
// A prefill computes no logits, so the tokens to score run as a chain that is accepted whole. Each row then
// has the logits that it has in a round, and only one pass's logits exist at a time.
#pragma once

#include "engine/prompt_reader.h"

namespace pydflash {

class Scorer {
public:
    // `jobs` holds each slot's job, or null.
    Scorer(TargetContext& target, Sources& sources, PromptReader& prompts,
           const std::vector<std::unique_ptr<Job>>& jobs, const GeneratorInfo& info)
        : target_(target), sources_(sources), prompts_(prompts), jobs_(jobs), info_(info) {}

    // Scores the next tokens of these slots' prompts. `round_seconds` is the time of a round that waits for
    // this, if one does.
    void run(std::vector<int> slots, std::optional<double> round_seconds);

private:
    int affordable_rows(std::optional<double> round_seconds) const;
    std::vector<SlotDraft> chains(std::span<const int> slots, int rows) const;
    void score(std::span<const SlotDraft> chains);

    TargetContext& target_;
    Sources& sources_;
    PromptReader& prompts_;
    const std::vector<std::unique_ptr<Job>>& jobs_;
    const GeneratorInfo& info_;
    double row_seconds_ = 0;  // of the last pass that was wide enough to tell
};

}  // namespace pydflash
