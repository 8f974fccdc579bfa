// Shares the KV cache's pool out among the requests that have slots.
#pragma once

#include "engine/prompt_cache.h"
#include "engine/prompt_reader.h"

namespace pydflash {

// The oldest request comes first. It always has room, since any one request fits in the pool, so none
// starves. Room comes from idle slots and then from the youngest requests, whose caches go to host memory. A
// request that gets none waits in its slot, and so do all younger ones.
class Scheduler {
public:
    // `jobs` holds each slot's job, or null.
    Scheduler(const TargetContext& target, const Sources& sources, PromptCache& cache, PromptReader& prompts,
              const std::vector<std::unique_ptr<Job>>& jobs);

    // Comes when a job takes a slot. It is then the youngest.
    void seat(int slot);

    // Makes a slot's job the youngest again. One that shifts its context could else keep the pool for ever.
    void send_to_back(int slot) {
        if (!slots_[slot].isolated) slots_[slot].turn = ++turns_;
    }

    // Sets each job's `scheduled` for the coming step, and gives those that begin their cached prefixes.
    void schedule();

    // After a NanInSharedCache, the present jobs begin again and run one at a time. So only the one that
    // causes it fails.
    void isolate_jobs();

    // Whether a slot holds its job's text, and not an earlier one or nothing.
    bool holds_own_text(int slot) const { return slots_[slot].stage != kSeated; }

    CacheUsage usage() const;

private:
    enum Stage {
        kSeated,   // the slot holds none of the job's text yet, or has been emptied
        kSharing,  // it has the prefix that the pool had, and host memory may have more
        kRunning,
    };

    struct Slot {
        int64_t turn = 0;
        Stage stage = kSeated;
        bool follows = false;    // it has been waiting for another slot to read their common prefix
        bool preempted = false;  // at some time
        bool isolated = false;
    };

    bool follows_another(int slot);
    bool make_ready(int slot);
    bool start(int slot);
    void set_demand(int slot, bool whole_prompt);
    bool has_room() const { return target_.has_room(demand_) && sources_.has_room(demand_); }
    bool make_room(int slot);
    bool make_room_from_idle_slots();

    const TargetContext& target_;
    const Sources& sources_;
    PromptCache& cache_;
    PromptReader& prompts_;
    const std::vector<std::unique_ptr<Job>>& jobs_;
    std::vector<Slot> slots_;
    std::vector<int> order_;  // the slots that have jobs, oldest first
    Demand demand_;
    int64_t turns_ = 0, preemptions_ = 0;
};

}  // namespace pydflash
