// Brings the experts that a layer's rows have chosen into the cache.
#pragma once

#include "kernels/cuda/pass/experts.cuh"

namespace pydflash::cuda {

void launch_expert_fetch(const Target& target, const Choices& choices, const ExpertFetch& fetch);

}  // namespace pydflash::cuda
