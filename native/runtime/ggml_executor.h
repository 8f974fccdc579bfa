// The heads' kernels as graphs of ggml's own ops, for any backend and weight type. Their arrays lie on the
// host.
#pragma once

#include "kernels/cpu/executor.h"
#include "pydflash/device.h"

namespace pydflash {

std::unique_ptr<Executor> ggml_executor(const Device& device, int n_threads, CpuTraits traits);

}  // namespace pydflash
