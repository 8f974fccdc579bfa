// The second half of an IndexerLaunch on the CPU.
#pragma once

#include "kernels/batch.h"

namespace pydflash {

// Turns a row's scores into one of its choices.
void choose_cells(const Batch& batch, const IndexerLaunch& indexer, int row, int choice);

}  // namespace pydflash
