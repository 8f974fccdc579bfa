#pragma once

#include "kernels/cuda/common.cuh"
#include "kernels/executor.h"

namespace pydflash::cuda {

// `executor` and `queue` are those of `device`. They and the program must outlast the result.
std::unique_ptr<Executable> make_executable(Executor& executor, int device, const Queue& queue,
                                            const Program& program, size_t max_batch_bytes);

}  // namespace pydflash::cuda
