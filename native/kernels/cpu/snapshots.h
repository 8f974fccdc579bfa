#pragma once

#include "kernels/snapshots.h"

namespace pydflash {

std::unique_ptr<Snapshots> host_snapshots();

}  // namespace pydflash
