// The libraries that are loaded at run time from the folder of this one.
#pragma once

#include <filesystem>

#include "kernels/cpu/isa_kernels.h"
#include "kernels/kernels.h"

namespace pydflash {

std::filesystem::path library_folder();

// A function of the CPU backend that was picked for this machine.
void* cpu_symbol(const char* name);

// ggml's dot products and roundings for this machine.
CpuTraits cpu_traits();

// False if PYDFLASH_KERNELS is "off", which leaves all work to ggml's own kernels. It is read whenever a
// model loads.
bool kernels_enabled();

// Only for a Device whose `cuda` is set.
const CudaLibrary& cuda_library();

}  // namespace pydflash
