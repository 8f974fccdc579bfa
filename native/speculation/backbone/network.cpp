#include "speculation/backbone/network.h"

#include "core/checks.h"
#include "kernels/cpu/rows.h"
#include "runtime/copy_now.h"

namespace pydflash {

Network::Network(const BackboneModel& source, const Device& device, int n_ctx, int slots, bool checkpoints,
                 int rewindable)
    : model(source), context_(tensor_context(source.tensors.size())) {
    if (!device.ggml)
        throw std::invalid_argument(concat("a backbone cannot run on ", device.name, ": ",
                                           gpu_problem().value_or("ggml does not know it")));
    for (auto& [name, array] : model.tensors) {
        if (array.shape.size() != 2)
            array = convert({array.data, array.type, {1, array.size()}}, GGML_TYPE_F32);
        weights_[name] = ggml_new_tensor_2d(context_.get(), array.type, array.shape[1], array.shape[0]);
    }
    buffer_ = allocate_tensors(context_.get(), device.ggml, "the drafter's weights");
    ggml_backend_buffer_set_usage(buffer_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    for (const auto& [name, array] : model.tensors)
        ggml_backend_tensor_set(weights_[name], array.data, 0, array.bytes());
    model.tensors.clear();

    for (const DraftCache::Shape& shape : cache_shapes(source, device, n_ctx, slots, checkpoints, rewindable))
        caches.emplace_back(shape, device);
    std::vector<int> counts(caches.size());
    for (const BackboneModel::Layer& layer : model.layers) {
        const int cache = layer.sliding ? caches.size() - 1 : 0;
        places.emplace_back(cache, counts[cache]++);
    }
}

std::vector<DraftCache::Shape> Network::cache_shapes(const BackboneModel& model, const Device& device,
                                                     int n_ctx, int slots, bool checkpoints, int rewindable) {
    const bool exact = device.is_cpu() || model.tensors.at("blk.0.attn_k.weight").type == GGML_TYPE_F32;
    std::vector<DraftCache::Shape> shapes;
    for (const bool sliding : {false, true}) {
        const int count = std::ranges::count(model.layers, sliding, &BackboneModel::Layer::sliding);
        if (!count) continue;
        shapes.push_back({model.kv_heads * model.head_width, count, slots, model.long_block,
                          sliding ? model.window : INT32_MAX, n_ctx, device.is_cpu() ? 32 : 256,
                          exact ? GGML_TYPE_F32 : GGML_TYPE_F16, checkpoints, rewindable});
    }
    return shapes;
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
