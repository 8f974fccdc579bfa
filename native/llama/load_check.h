// The check at load: a few tokens go through our kernels and through llama.cpp, and the logits are compared.
// It catches an op that the importer has misread.
#pragma once

#include "llama/model.h"

namespace pydflash {

// Throws Unsupported if the logits are far apart, or if our kernels cannot run the model at all. It frees all
// that it allocates. The verdict is kept in `folder`, if that is not empty, for the same file, device and
// build.
void check_against_llama(const TargetModel& model, const std::string& folder);

}  // namespace pydflash
