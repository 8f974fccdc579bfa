// Finds what can be reused of a new prompt: in any slot, or among the conversations kept in host memory.
#pragma once

#include <list>

#include "engine/sources.h"

namespace pydflash {

// How many tokens a job could take from another's slot, once that has read its whole prompt.
int common_prefix(const Job& job, const Job& other);

// A request shares only with those that had its cache_salt.
class PromptCache {
public:
    PromptCache(TargetContext& target, Sources& sources, const TargetOptions& options);

    // Which of the free slots a request should take.
    int choose_slot(std::span<const int> free, const Job& job) const;
    int idlest(std::span<const int> slots) const;

    // The longest start of the prompt that any slot or saved conversation has.
    int cached_prefix(const Job& job) const;

    // These two leave in the job's slot the longest start of its text that can be had. The first takes it
    // from the slots, which needs no room in the pool. The second adds what host memory has beyond that, and
    // needs room for the job's text. Where it needs more, it asks `make_room` for a length.
    void share_prefix(int slot, const Job& job);
    void restore_prefix(int slot, const Job& job, const std::function<bool(int length)>& make_room);

    // The same with the slot's own cache alone, of which the rest is lost.
    void rewind_for(int slot, const Job& job);

    // Moves a slot's text to host memory, if that can take it. `job` is the request that will go on from it.
    void evict(int slot, const Job* job);

    // Comes when a slot's request has ended.
    void release(int slot);

    // A slot's caches, for a file. A job gets them back through its Request::restore.
    StoredState store(int slot);

    // See Generator.
    int erase(std::span<const uint64_t> labels);

    void clear(int slot);
    void clear_all();  // the slots, and host memory

private:
    // A conversation that has lost its slot.
    struct Saved {
        TargetContext::SavedSlot target;
        std::vector<SavedDrafter> drafters;
        int settled;
        std::string salt;
        uint64_t label = 0;
        uint64_t job = 0;  // the request that was preempted, which gets it back even without cache_prompt

        size_t bytes() const;
    };

    struct Slot {
        int64_t last_used = 0;
        int settled = 0;  // the tokens that its conversation's next prompt will share with the last one
        std::string salt;
        uint64_t label = 0;                   // see Request
        std::shared_ptr<const Saved> coming;  // what restore_prefix() will put in it
    };

    int shared_with(int slot, const Job& job) const;
    int offered_by(int slot, const Job& job) const { return target_.reusable(slot, shared_with(slot, job)); }
    int offered_by(const Saved& saved, const Job& job) const;
    int kept_of(int slot, int shared, const Job& job);
    bool ends_chat(int slot, int shared) const;
    bool loses_conversation(int slot, int shared) const;
    bool has_copy(int slot) const;
    std::optional<int> best_slot(std::span<const int> free, const Job& job) const;
    std::shared_ptr<const Saved> better_than(int kept, const Job& job) const;
    std::shared_ptr<const Saved> load(const Job& job) const;
    Saved copy_of(int slot);
    void save(int slot, uint64_t job = 0);
    void keep(std::shared_ptr<const Saved> saved);
    void rewind(int slot, int kept, int length);

    TargetContext& target_;
    Sources& sources_;
    const size_t max_bytes_;
    std::vector<Slot> slots_;
    std::list<std::shared_ptr<const Saved>> saved_;  // the most recently used first
    int64_t prompts_ = 0;
};

}  // namespace pydflash
