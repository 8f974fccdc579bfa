#include "llama/host_weights.h"

#include <llama-model.h>

#include <cstring>
#include <regex>

#include "core/checks.h"
#include "core/gguf_file.h"
#include "core/test_hooks.h"
#include "core/threads.h"
#include "llama/load_params.h"
#include "pydflash/models.h"
#include "runtime/backends.h"
#include "runtime/host_matmuls.h"

namespace pydflash {
namespace {

// Norms, routers and the like go to the GPU anyway. They may be this share of what was to stay in host
// memory.
constexpr double kMostCopiedShare = 0.15;

// Pinned memory cannot be paged out, so it must leave room for the rest of the machine.
constexpr double kMostPinnedShare = 0.7;

bool holds_experts(const ggml_tensor* tensor) {
    return ggml_n_dims(tensor) == 3 && std::strstr(tensor->name, "exps");
}

int layers_in_file(const std::string& path) {
    const GgufFile file(path);
    return file.integer(file.text("general.architecture") + ".block_count", 0, 1 << 16, 0);
}

}  // namespace

std::optional<TargetOptions> placed_for_our_kernels(const std::string& path, const TargetOptions& options) {
    if (options.n_gpu_layers <= 0 && options.override_tensor.empty()) return {};
    const LoadParams load(options);
    const bool one_gpu = load.gpus.size() == 2 || (!load.on_cpu() && options.split_mode == "none");
    const bool ours = test_hooks().simulated_gpu_bytes
                          ? options.n_gpu_layers != 0
                          : one_gpu && device_of(load.gpus[load.params.main_gpu]).fused;
    if (!ours || !kernels_enabled() || !options.kv_offload || options.flash_attn == false) return {};

    TargetOptions placed = options;
    // llama.cpp counts the output as a layer, and takes it first.
    const int host_layers = options.n_gpu_layers < 0 ? 0 : layers_in_file(path) + 1 - options.n_gpu_layers;
    for (int layer = 0; layer < host_layers; layer++)
        placed.override_tensor.emplace_back(concat("^blk\\.", layer, "\\."), "cpu");
    placed.n_gpu_layers = -1;
    if (placed.override_tensor.empty()) return {};
    return placed;
}

HostWeights::HostWeights(const llama_model& model, const TargetOptions& placed)
    : caches_experts_(placed.moe_cache_mib != 0), n_threads_(thread_count(placed.n_threads)) {
    // Without a GPU, llama.cpp has not been given the patterns.
    std::vector<std::regex> simulated;
    for (const auto& [pattern, device] : placed.override_tensor) {
        if (test_hooks().simulated_gpu_bytes) simulated.emplace_back(pattern);
    }
    for (const auto& [name, tensor] : model.tensors_by_name) {
        const auto matches = [&](const std::regex& pattern) { return std::regex_search(name, pattern); };
        const bool on_host = simulated.empty() ? tensor->buffer && ggml_backend_buffer_is_host(tensor->buffer)
                                               : std::ranges::any_of(simulated, matches);
        // The tables of embeddings are in host memory in any case.
        if (on_host && (name.starts_with("blk.") || tensor == model.output)) tensors_.insert(tensor);
    }
}

size_t HostWeights::bytes() const {
    size_t total = 0;
    for (const ggml_tensor* tensor : tensors_) total += ggml_nbytes(tensor);
    return total;
}

std::string HostWeights::dense_names() const {
    std::set<std::string> names;
    for (const ggml_tensor* tensor : tensors_) {
        if (!holds_experts(tensor)) names.insert(tensor->name);
    }
    std::string all;
    for (const std::string& name : names) all += name + " ";
    return all;
}

void HostWeights::check() const {
    size_t experts = 0, copied = 0;
    for (const ggml_tensor* tensor : tensors_) {
        if (holds_experts(tensor)) {
            experts += ggml_nbytes(tensor);
        } else if (ggml_n_dims(tensor) != 2 || !HostMatmuls::takes({.type = tensor->type})) {
            copied += ggml_nbytes(tensor);
        }
    }
    require<Unsupported>(copied <= kMostCopiedShare * bytes(),
                         "its weights in host memory are not quantised");
    require<Unsupported>(!experts || caches_experts_, "its experts in host memory have no cache on the GPU");
    require<Unsupported>(experts <= kMostPinnedShare * host_memory(),
                         "its experts would fill the host's memory");
}

// A mapped file cannot be pinned, so that is copied. Its pages can then leave memory.
const void* HostWeights::pinned(const ggml_tensor* experts, Executor& executor) {
    if (executor.reads_host_memory(experts->data)) return experts->data;
    if (const auto known = copies_.find(experts); known != copies_.end()) return known->second.get();
    const Memory copy = executor.allocate_pinned(ggml_nbytes(experts));
    parallel_ranges(ggml_nbytes(experts), n_threads_, [&](int64_t first, int64_t end, int) {
        std::memcpy(static_cast<char*>(copy.get()) + first, static_cast<const char*>(experts->data) + first,
                    end - first);
    });
    return (copies_[experts] = copy).get();
}

}  // namespace pydflash
