// Weights from host memory on their way through a GPU.
#pragma once

#include "kernels/cuda/device.cuh"
#include "kernels/weight_stream.h"

namespace pydflash::cuda {

std::unique_ptr<WeightStream> make_weight_stream(Executor& executor, int device, const Queue& queue,
                                                 const WeightStream::Sizes& sizes);

}  // namespace pydflash::cuda
