// Guesses which experts the next layer will choose, so that they can be prefetched from host memory.
#pragma once

#include "graph/row_graph.h"

namespace pydflash {

// A layer changes the hidden state only a little. So each layer with experts in host memory also runs a copy
// of the next one's routing, on its own router's input. That sets its matmuls' `guesses` and `next_fetch`.
void add_expert_guesses(RowGraph& graph);

}  // namespace pydflash
