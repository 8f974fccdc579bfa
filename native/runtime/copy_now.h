#pragma once

#include "kernels/kernels.h"

namespace pydflash {

// Runs `copy` on a GPU's own stream, and waits for it.
template <class Copy>
void copy_now(Kernels& gpu, Copy copy) {
    const std::unique_ptr<Kernels, void (*)(Kernels*)> ending(&gpu, [](Kernels* kernels) { kernels->end(); });
    gpu.begin(nullptr, nullptr);
    copy();
    gpu.wait();
}

}  // namespace pydflash
