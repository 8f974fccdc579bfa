// Splitting a target between several GPUs, or between the GPUs and the host.
#pragma once

#include "pydflash/generator.h"

namespace pydflash {

// A tensor_split that gives each GPU a number of the `layers` in proportion to its `room`. The last gets the
// output and at least one. Empty unless several GPUs share the layers.
std::vector<float> split_by_room(const TargetOptions& options, int layers,
                                 const std::function<double(const Device&)>& room);

// Lets llama.cpp set n_gpu_layers, tensor_split and override_tensor so that each GPU keeps `spare` bytes
// free. It moves experts to the host before whole layers. Drafts are up to `max_depth` deep.
void fit_layers(const std::string& path, TargetOptions& options, int max_depth,
                const std::function<size_t(const Device&)>& spare);

}  // namespace pydflash
