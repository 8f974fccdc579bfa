// The per-request values of a sampled draft.
#pragma once

#include "core/checks.h"
#include "runtime/call.h"

namespace pydflash {

// `positions` is only required to come with the other two; its shape is the caller's to check.
inline void check_sampling(const Array& temperatures, const Array& seeds, const Array& positions,
                           int64_t slots) {
    if (!temperatures && !seeds && !positions) return;
    require(temperatures && seeds && positions, "sampling needs temperatures, seeds and positions together");
    expect_contiguous(temperatures, "temperatures", Elements::kFloat32, {slots});
    expect_contiguous(seeds, "seeds", Elements::kIntegers, temperatures.shape);
    for (int64_t i = 0; i < temperatures.size() && temperatures.gpu == Array::kHost; i++) {
        const float value = temperatures.as<float>()[i];
        require(value >= 0 && std::isfinite(value), "temperatures must be finite and not below 0, not ",
                value);
    }
}

}  // namespace pydflash
