// llama.cpp's infill sampler, within bounds.
#pragma once

#include <functional>

#include "llama/model.h"

struct llama_sampler;

namespace pydflash {

// llama.cpp compares every pair of candidates, so only this many of the best are given to it.
constexpr int kInfillCandidates = 256;

// Where no candidate is probable, the sampler puts the model's end token in their place. If `allows` forbids
// that token, the candidates stay.
llama_sampler* make_infill_sampler(const TargetModel& model, std::function<bool(int32_t)> allows);

}  // namespace pydflash
