// Attention cuts the positions into spans, which run side by side (split-KV). The cuts depend on the position
// alone, so a row sums its keys in the same order in every pass.
#pragma once

#include <algorithm>
#include <vector>

namespace pydflash {

// Short spans spread a short context over a GPU, and long ones keep a long context's partial results few.
inline const std::vector<int>& span_starts() {
    static const std::vector<int> starts = [] {
        std::vector<int> all = {0};
        for (int length = 64; all.back() < 1 << 26; all.push_back(all.back() + length)) {
            if (all.back() == length * (length < 512 ? 8 : 64)) length *= 2;
        }
        return all;
    }();
    return starts;
}

inline int span_of(int position) {
    return std::ranges::upper_bound(span_starts(), position) - span_starts().begin() - 1;
}

}  // namespace pydflash
