// The one interface that all drafters stand behind.
#pragma once

#include <any>

#include "llama/context.h"
#include "speculation/backbone/anchor.h"

namespace pydflash {

struct DraftRequest {
    int slot;
    std::span<const int32_t> tokens;  // the anchor last
    TreeOptions tree;
    bool branching;
    float temperature;
    uint64_t seed;

    // For `auto`, and else 0: the tokens that a row of the target's pass costs, and that a second brings.
    float row_cost = 0;
    double tokens_per_second = 0;

    int long_depth = 0;  // how deep `auto` lets a drafter go, if that can pass its usual depth
};

// What a drafter knows of a slot, in host memory.
struct SavedDrafter {
    std::any state;
    size_t bytes = 0;
};

class Drafter {
public:
    virtual ~Drafter() = default;

    virtual Features features() const = 0;
    virtual void describe(GeneratorInfo& info) const = 0;

    // Comes once, before any other work.
    virtual void start(const TargetContext& /*target*/, int /*slots*/) {}

    // The features of a slot's next committed tokens.
    virtual void observe(int /*slot*/, const FeatureRows&) {}

    // Comes after each piece of a prompt, and after each round. The target has read all tokens but the last.
    virtual void advance(int /*slot*/, std::span<const int32_t> /*tokens*/, bool /*will_draft*/) {}

    // How many of a slot's first `wanted` tokens need not be observed again.
    virtual int reusable(int /*slot*/, int wanted) { return wanted; }

    // The same if its sliding window is to be whole after a prompt of `length`. With more, it drafts less
    // well.
    virtual int with_whole_window(int /*slot*/, int wanted, int /*length*/) { return wanted; }

    // Comes after those two.
    virtual void rewind(int /*slot*/, int /*kept*/, int /*length*/) {}

    // Comes after that rewind, with the lengths at which the target will take checkpoints.
    virtual void begin_prompt(int /*slot*/, std::span<const int32_t> /*prompt*/,
                              std::span<const int> /*checkpoints*/) {}
    virtual void end_prompt(int /*slot*/) {}

    // A slot's cache in host memory, for any slot to take later. By default the slot starts from nothing.
    virtual SavedDrafter save(int /*slot*/) { return {}; }
    virtual void restore(int slot, const SavedDrafter& /*saved*/, const RestoredPart&) { rewind(slot, 0, 0); }

    // The same for a file. The target's cache has `tokens`.
    virtual void store(int /*slot*/, StoredState&) {}
    virtual SavedDrafter load(StateReader&, std::span<const int32_t> /*tokens*/) { return {}; }

    // Gives a slot all that another has. That takes no room in a pool.
    virtual void clone(int slot, int source) { restore(slot, save(source), {}); }

    // False if its cache is a pool that is too small.
    virtual bool has_room(const Demand&) const { return true; }

    // These slots will probably be the next to draft, so a GPU may start on them while the host works on.
    virtual void begin_draft(std::span<const Anchor>) {}

    // Requests come in the order of their slots. It sets each draft's tree, and says what went wrong.
    virtual std::vector<SlotDraft> draft(std::span<const DraftRequest> requests) = 0;
};

// A target that is named as its own drafter drafts with its MTP layer, if it has one.
TargetModel::Role role_of(const std::string& target, const std::string& draft);

// How many MTP layers a target's file holds.
int mtp_layers(const std::string& target);

// If `draft` names no drafter, makes the target's own MTP layer the drafter, provided that it can run and
// fits in memory. Says why a layer was passed over.
std::string choose_own_mtp(const std::string& target, DraftOptions& draft, TargetOptions options);

// Null if the options name none.
std::unique_ptr<Drafter> make_drafter(const TargetModel& target, const DraftOptions& draft,
                                      const TargetOptions& options);

}  // namespace pydflash
