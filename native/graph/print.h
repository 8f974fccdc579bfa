// Graphs and programs as text, which PYDFLASH_DUMP=graph,program shows.
#pragma once

#include "graph/row_graph.h"

namespace pydflash {

// A line for each node: `%3 = rms_norm(epsilon=1e-05) %2 : 1x576`. A shape is vectors by their width.
std::string to_string(const RowGraph& graph);

// A line for each launch, and below it one for each of its fused kernels.
std::string to_string(const Program& program);

}  // namespace pydflash
