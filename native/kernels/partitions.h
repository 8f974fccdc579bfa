// Attention cuts the positions into partitions, which run side by side (split-KV). The cuts depend on the
// position alone, so a row sums its keys in the same order in every pass.
#pragma once

#include "kernels/views.h"

namespace pydflash {

// The length of the partition that holds a position. It is a power of two, and the partition starts at a
// multiple of it. Short partitions spread a short context over a GPU, and long ones keep a long context's
// partial results few.
PYDFLASH_INLINE int partition_length(int position) {
    if (position < 2048) return position < 512 ? 64 : position < 1024 ? 128 : 256;
    int length = 512;
    while (position / 64 >= length) length *= 2;
    return length;
}

PYDFLASH_INLINE int end_of_partition(int position) {
    return (position | (partition_length(position) - 1)) + 1;
}

}  // namespace pydflash
