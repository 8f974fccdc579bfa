// Numbers the spans of kernels/partitions.h.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/partitions.h"

namespace pydflash {

inline const std::vector<int>& span_starts() {
    static const std::vector<int> starts = [] {
        std::vector<int> all = {0};
        while (all.back() < 1 << 26) all.push_back(end_of_span(all.back()));
        return all;
    }();
    return starts;
}

inline int span_of(int position) {
    return std::ranges::upper_bound(span_starts(), position) - span_starts().begin() - 1;
}

}  // namespace pydflash
