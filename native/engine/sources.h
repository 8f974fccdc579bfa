// Where drafts come from: a list of drafters, and the lookup. Also what is remembered of earlier requests.
#pragma once

#include <list>

#include "engine/job.h"
#include "speculation/drafters/drafter.h"
#include "speculation/policy.h"

namespace pydflash {

// What a target's context must allow for the lookup alone.
Features lookup_features(const TargetOptions& options);

class Sources {
public:
    Sources(const TargetModel& model, const DraftOptions& draft, const TargetOptions& options);
    ~Sources();

    Features features() const;

    // Comes once, before any other work, and describes the sources in `info`.
    void start(const TargetContext& target, GeneratorInfo& info);

    int drafters() const { return drafters_.size(); }
    Drafter& drafter(int index) const { return *drafters_[index]; }

    // These go to the drafters; see Drafter.
    void observe(int slot, const FeatureRows& features);
    void advance(int slot, std::span<const int32_t> tokens, bool will_draft);
    int reusable(int slot, int wanted);
    int with_whole_windows(int slot, int wanted, int length);
    void rewind(int slot, int kept, int length);
    void begin_prompt(int slot, std::span<const int32_t> prompt, std::span<const int> checkpoints);
    void end_prompt(int slot);
    std::vector<SavedDrafter> save(int slot);
    void restore(int slot, const std::vector<SavedDrafter>& saved, const RestoredPart& part);
    void clone(int slot, int source);
    bool has_room(const Demand& demand) const;

    // Comes before each round of a slot. True if the text is a new one, whose merger was made just now.
    bool follow(int slot, const Job& job);

    // Comes when a slot's request has ended, so that an idle slot keeps nothing of an old cache_salt alive.
    void release(int slot) { slots_[slot] = {}; }

    // Null if the slot's request verifies one drafter's trees as they come, or none.
    Merger* merger(int slot) const { return slots_[slot].merger.get(); }

    // What a drafter has brought this slot's client at times like the present.
    DrafterGain& gain(int slot, int drafter) const;

private:
    // All that is learned from texts. Only requests with the same cache_salt share one.
    struct Client {
        std::string salt;
        Calibration calibration;
        std::optional<Recycler> recycler;
        DrafterGain gains[kMaxDrafters][4];
    };

    struct Slot {
        uint64_t job = 0;
        std::shared_ptr<Client> client;
        std::unique_ptr<Merger> merger;
    };

    std::shared_ptr<Client> find_client(const std::string& salt);

    std::vector<std::unique_ptr<Drafter>> drafters_;
    std::optional<Features> lookup_;
    std::list<std::shared_ptr<Client>> clients_;  // the last one seen comes first
    std::vector<Slot> slots_;
};

}  // namespace pydflash
