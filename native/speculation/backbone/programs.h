// The DFlash network as two programs for our kernels.
#pragma once

#include "graph/row_graph.h"
#include "speculation/backbone/network.h"

namespace pydflash {

// Turns rows of `features` into every layer's keys and values.
RowGraph context_graph(const Network& network, Executor& executor, float* features);

// Turns rows of `embeddings`, a block for each slot, into rows of `hidden`.
RowGraph block_graph(const Network& network, Executor& executor, int n_ctx, float* embeddings, float* hidden);

}  // namespace pydflash
