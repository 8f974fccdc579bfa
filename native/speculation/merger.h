// Makes one request's tree of all sources' guesses, and learns from the text how far to trust each.
#pragma once

#include <optional>

#include "llama/draft.h"
#include "speculation/calibration.h"

namespace pydflash {

struct MergeOptions {
    int budget;  // nodes besides the anchor
    bool branching;
    int lookup_depth;
    float threshold = 0;         // paths less probable than this are left out
    float lookup_threshold = 0;  // likewise, for those that only the lookup proposes
    float p_min = 0;             // the lookup adds nothing to a node whose best child is less probable
    int without = -1;            // a drafter to leave out
};

class Merger {
public:
    // Without a recycler there is no lookup. The text will grow to at most `limit` tokens.
    Merger(Calibration& calibration, Recycler* recycler, std::span<const int32_t> prompt, int limit,
           float temperature, uint64_t seed);

    // A drafter's tree after the text so far. If its log-probabilities are all 0, earlier siblings rank
    // higher.
    void offer(int drafter, Tree tree);

    // Takes the most probable remaining path until the budget is spent, so a smaller budget gives a prefix.
    // It only reads the calibration and the recycler, so several slots may merge at once.
    SlotDraft merge(const MergeOptions& options);

    // Recycles the target's row for a node of the last tree that was merged, or for the anchor. A `pick`
    // ranks first, whatever its logit is.
    void recycle(int node, std::span<const Key> best, bool in_text, int32_t pick = -1);

    // The text's next tokens. It comes before the round's rows are recycled, which would give them away.
    void accept(std::span<const int32_t> tokens);

    int length() const { return here_.end.length; }  // of the text
    int longest_match() const { return here_.end.longest(); }
    Streak streak(int drafter) const { return here_.streaks[drafter]; }

private:
    // What the sources know at the end of the text, or of a path after it.
    struct Place {
        TextEnd end;
        std::array<int, kMaxDrafters> nodes;  // in each drafter's tree; -1: not in it
        std::array<Streak, kMaxDrafters + 1> streaks{};
    };

    // Fills candidates_. The lookup takes part if it is to recall any tokens of each context.
    void gather(const Place& place, int recycled);
    void gather_drafted(const Place& place, int drafter);
    void gather_looked_up(const Place& place, int recycled);
    Candidate& candidate(int32_t token);
    void move_on(Place& place, int32_t token, uint8_t sources) const;

    Calibration& calibration_;
    Recycler* recycler_;
    std::optional<MatchIndex> index_;
    const float temperature_;
    const uint64_t seed_;

    int32_t anchor_;
    Place here_;
    std::array<Tree, kMaxDrafters> offered_;
    std::vector<Recent> recents_;        // of the last tree's nodes
    std::vector<Candidate> candidates_;  // at the last place that was asked for
    std::array<uint16_t, 256> slots_{};  // by a token's low bits: where it probably is among them
};

}  // namespace pydflash
