// The libraries that are loaded at run time from the folder of this one.
#pragma once

#include <filesystem>

#include "kernels/cpu/isa_kernels.h"
#include "kernels/kernels.h"
#include "pydflash/device.h"

namespace pydflash {

std::filesystem::path library_folder();

// A function of the CPU backend that was picked for this machine.
void* cpu_symbol(const char* name);

// ggml's dot products and roundings for this machine.
CpuTraits cpu_traits();

// False if PYDFLASH_KERNELS is "off", which leaves all work to ggml's own kernels. It is read whenever a
// model loads.
bool kernels_enabled();

// The CPU for any of ggml's devices that we do not use.
const Device& device_of(ggml_backend_dev_t ggml);

// Only for a Device whose `cuda` is set.
const CudaLibrary& cuda_library();

}  // namespace pydflash
