#pragma once

#include <functional>
#include <span>

#include "kernels/scoring.h"

namespace pydflash {

// One row of the target's logits, which may lie on a GPU.
struct Logits {
    std::span<const Key> best;          // first to last; empty if they were not looked for
    std::function<const float*()> all;  // copies the row to the host if it is not there
};

}  // namespace pydflash
