// The DFlash network's weights and caches.
#pragma once

#include "kernels/executor.h"
#include "kernels/kernels.h"
#include "speculation/backbone/model.h"
#include "speculation/backbone/ring_cache.h"

namespace pydflash {

struct BackboneOptions {
    int n_ctx = 4096;  // of one slot
    int slots = 1;
    int n_threads = 1;
    bool checkpoints = false;
    std::shared_ptr<Executor> executor;  // the target's, whose features then stay on the device
    int rewindable = 0;                  // the positions that a sliding cache holds before its window
    int n_ctx_pool = 0;                  // the most positions of all slots together; 0: n_ctx for each
    bool dry_run = false;                // sizes are worked out, and nothing large is allocated
};

// The model on its device.
struct Network {
    Network(const BackboneModel& model, const Device& device, bool dry_run);

    // Makes one cache for the full layers and then one for the sliding ones, where there are any. If our
    // kernels will run on an `executor`, layers that see the whole text may get a pool.
    void make_caches(const Device& device, const BackboneOptions& options, Executor* executor);

    // For ggml's kernels, which have no pool.
    RingCache& ring(int cache) const { return dynamic_cast<RingCache&>(*caches[cache]); }

    ggml_tensor* weight(const std::string& name) const;  // null if there is none
    size_t weight_bytes() const { return weight_bytes_; }

    BackboneModel model;
    std::vector<std::unique_ptr<DraftCache>> caches;
    std::vector<std::pair<int, int>> places;  // each layer's cache, and its number there

private:
    ggml_context_ptr context_;
    ggml_backend_buffer_ptr buffer_;
    size_t weight_bytes_;
    std::map<std::string, ggml_tensor*> weights_;
};

// The inputs of a block's rows, which are made on the host.
struct Embeddings {
    Array table;
    float scale;
    std::vector<float> mask_row;
    std::shared_ptr<Executor> copier;  // fetches the rows of a table that lies on a GPU

    void read(int32_t token, float* out) const;
};

}  // namespace pydflash
