// RoPE's settings, and the frequencies that follow from them.
#pragma once

#include <vector>

namespace pydflash {

struct Rope {
    float base, scale = 1, yarn = 0, gain = 1, beta_fast = 32, beta_slow = 1;
    int original_context = 0;
    bool truncate = true;  // YaRN's ramp starts and ends on whole pairs

    // Radians a position, for each pair of `dims`. `divisors` is empty or a model's rope_freqs.
    std::vector<float> frequencies(int dims, const std::vector<float>& divisors) const;
    float magnitude() const;  // of the cosines and sines
};

}  // namespace pydflash
