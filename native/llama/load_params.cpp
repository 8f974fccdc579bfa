#include "llama/load_params.h"

#include <strings.h>

#include <algorithm>

#include "core/checks.h"

namespace pydflash {
namespace {

// llama.cpp's list: GPUs alone, and then a null.
std::vector<ggml_backend_dev_t> gpus_for(const TargetOptions& options) {
    std::vector<ggml_backend_dev_t> gpus;
    find_device("cpu");
    if ((options.device == "auto" || options.device == "cuda") && options.n_gpu_layers != 0) {
        for (size_t i = 1; i < devices().size(); i++) {
            if (devices()[i].ggml) gpus.push_back(devices()[i].ggml);
        }
    }
    std::istringstream names(options.device == "auto" ? "" : options.device);
    require(!options.device.empty(), "the device's name is empty");
    for (std::string name; std::getline(names, name, ',');) {
        const Device& device = find_device(name);
        if (!device.ggml)
            throw std::invalid_argument(concat("a target cannot run on ", device.name, ": ",
                                               gpu_problem().value_or("ggml does not know it")));
        if (!device.is_cpu() && options.n_gpu_layers != 0 && !std::ranges::count(gpus, device.ggml))
            gpus.push_back(device.ggml);
    }
    gpus.push_back(nullptr);
    return gpus;
}

void require_split_buffers(ggml_backend_dev_t gpu) {
    const ggml_backend_reg_t backend = ggml_backend_dev_backend_reg(gpu);
    require(ggml_backend_reg_get_proc_address(backend, "ggml_backend_split_buffer_type") != nullptr,
            "split_mode (-sm) row is not supported on ", ggml_backend_reg_name(backend),
            ", where llama.cpp cannot split a matrix by rows; use layer");
}

llama_split_mode split_mode(const std::string& name) {
    require(name == "none" || name == "layer" || name == "row",
            "split_mode must be none, layer or row, not '", name, "'",
            name == "tensor" ? ": a drafter needs lm_head and the features whole" : "");
    return name == "none"    ? LLAMA_SPLIT_MODE_NONE
           : name == "layer" ? LLAMA_SPLIT_MODE_LAYER
                             : LLAMA_SPLIT_MODE_ROW;
}

llama_load_mode load_mode(const std::string& name) {
    constexpr std::string_view kModes[] = {"auto", "none", "mmap", "mlock", "mmap+mlock", "dio"};
    require(std::ranges::count(kModes, name),
            "load_mode must be auto, none, mmap, mlock, mmap+mlock or dio, not '", name, "'");
    return llama_load_mode_from_str(name.c_str());
}

// By ggml's name for it, such as CUDA0, or by its device's.
ggml_backend_buffer_type_t buffer_type(const std::string& name) {
    if (!strcasecmp(name.c_str(), "cpu")) return ggml_backend_cpu_buffer_type();
    std::string known;
    for (const Device& device : devices()) {
        if (!device.ggml) continue;
        const ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(device.ggml);
        if (name == device.name || name == ggml_backend_buft_name(type)) return type;
        known += concat(known.empty() ? "" : ", ", ggml_backend_buft_name(type));
    }
    throw std::invalid_argument(concat("override_tensor (-ot) names '", name, "'; expected one of ", known));
}

}  // namespace

LoadParams::LoadParams(const TargetOptions& options) : gpus(gpus_for(options)), split(options.tensor_split) {
    require(split.size() < gpus.size() || split.empty(), "tensor_split has ", split.size(), " shares for ",
            gpus.size() - 1, " GPUs");
    for (float share : split) in_range("a share of tensor_split", share, 0, 1e9);
    split.resize(llama_max_devices());
    for (const auto& [pattern, device] : options.override_tensor)
        overrides.push_back({pattern.c_str(), buffer_type(device)});
    overrides.emplace_back();

    params.devices = gpus.data();
    params.n_gpu_layers = on_cpu() ? 0 : in_range("n_gpu_layers", options.n_gpu_layers, -1, INT32_MAX);
    params.split_mode = split_mode(options.split_mode);
    if (on_cpu()) params.split_mode = LLAMA_SPLIT_MODE_LAYER;
    if (params.split_mode == LLAMA_SPLIT_MODE_ROW) require_split_buffers(gpus[0]);
    if (params.split_mode != LLAMA_SPLIT_MODE_LAYER)
        params.main_gpu = in_range("main_gpu", options.main_gpu, 0, std::ssize(gpus) - 2);
    params.tensor_split = options.tensor_split.empty() ? nullptr : split.data();
    if (!on_cpu() && overrides.size() > 1) params.tensor_buft_overrides = overrides.data();
    params.load_mode = load_mode(options.load_mode);
    params.progress_callback = [](float, void*) { return true; };
}

}  // namespace pydflash
