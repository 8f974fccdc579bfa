// The DFlash network's weights and caches.
#pragma once

#include "kernels/kernels.h"
#include "speculation/backbone/cache.h"
#include "speculation/backbone/model.h"

namespace pydflash {

// The model on its device.
struct Network {
    Network(const BackboneModel& model, const Device& device, int n_ctx, int slots, bool checkpoints,
            int rewindable);

    // One cache for the full layers and then one for the sliding ones, where there are any.
    static std::vector<DraftCache::Shape> cache_shapes(const BackboneModel& model, const Device& device,
                                                       int n_ctx, int slots, bool checkpoints,
                                                       int rewindable = 0);

    ggml_tensor* weight(const std::string& name) const;  // null if there is none
    size_t weight_bytes() const { return ggml_backend_buffer_get_size(buffer_.get()); }

    BackboneModel model;
    std::vector<DraftCache> caches;
    std::vector<std::pair<int, int>> places;  // each layer's cache, and its number there

private:
    ggml_context_ptr context_;
    ggml_backend_buffer_ptr buffer_;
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
