#pragma once

#include <vector>

namespace pydflash {

// The features of some committed tokens, in order. They last until the target's next pass.
struct FeatureRows {
    const float* data = nullptr;
    bool on_host = true;    // and not on the drafter's GPU
    std::vector<int> rows;  // of `data`
};

}  // namespace pydflash
