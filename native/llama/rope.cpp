#include "llama/rope.h"

#include <ggml-impl.h>

#include <algorithm>
#include <cmath>

namespace pydflash {

// YaRN leaves the fast pairs as they were trained, slows the slow ones by `scale`, and blends in between.
std::vector<float> Rope::frequencies(int dims, const std::vector<float>& divisors) const {
    float ramp[2];
    ggml_rope_yarn_corr_dims(dims, original_context, base, beta_fast, beta_slow, truncate, ramp);
    std::vector<float> result;
    for (int pair = 0; pair < dims / 2; pair++) {
        const double trained = std::pow(base, -2.0 * pair / dims) / (divisors.empty() ? 1 : divisors[pair]);
        const double slowed = std::clamp((pair - ramp[0]) / std::max(0.001f, ramp[1] - ramp[0]), 0.f, 1.f);
        result.push_back(trained * std::lerp(1.0 * scale, 1.0, yarn == 0 ? 0 : yarn * (1 - slowed)));
    }
    return result;
}

float Rope::magnitude() const {
    return yarn == 0 ? gain : gain * (1 - 0.1f * std::log(scale));
}

}  // namespace pydflash
