#include "speculation/backbone/network.h"

#include "core/checks.h"
#include "kernels/cpu/rows.h"
#include "runtime/copy_now.h"
#include "speculation/backbone/paged_cache.h"

namespace pydflash {

Network::Network(const BackboneModel& source, const Device& device, bool dry_run)
    : model(source), context_(tensor_context(source.tensors.size())) {
    if (!device.ggml)
        throw std::invalid_argument(concat("a backbone cannot run on ", device.name, ": ",
                                           gpu_problem().value_or("ggml does not know it")));
    for (auto& [name, array] : model.tensors) {
        if (array.shape.size() != 2)
            array = convert({array.data, array.type, {1, array.size()}}, GGML_TYPE_F32);
        weights_[name] = ggml_new_tensor_2d(context_.get(), array.type, array.shape[1], array.shape[0]);
    }
    weight_bytes_ = ggml_backend_alloc_ctx_tensors_from_buft_size(context_.get(),
                                                                  ggml_backend_dev_buffer_type(device.ggml));
    if (!dry_run) {
        buffer_ = allocate_tensors(context_.get(), device.ggml, "the drafter's weights");
        ggml_backend_buffer_set_usage(buffer_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        for (const auto& [name, array] : model.tensors)
            ggml_backend_tensor_set(weights_[name], array.data, 0, array.bytes());
    }
    model.tensors.clear();
}

void Network::make_caches(const Device& device, const BackboneOptions& options, Executor* executor) {
    caches.clear();
    const bool exact = device.is_cpu() || weight("blk.0.attn_k.weight")->type == GGML_TYPE_F32;
    const bool pool_is_smaller =
        options.n_ctx_pool && options.n_ctx_pool < int64_t{options.n_ctx} * options.slots;
    for (const bool sliding : {false, true}) {
        const int count = std::ranges::count(model.layers, sliding, &BackboneModel::Layer::sliding);
        if (!count) continue;
        const DraftCache::Shape shape{.width = model.kv_heads * model.head_width,
                                      .layers = count,
                                      .slots = options.slots,
                                      .block = model.long_block,
                                      .window = sliding ? model.window : INT32_MAX,
                                      .n_ctx = options.n_ctx,
                                      .pad = device.is_cpu() ? 32 : 256,
                                      .type = exact ? GGML_TYPE_F32 : GGML_TYPE_F16,
                                      .checkpoints = options.checkpoints,
                                      .rewindable = options.rewindable};
        if (executor && pool_is_smaller && shape.window >= shape.n_ctx) {
            caches.push_back(
                std::make_unique<PagedCache>(shape, options.n_ctx_pool, *executor, options.dry_run));
        } else {
            caches.push_back(std::make_unique<RingCache>(shape, device, options.dry_run));
        }
    }
    places.clear();
    std::vector<int> counts(caches.size());
    for (const BackboneModel::Layer& layer : model.layers) {
        const int cache = layer.sliding ? caches.size() - 1 : 0;
        places.emplace_back(cache, counts[cache]++);
    }
}

ggml_tensor* Network::weight(const std::string& name) const {
    const auto found = weights_.find(name);
    return found == weights_.end() ? nullptr : found->second;
}

void Embeddings::read(int32_t token, float* out) const {
    const uint8_t* row = table.as<uint8_t>() + token * table.strides[0];
    std::vector<uint8_t> fetched(copier ? ggml_row_size(table.type, table.shape[1]) : 0);
    if (copier) copy_now(*copier, [&] { copier->download(fetched.data(), row, fetched.size()); });
    read_floats(copier ? fetched.data() : row, table.type, table.shape[1], out);
    for (int i = 0; i < table.shape[1]; i++) out[i] *= scale;
}

}  // namespace pydflash
