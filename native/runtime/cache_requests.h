// What the scheduler asks of every cache whose slots share a pool: the target's, and the drafters'.
#pragma once

#include <cstdint>
#include <vector>

namespace pydflash {

// Asks whether all slots can grow to these lengths at once. A slot that is longer already stays as it is.
struct Demand {
    std::vector<int> lengths;

    // This slot's length counts only where it could not share another slot's cells: in a sliding window, and
    // in the cache of the ggml fallback. -1: there is no such slot.
    int sharing = -1;
};

// The positions that are restored from a saved slot.
struct RestoredPart {
    int begin = 0;        // The slot already has the same tokens before this one, and may keep their cells.
    int end = INT32_MAX;  // The slot will be rewound to this length or less before it is used.
};

}  // namespace pydflash
