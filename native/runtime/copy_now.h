#pragma once

#include "kernels/kernels.h"

namespace pydflash {

// Runs `copy` on a GPU's own stream, and waits for it.
template <class Copy>
void copy_now(Executor& gpu, Copy copy) {
    const std::unique_ptr<Executor, void (*)(Executor*)> ending(&gpu,
                                                                [](Executor* executor) { executor->end(); });
    gpu.begin(nullptr, nullptr);
    copy();
    gpu.wait();
}

}  // namespace pydflash
