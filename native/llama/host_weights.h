// The weights of a model on a GPU that lie in host memory, where our kernels use them.
#pragma once

#include <map>
#include <set>

#include "kernels/executor.h"
#include "pydflash/generator.h"

struct llama_model;

namespace pydflash {

// The options under which llama.cpp places such a model for our kernels, or nothing if they cannot run it or
// no weight would be in host memory. `-ngl` then keeps only its layers' weights there. Their caches and all
// other ops are on the GPU.
std::optional<TargetOptions> placed_for_our_kernels(const std::string& path, const TargetOptions& options);

class HostWeights {
public:
    // `placed` came from placed_for_our_kernels().
    HostWeights(const llama_model& model, const TargetOptions& placed);

    bool has(const ggml_tensor* tensor) const { return tensors_.contains(tensor); }
    size_t bytes() const;

    // Of the tensors that are no experts. Their place changes the arithmetic.
    std::string dense_names() const;

    // Throws Unsupported if much of them is of a kind that would have to be copied to the GPU after all.
    void check() const;

    // A tensor of experts in host memory that the executor's kernels can read. It lasts as long as this.
    const void* pinned(const ggml_tensor* experts, Executor& executor);

private:
    std::set<const ggml_tensor*> tensors_;
    std::map<const ggml_tensor*, Memory> copies_;
    const bool caches_experts_;
    const int n_threads_;
};

}  // namespace pydflash
