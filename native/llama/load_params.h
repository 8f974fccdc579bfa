// Our options as llama.cpp's loader takes them.
#pragma once

#include <llama.h>

#include "pydflash/generator.h"

namespace pydflash {

// `params` points into the other members, and into the options.
struct LoadParams {
    // Checks the options.
    explicit LoadParams(const TargetOptions& options);
    LoadParams(const LoadParams&) = delete;

    bool on_cpu() const { return gpus.size() == 1; }

    std::vector<ggml_backend_dev_t> gpus;  // and then a null
    std::vector<float> split;
    std::vector<llama_model_tensor_buft_override> overrides;
    llama_model_params params = llama_model_default_params();
};

}  // namespace pydflash
