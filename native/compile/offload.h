// Plans for the weights of a graph that lie in host memory.
#pragma once

#include "graph/row_graph.h"

namespace pydflash {

// On the device, but for the first.
struct OffloadBytes {
    size_t host_experts = 0;
    size_t expert_cache = 0;
    size_t weight_stream = 0;
};

// Gives the experts a cache of about `cache_bytes`. It has room for at least one layer of each shape, and for
// at most all experts. In a dry run it is not allocated.
OffloadBytes plan_offload(RowGraph& graph, size_t cache_bytes, bool dry_run);

}  // namespace pydflash
