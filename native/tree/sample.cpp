#include <algorithm>

#include "core/checks.h"
#include "kernels/scoring.h"
#include "pydflash/tree.h"

namespace pydflash {

int32_t sample_token(const Array& logits, float temperature, uint64_t seed, uint32_t position) {
    expect_contiguous(logits, "logits", Elements::kFloat32, {kAny});
    require(logits.gpu == Array::kHost && logits.size() > 0, "logits must be on the host, and not empty");
    require(temperature >= 0 && std::isfinite(temperature),
            "temperature must be finite and not below 0, not ", temperature);
    const std::span<const float> row(logits.as<float>(), logits.size());
    // Without the largest logit, a tiny temperature cannot overflow.
    const float top = bounded(std::ranges::max(row, {}, [](float x) { return bounded(x); }));
    const Draw draw{seed, temperature, position};
    Key best = 0;
    for (int token = 0; token < std::ssize(row); token++)
        best = std::max(best, make_key(draw.rank(bounded(row[token]) - top, token), token));
    return key_id(best);
}

}  // namespace pydflash
