#pragma once

#include <exception>

#include "pydflash/tree.h"

namespace pydflash {

// One slot's draft, all through a round: a drafter makes it, the merger joins it with others, the policy
// cuts it, the verifier runs it, and the request follows it.
struct SlotDraft {
    int slot = 0;
    int length = 0;  // of the slot's committed text, after which the tree's anchor stands
    Tree tree;

    // The most nodes that the slot's drafts have for now. Verifier::plan() turns it into the draft's rows.
    int width = 1;
    int known = 0;  // its first nodes, which have run already; see Verifier::resumes()

    // The last tokens of a prompt before the anchor, which the pass reads too. They count towards `length`.
    std::vector<int32_t> run_up;

    std::vector<uint8_t> sources = {0};  // for each node, a bit for each source that proposed it
    bool fixed = false;                  // the request chose its own mode, so the tree is verified whole

    // What can go wrong in a drafter.
    bool finite = true;  // false if its numbers broke down
    std::exception_ptr error;

    void truncate(int nodes) {
        tree.tokens.resize(nodes);
        tree.parents.resize(nodes);
        tree.depths.resize(nodes);
        tree.logprobs.resize(nodes);
        sources.resize(nodes);
    }
};

}  // namespace pydflash
