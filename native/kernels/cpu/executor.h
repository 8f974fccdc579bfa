// Programs on the CPU.
#pragma once

#include "kernels/cpu/pass_kernels.h"
#include "kernels/executor.h"

namespace pydflash {

std::shared_ptr<Executor> cpu_executor(int n_threads, CpuTraits traits);

}  // namespace pydflash
