// Reads the slots' prompts a chunk a step: in a pass of their own, or in the pass of the other slots' round.
#pragma once

#include "core/stopwatch.h"
#include "engine/image_encoder.h"
#include "engine/sources.h"

namespace pydflash {

class PromptReader {
public:
    // `jobs` holds each slot's job, or null.
    PromptReader(const TargetModel& model, TargetContext& target, Sources& sources,
                 const ImageEncoder& images, const std::vector<std::unique_ptr<Job>>& jobs);

    // The slots whose jobs have chunks to read now, and those that can have a round.
    std::vector<int> reading_slots() const;
    std::vector<int> ready_slots() const;

    // Until clear_stops(), a slot reads only so many tokens of its prompt, and has no round.
    void stop_at(int slot, int length) { stops_[slot] = std::min(stops_[slot], length); }
    void clear_stops() { stops_.assign(jobs_.size(), INT32_MAX); }

    // The most tokens that a step can add to a slot by chunks, by scoring, and as a run-up.
    int most_rows_a_step() const;

    // Reading fewer rows twice costs less than having one more pass.
    int rows_worth_a_pass() const;

    // The tokens between a ready slot's cache and its anchor, which its first round reads.
    std::vector<int32_t> run_up(int slot) const;

    // The chunks for a pass of their own. `round_seconds` is the time of a round that waits for it, if one
    // does.
    std::vector<PromptChunk> plan(std::optional<double> round_seconds) const;

    // Whether a pass within a step's time would leave nothing of any prompt but a run-up.
    bool fit_one_pass() const;

    // Those chunks, if they can share the pass of the first round, which saves a reading of the weights. It
    // is empty otherwise. Only for when no slot is decoding.
    std::vector<PromptChunk> last_chunks() const;

    // Starts a pass of their own. A GPU runs it while the host goes on, and the pass before it has ended on
    // return.
    void read(std::span<const PromptChunk> chunks, bool round_waits);

    // Waits for a GPU to end that pass.
    void finish();

    // A CPU needs wide passes however long they take, so read() may leave one paused. Until it has been
    // resumed to its end or dropped, no cache may change and no other pass may run.
    std::vector<int> paused_slots() const;
    void resume();

    // Does nothing to a target with recurrent layers, whose states the pass has begun to change.
    void drop_paused();

    // The chunks that ride in a round's pass of `rows`; none if it has too little room.
    std::vector<PromptChunk> plan_riders(int rows, double round_seconds) const;

    // Comes right after that pass, which also verified `drafts`. `since` was started with it.
    void commit_riders(std::span<const PromptChunk> chunks, std::span<const SlotDraft> drafts,
                       const Stopwatch& since);

private:
    // A pass that has read prompts.
    struct Reading {
        int rows = 0;
        int depth = 0;               // the last position of its chunks
        std::vector<uint64_t> jobs;  // that had a chunk in it
        std::function<double()> seconds;
    };

    // It has copies of what it needs, since its jobs may be cancelled meanwhile.
    struct Paused {
        Reading reading;
        std::vector<PromptChunk> chunks;
        std::vector<std::vector<int32_t>> texts;  // of each chunk, to the token after it
        std::vector<bool> will_draft;
        double seconds = 0;
    };

    int unread(int slot) const;
    int timed_rows(std::optional<double> round_seconds) const;
    bool is_last(const PromptChunk& chunk) const;
    void begin_pausable(std::span<const PromptChunk> chunks);
    bool ready(int slot) const;
    int rows_within(double seconds) const;
    double rider_seconds(double round_seconds) const;
    std::vector<PromptChunk> chunks_of(int rows, bool riding = false) const;
    Reading describe(std::span<const PromptChunk> chunks) const;
    void advance_drafters(std::span<const PromptChunk> chunks);
    void record(const Reading& reading, double seconds);

    const TargetModel& model_;
    TargetContext& target_;
    Sources& sources_;
    const ImageEncoder& images_;
    const std::vector<std::unique_ptr<Job>>& jobs_;
    const Verifier::Observe observe_;
    const bool pauses_;
    const int unit_;  // a pass's rows are a multiple of this

    std::vector<int> stops_;

    // Of the last pass that was wide enough to tell.
    double row_seconds_ = 0;
    int measured_depth_ = 0;

    std::optional<Reading> running_;
    std::optional<Paused> paused_;
};

}  // namespace pydflash
