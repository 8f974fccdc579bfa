// The target at work: a slot of its cache for each request, and the passes that fill it.
#pragma once

#include "compile/offload.h"
#include "llama/llama_context.h"

namespace pydflash {

class MemoryParts;

class TargetContext {
public:
    // A slot in host memory.
    struct SavedSlot {
        std::vector<int32_t> tokens;
        std::vector<SlotState> checkpoints;  // in the order of their lengths
        SlotState state;
        ImageLayout images;

        size_t bytes() const;
    };

    // Takes our kernels if they can run the target with these options, and else llama.cpp's pass.
    TargetContext(const TargetModel& model, const TargetOptions& options, const Features& features);

    // Why the target runs on ggml's kernels, whose rounding depends on the pass. Empty: it runs on ours.
    const std::string& fallback_reason() const { return fallback_reason_; }

    int n_ctx() const { return context_->n_ctx; }  // of one slot
    int n_ctx_pool() const { return context_->n_ctx_pool; }
    int max_rows() const { return context_->max_rows; }  // in one verify()
    int n_ubatch() const { return context_->params.n_ubatch; }
    int max_depth() const { return context_->max_depth; }
    bool has_features() const { return !context_->wanted_features().layers.empty(); }
    Verifier& verifier() const { return *verifier_; }

    // For a drafter that reads this cache. memory() is null unless our kernels keep it.
    const LlamaContext& llama_context() const { return *context_; }
    const MemoryParts* memory() const { return memory_; }

    // Keys, values and recurrent states. In a dry run, the context has them unallocated.
    size_t cache_bytes() const;
    size_t recurrent_bytes() const;  // the states, and what is kept to roll them back or forward

    size_t scratch_bytes() const {
        return scratch_bytes_;
    }  // of the passes: ours, or llama.cpp's compute buffers

    const OffloadBytes& offload_bytes() const { return offload_bytes_; }  // which are not part of that

    // Weights, cache and the passes' scratch on each GPU by its name, or else on the CPU.
    std::map<std::string, size_t> device_bytes() const;

    const std::vector<int32_t>& tokens(int slot) const { return slots_[slot].tokens; }

    // A slot's images include those in the unread rest of its prompt. They are set after a rewind(), which
    // must not end inside a tile.
    const ImageLayout& images(int slot) const { return context_->images[slot]; }
    void set_images(int slot, ImageLayout images) { context_->images[slot] = std::move(images); }

    // How many of a slot's first `wanted` tokens can stay in its cache; rewind() takes such a number.
    int reusable(int slot, int wanted) const;
    int reusable(const SavedSlot& saved, int wanted) const;
    void rewind(int slot, int kept);

    // How much of a prompt the next one of its chat will share: all but the opening of the reply.
    int settled_length(std::span<const int32_t> prompt) const;

    // Where the last turn before the reply's opening ends; 0 if the prompt is no chat.
    int last_border(std::span<const int32_t> prompt) const;

    // Decides where checkpoints will be taken while the rest of a prompt is read.
    void plan_checkpoints(int slot, std::span<const int32_t> prompt);
    const std::vector<int>& planned_checkpoints(int slot) const { return slots_[slot].planned; }
    bool checkpoint_due(int slot) const { return !slots_[slot].planned.empty(); }

    size_t state_bytes(int slot) { return verifier_->state_bytes(slot); }  // that save() would copy
    SavedSlot save(int slot);
    void restore(int slot, const SavedSlot& saved, const RestoredPart& part);

    // A saved slot for a file, and back. It then has at most the first of `tokens`, and no images.
    void store(const SavedSlot& saved, StoredState& state) const;
    SavedSlot load(StateReader& reader, std::span<const int32_t> tokens) const;

    // The settings that decide the bits and the layout of what store() gives.
    std::string describe_cache() const;

    // Whether clone() shares the cells, and restore() takes room only for its part. On the ggml fallback,
    // both take room for a whole copy.
    bool shares_cells() const { return memory_ != nullptr; }

    // Gives a slot all that another has.
    void clone(int slot, int source);

    bool has_room(const Demand& demand) const;
    int used_cells() const;  // of the pool. A cell that several slots share counts once

    // At most `rows` tokens that go on from the slot's cache. A prompt's last token is left for the first
    // round. A tile whose rows see each other is never cut: a chunk ends before it, or else has all of it.
    PromptChunk next_chunk(int slot, std::span<const int32_t> prompt, int rows) const;

    // Reads chunks in a pass of their own.
    void prefill(std::span<const PromptChunk> chunks, const Verifier::Observe& observe);

    // Comes after any other pass that has read these chunks: a round's, after its commit(), or one in parts.
    void commit_chunks(std::span<const PromptChunk> chunks, const Verifier::Observe& observe);

    // Ends a pass of the verifier's.
    void commit(std::span<const SlotDraft> drafts, const std::vector<std::vector<int>>& paths);

private:
    struct Slot {
        std::vector<int32_t> tokens;
        std::vector<SlotState> checkpoints;
        std::vector<int> planned;  // the lengths of those to come, in order
    };

    bool can_rewind(int oldest, int length, int kept) const;
    void append(const PromptChunk& chunk);
    void save_checkpoint(int slot, int length);

    const TargetModel& model_;
    const int max_checkpoints_, checkpoint_step_;
    std::optional<LlamaContext> context_;
    std::unique_ptr<Verifier> verifier_;
    const MemoryParts* memory_ = nullptr;
    std::string fallback_reason_;
    size_t replay_bytes_ = 0, scratch_bytes_ = 0;
    OffloadBytes offload_bytes_;
    std::map<std::string, size_t>
        stage_bytes_;  // what our passes take on each device, besides weights and the cache
    std::vector<Slot> slots_;
};

}  // namespace pydflash
