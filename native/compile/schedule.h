// From a row's graph to launches: fuses steps into fused kernels, gathers matmuls, and lays out the scratch.
#pragma once

#include "graph/row_graph.h"
#include "runtime/pass.h"

namespace pydflash {

// A pass has at most `max_rows` rows, of which at most `round_rows` are not a prompt's.
Scheduled schedule(RowGraph graph, int round_rows, int max_rows);

// The scratch that schedule() would allocate.
size_t scratch_bytes_of(RowGraph graph, int round_rows, int max_rows);

}  // namespace pydflash
