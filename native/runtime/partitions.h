// Numbers the partitions of kernels/partitions.h.
#pragma once

#include <algorithm>
#include <vector>

#include "kernels/partitions.h"

namespace pydflash {

inline const std::vector<int>& partition_starts() {
    static const std::vector<int> starts = [] {
        std::vector<int> all = {0};
        while (all.back() < 1 << 26) all.push_back(end_of_partition(all.back()));
        return all;
    }();
    return starts;
}

inline int partition_of(int position) {
    return std::ranges::upper_bound(partition_starts(), position) - partition_starts().begin() - 1;
}

}  // namespace pydflash
