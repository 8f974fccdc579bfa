// Finds what can be reused of a new prompt: in a free slot, or among the conversations kept in host memory.
#pragma once

#include <list>

#include "engine/sources.h"

namespace pydflash {

class PromptCache {
public:
    PromptCache(TargetContext& target, Sources& sources, const TargetOptions& options);

    // Which of the free slots a request should take. It shares only with those that had its cache_salt.
    int choose_slot(std::span<const int> free, const Job& job) const;

    // Leaves in one of the free slots the longest start of the prompt that can be had, and returns its
    // length.
    int prepare(int slot, std::span<const int> free, const Job& job);

    // The same with the slot's own cache alone, of which the rest is lost.
    int rewind_for(int slot, const Job& job);

    void clear(int slot);

private:
    struct Slot {
        int64_t last_used = 0;
        int settled = 0;  // the tokens that its conversation's next prompt will share with the last one
        std::string salt;
    };

    // A conversation that has lost its slot.
    struct Saved {
        TargetContext::SavedSlot target;
        std::vector<SavedDrafter> drafters;
        int settled;
        std::string salt;

        size_t bytes() const;
    };

    int shared_with(int slot, const Job& job) const;
    bool ends_chat(int slot, int shared) const;
    std::optional<int> best_slot(std::span<const int> free, const Job& job) const;
    std::shared_ptr<const Saved> better_than(int slot, const Job& job) const;
    Saved copy_of(int slot);
    void save(int slot);
    void rewind(int slot, int kept, int length);

    TargetContext& target_;
    Sources& sources_;
    const size_t max_bytes_;
    std::vector<Slot> slots_;
    std::list<std::shared_ptr<const Saved>> saved_;  // the most recently used first
    int64_t prompts_ = 0;
};

}  // namespace pydflash
