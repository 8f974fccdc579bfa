// One request, from its checks to its last token.
#pragma once

#include "llama/image_layout.h"
#include "sampling/reasoning.h"
#include "sampling/sampler.h"
#include "sampling/stop_finder.h"
#include "speculation/merger.h"

namespace pydflash {

class Job {
public:
    // Checks the request against what the generator can do. `max_rows` is the widest pass.
    Job(uint64_t id, const Request& request, const TargetModel& model, ConstraintFactory& constraints,
        const GeneratorInfo& info, int max_rows);

    const uint64_t id;
    const Request
        request;  // its prompt ends before the first token to score, and has placeholders for images
    const ImageLayout images;
    Stats stats;
    std::vector<int32_t> tokens;  // the prompt and the text so far

    // Whether the scheduler has given it room for this step. If not, its slot may hold another text.
    bool scheduled = false;
    bool runs() const { return scheduled && !finished(); }

    // The most tokens that its caches can hold once its prompt has been read and it has had a round.
    int length_after_round() const {
        return std::min<int>(limit(), tokens.size() + unscored().size() + budget_);
    }

    bool finished() const { return !event_.finish_reason.empty() || event_.error; }
    bool started() const {
        return stats.tokens > 0;
    }  // the first token comes from the prompt alone, with no draft

    int limit() const { return std::min<int64_t>(limit_, n_ctx_); }  // on tokens.size()

    // How deep the drafters and the lookup may go now, and how many nodes a draft may have; 0 where none is
    // wanted.
    int depth() const { return depth_now(depth_); }
    int long_depth() const { return branching_ ? depth_now(request.draft_max.value_or(INT32_MAX)) : 0; }
    int lookup_depth() const { return depth_now(lookup_depth_); }
    bool looks_up() const { return lookup_depth_ > 0 && budget_ > 0; }
    int budget() const { return budget_; }
    bool branching() const { return branching_; }
    bool automatic() const { return request.speculation == Speculation::kAuto; }

    // The prompt's tokens that have yet to be scored. They follow `tokens`, and no round may come before
    // them.
    std::span<const int32_t> unscored() const { return std::span(to_score_).subspan(scored_); }

    // Scores the first of them by the logits of the last of `tokens`, and appends it to those.
    void score_next(const Logits& logits);

    uint64_t seed() const { return sampler_.seed(); }

    // If the context is full and the text goes on, drops some of `tokens`, and says so.
    bool shift_context();

    // How many of a row's best logits a pick needs; 0 if it needs them all.
    int candidates() const { return sampler_.candidates(); }

    // Walks a draft whose rows' logits `logits(node)` gives. Returns the nodes that are committed, the anchor
    // first.
    std::vector<int> walk(const SlotDraft& draft, const std::function<Logits(int)>& logits);

    // Scores a draft, verified or not, against the text that follows. The result comes from take_outcomes().
    void watch(Tree draft);
    std::vector<std::vector<int>> take_outcomes();

    // Ends a request for no tokens, whose prompt has been read.
    void end_unstarted(std::shared_ptr<const Conversation> saved) {
        event_.finish_reason = "length";
        event_.conversation = std::move(saved);
    }

    // Whether it only moves a conversation to or from a file, and is no new turn of it.
    bool moves_conversation() const { return request.save_conversation || request.restore; }

    void warn(std::string warning) { event_.warning = std::move(warning); }
    void fail(std::exception_ptr error) { event_.error = std::move(error); }

    // What has happened since the last call, if anything.
    std::optional<Event> take_event();

private:
    struct Watched {
        Tree tree;
        std::vector<int> followed;
    };

    int depth_now(int depth) const;
    void count(uint8_t sources, int SourceStats::* tokens);
    int32_t pick(const Logits& logits);  // and ends the text if that token or a limit says so
    void add_text(int32_t token);
    void follow(int32_t token);

    const TargetModel& model_;
    const std::vector<int32_t> to_score_;
    size_t scored_ = 0;
    std::optional<Sampler> scoring_sampler_;  // has no grammar or filters
    Sampler sampler_;
    StopFinder stops_;
    Reasoning reasoning_;
    int indent_ = -1;  // of a line that has only white space so far
    const int n_ctx_;
    int64_t limit_;  // on tokens.size(), until the next shift
    int depth_ = 0, lookup_depth_ = 0, budget_ = 0;
    bool branching_ = false;
    Event event_;
    std::vector<Watched> watched_;
    std::vector<std::vector<int>> outcomes_;
};

}  // namespace pydflash
