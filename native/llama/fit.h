// Splitting a target that does not fit between the GPUs and the host.
#pragma once

#include "pydflash/generator.h"

namespace pydflash {

// Lets llama.cpp set n_gpu_layers, tensor_split and override_tensor so that each GPU keeps `spare` bytes
// free. It moves experts to the host before whole layers. Drafts are up to `max_depth` deep.
void fit_layers(const std::string& path, TargetOptions& options, int max_depth,
                const std::function<size_t(const Device&)>& spare);

}  // namespace pydflash
