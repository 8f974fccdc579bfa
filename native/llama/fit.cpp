#include "llama/fit.h"

#include <fit.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/checks.h"
#include "llama/llama_context.h"
#include "llama/load_params.h"
#include "runtime/backends.h"

namespace pydflash {

std::vector<float> split_by_room(const TargetOptions& options, int layers,
                                 const std::function<double(const Device&)>& room) {
    const LoadParams load(options);
    const size_t gpus = load.gpus.size() - 1;
    if (gpus < 2 || load.params.split_mode != LLAMA_SPLIT_MODE_LAYER) return {};
    std::vector<double> rooms;
    for (size_t i = 0; i < gpus; i++) rooms.push_back(std::max(1.0, room(device_of(load.gpus[i]))));
    std::partial_sum(rooms.begin(), rooms.end(), rooms.begin());

    // llama.cpp counts the output as a layer. The borders lie half a layer early, so rounding cannot move
    // one.
    std::vector<float> borders;
    for (double before : rooms)
        borders.push_back(std::clamp(std::round(layers * before / rooms.back()) - 0.5, 0.0, layers - 1.5));
    borders.back() = layers + 1;
    std::adjacent_difference(borders.begin(), borders.end(), borders.begin());
    return borders;
}

void fit_layers(const std::string& path, TargetOptions& options, int max_depth,
                const std::function<size_t(const Device&)>& spare) {
    // A split target runs on llama.cpp's pass, so the cache has that layout.
    const TargetModel model(path, options, /*dry_run=*/true);
    llama_context_params context =
        LlamaContext(model, options, {.max_depth = max_depth}, LlamaContext::kFallback).params;

    LoadParams load(options);
    std::vector<size_t> margins(llama_max_devices());
    const size_t gpus = load.params.split_mode == LLAMA_SPLIT_MODE_NONE ? 1 : load.gpus.size() - 1;
    for (size_t i = 0; i < gpus; i++) {
        const ggml_backend_dev_t gpu = load.gpus[gpus == 1 ? load.params.main_gpu : i];
        margins[i] = spare(device_of(gpu));
    }
    std::vector<llama_model_tensor_buft_override> overrides(llama_max_tensor_buft_overrides());
    const common_params_fit_status status =
        common_fit_params({path}, &load.params, &context, load.split.data(), overrides.data(), margins.data(),
                          context.n_ctx, nullptr, GGML_LOG_LEVEL_ERROR);
    require<OutOfMemory>(status == COMMON_PARAMS_FIT_STATUS_SUCCESS, "llama.cpp finds no way to fit ", path,
                         " in the GPUs' memory; set n_gpu_layers (-ngl) and n_ctx (-c)");

    options.n_gpu_layers = load.params.n_gpu_layers;
    if (gpus > 1 && load.params.tensor_split)
        options.tensor_split.assign(load.params.tensor_split, load.params.tensor_split + gpus);
    for (const auto& [pattern, buffer_type] : overrides) {
        if (!pattern) break;
        options.override_tensor.emplace_back(pattern, ggml_backend_buft_name(buffer_type));
    }
}

}  // namespace pydflash
