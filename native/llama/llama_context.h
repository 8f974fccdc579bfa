// A context of llama.cpp's: its cache, and passes on ggml's kernels.
#pragma once

#include <llama.h>

#include "llama/image_layout.h"
#include "llama/model.h"
#include "llama/verifier.h"

struct llama_cparams;

namespace pydflash {

class LlamaContext {
public:
    // Which verifier the cache is for. For both, sliding windows have no more cells than they need.
    // llama.cpp's own pass also keeps a recurrent state for each drafted token.
    enum Layout { kFused, kFallback };

    struct Row {
        int32_t token;
        int position;
        int slot;
        int node = -1;
        const float* embedding = nullptr;  // in place of the token, for an image's row
    };

    // An assistant uses the cache of the `target`'s context.
    LlamaContext(const TargetModel& model, const TargetOptions& options, const Features& features,
                 Layout layout, const LlamaContext* target = nullptr);

    const TargetModel& model() const { return model_; }
    llama_context* get() const { return context_.get(); }
    llama_memory_i* memory() const { return memory_.get(); }
    const llama_cparams& settings() const { return *settings_; }  // `params`, as llama.cpp has resolved them
    const Features& wanted_features() const { return features_; }

    llama_context_params params = llama_context_default_params();
    int n_ctx;                     // the most tokens in one slot
    int n_ctx_pool;                // the most in all slots together
    int headroom;                  // further cells, for rows that have not been committed
    int window_quota = INT32_MAX;  // see CellTable::Shape
    int max_rows;                  // in one pass
    int max_depth;                 // of a draft
    int bidirectional_rows;        // see Projector. A pass takes so many, whatever n_batch and n_ubatch are

    // Of each slot: the images of its text, and of the rest of its prompt.
    std::vector<ImageLayout> images;

    // Runs rows, and waits.
    void decode(std::span<const Row> rows, bool with_logits);
    const float* logits(int row) const;
    FeatureRows features(std::span<const int> rows);

    void prefill(const PromptChunk& chunk, const Verifier::Observe& observe);

    // With the layout kFused, llama.cpp runs no pass. Its context is a small one that only describes the
    // graph, and the cache is made apart from it. This frees that context and its compute buffers.
    void keep_only_cache() { context_.reset(); }

private:
    void size_cache(const TargetOptions& options, Layout layout, int width);
    void make_cache();
    void enable_features();

    const TargetModel& model_;
    const Features features_;
    const bool wants_final_hidden_, wants_mtp_state_;
    bool has_final_hidden_ = false;
    int max_outputs_;
    std::shared_ptr<llama_context> context_;
    std::shared_ptr<llama_memory_i> memory_;
    std::shared_ptr<llama_cparams> settings_;
    std::vector<float> gathered_;
};

}  // namespace pydflash
