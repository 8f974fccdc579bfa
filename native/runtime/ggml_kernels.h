// The kernels as graphs of ggml's own ops, for any backend and weight type. Their arrays lie on the host.
#pragma once

#include "kernels/cpu/kernels.h"
#include "pydflash/device.h"

namespace pydflash {

std::unique_ptr<Kernels> ggml_kernels(const Device& device, int n_threads, CpuKernels::Traits traits);

}  // namespace pydflash
