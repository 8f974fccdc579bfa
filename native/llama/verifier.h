// The interface to the target's passes, on our kernels, or else llama.cpp itself.
#pragma once

#include <memory>
#include <stdexcept>

#include "core/stored_state.h"
#include "llama/cost_model.h"
#include "llama/draft.h"
#include "llama/logits.h"
#include "runtime/cache_requests.h"
#include "runtime/feature_rows.h"

namespace pydflash {

// What a drafter wants of each committed token: the inputs of these layers, side by side. The number after
// the last layer stands for the hidden state after the final norm.
struct Features {
    static constexpr int kMtpState = -1;  // as the one layer: the hidden state that an MTP layer goes on from

    std::vector<int> layers;
    bool newest_only = false;
    int max_depth = 0;  // of a draft

    struct MtpInput {
        const float* state;
        bool on_device = false;  // and not in host memory. Only our kernels take that
    };

    // Only for a model that is an MTP layer: the hidden state that it reads with a token. `node` is -1 in a
    // prefill.
    std::function<MtpInput(int slot, int position, int node)> mtp_input;
};

// Some of a slot's prompt, which follows the `length` tokens in its cache.
struct PromptChunk {
    int slot;
    int length;
    std::span<const int32_t> tokens;
    std::vector<const float*> embeddings;  // of each row that is an image's, and else null; or empty
};

// A copy of a slot's cache in host memory, as it was after `length` tokens. A checkpoint has only the part
// that cannot be rewound: recurrent states, and the keys and values of a sliding window.
struct SlotState {
    enum Extent { kWhole, kCheckpoint };

    Extent extent;
    int length;
    int oldest;  // the first position that it has for the sliding layers
    size_t bytes;
    std::shared_ptr<const void> data;
};

// ggml's attention multiplies even masked cells, so in its pool a NaN in one slot reaches all. verify()
// throws this if it cannot tell whose the NaN is. The cache is then empty.
struct NanInSharedCache : std::runtime_error {
    NanInSharedCache() : std::runtime_error("the target's logits are not finite") {}
};

class Verifier {
public:
    virtual ~Verifier() = default;

    // Cuts a round into passes, and may reorder and pad it. Gives the number of drafts in each.
    virtual std::vector<int> plan(std::vector<SlotDraft>& drafts) = 0;

    virtual CostModel cost_model() const = 0;

    // Whether its device works on by itself while the host does something else.
    virtual bool asynchronous() const { return false; }

    // Whether a tree may stay uncommitted, and grow by children of its `known` nodes, which alone then run.
    // commit() can come at any later time, for any of the slots.
    virtual bool resumes() const { return false; }

    // Forgets the last pass, in place of commit(). Recurrent layers on ggml's kernels cannot.
    virtual void discard(std::span<const SlotDraft> drafts) {
        commit(drafts, std::vector<std::vector<int>>(drafts.size()));
    }

    // Runs all nodes, and finds each one's `best` logits where that saves copying them. commit() then keeps a
    // path from each anchor, and no other node. The pass also reads `chunks` of prompts. Without recurrent
    // layers, one may end at the anchor of its slot's draft.
    virtual void verify(std::span<const SlotDraft> drafts, int best,
                        std::span<const PromptChunk> chunks = {}) = 0;
    virtual Logits logits(int draft, int node) = 0;
    virtual FeatureRows features(int draft, std::span<const int> nodes) = 0;  // after those of its run-up
    virtual void commit(std::span<const SlotDraft> drafts, const std::vector<std::vector<int>>& paths) = 0;

    // Whether verify() takes chunks and run-ups. If so, a window's checkpoint may also lie inside a chunk.
    virtual bool mixes_prompts() const { return false; }

    // The most rows of a pass that reads prompts, and of one slot's chunk in it.
    virtual int prompt_rows() const = 0;
    virtual int chunk_rows() const { return prompt_rows(); }

    // Reads chunks in a pass of their own, and passes their features to `observe`. A GPU may not have ended
    // it.
    using Observe = std::function<void(int slot, const FeatureRows&)>;
    virtual void prefill(std::span<const PromptChunk> chunks, const Observe& observe) = 0;

    // The same in parts, where mixes_prompts() holds. On the host, resume_prefill() returns early with false
    // once `pause` says so. No other pass may come in between, and observe_chunks() follows.
    virtual void begin_prefill(std::span<const PromptChunk>) {}
    virtual bool resume_prefill(const std::function<bool()>& /*pause*/) { return true; }

    // Passes on the features of the chunks that the last pass has read.
    virtual void observe_chunks(std::span<const PromptChunk>, const Observe&) {}

    // The first position that a slot's sliding layers still have.
    virtual int oldest(int slot) const = 0;

    // Drops a slot's tokens after the first `kept`. Recurrent layers can only drop all.
    virtual void rewind(int slot, int kept) = 0;

    virtual size_t state_bytes(int slot) = 0;  // of a whole copy
    virtual SlotState save(int slot, int length, SlotState::Extent extent) = 0;

    // A checkpoint goes back into a slot that has its text, and a whole copy into any slot.
    virtual void restore(int slot, const SlotState& state, const RestoredPart& part = {}) = 0;

    // A state's data as plain bytes, and back into a state that has its extent and its positions.
    virtual void store(const SlotState& state, StoredState& stored) = 0;
    virtual void load(StateReader& reader, SlotState& state) = 0;

    // Gives a slot all that another has, which is `length` tokens.
    virtual void clone(int slot, int source, int length) {
        restore(slot, save(source, length, SlotState::kWhole));
    }
};

}  // namespace pydflash
