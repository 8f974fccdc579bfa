// From a row's graph to launches: fuses steps into pipelines, gathers products, and lays out the scratch.
#pragma once

#include "pass/row_graph.h"

namespace pydflash {

struct Scheduled {
    Program program;
    std::vector<Memory> memory;  // that it points into
    size_t scratch_bytes = 0;
    size_t replay_bytes = 0;  // the part that keeps the recurrent layers' inputs
};

Scheduled schedule(RowGraph graph, int round_rows, int max_rows);

// The scratch that schedule() would allocate.
size_t scratch_bytes_of(RowGraph graph, int round_rows, int max_rows);

}  // namespace pydflash
