// The devices that this build can use on this machine.
#pragma once

#include <ggml-backend.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace pydflash {

struct Device {
    std::string name;  // "cpu", "cuda:0", or that of another ggml backend's device
    std::string description;
    ggml_backend_dev_t ggml = nullptr;  // null where only our kernels were built for it
    int cuda = -1;
    bool fused = false;  // whether we have kernels of our own for it

    bool is_cpu() const { return name == "cpu"; }
    std::pair<size_t, size_t> free_and_total_memory() const;
};

// The CPU, then the GPUs.
const std::vector<Device>& devices();

// "auto" is the first GPU, or the CPU; "cuda" is the first CUDA one. Asking for "cpu" loads no GPU library.
const Device& find_device(const std::string& name);

// Why a GPU is left out, or none is in use, and the remedy.
std::optional<std::string> gpu_problem();

std::map<std::string, std::string> build_info();

}  // namespace pydflash
