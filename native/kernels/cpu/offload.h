// What a GPU does with weights in host memory, done by the CPU. The tests run split models on it without a
// GPU.
#pragma once

#include <memory>

#include "kernels/program.h"
#include "kernels/weight_stream.h"

namespace pydflash {

std::unique_ptr<WeightStream> host_weight_stream(const WeightStream::Sizes& sizes);

void fetch_experts(const MatmulLaunch& launch, int rows, bool for_prompt);

}  // namespace pydflash
