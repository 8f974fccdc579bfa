// The fused kernels on the CPU: one threaded pass over a matrix serves all rows.
#pragma once

#include <ggml-cpu.h>

#include "kernels/kernels.h"

namespace pydflash {

class CpuKernels : public Kernels {
public:
    using Traits = const ggml_type_traits_cpu* (*)(ggml_type);

    CpuKernels(int n_threads, Traits traits) : n_threads_(n_threads), traits_(traits) {}

    void reserve(int, int, int) override {}
    size_t scratch_bytes() const override { return 0; }
    Memory allocate(size_t bytes) override;

    void begin(void*, void*) override {}
    void end() noexcept override {}
    bool capturing() const override { return false; }

    void upload(void* to, const void* from, size_t bytes) override;
    void download(void* to, const void* from, size_t bytes) override;
    void wait() override {}

    void top_k(const TopK& args) override;
    void lattice(const Lattice& args) override;
    void gather(const Gather& args) override;
    void take(const Take& args) override;
    void activate(const Activation& args) override;
    void project(const Matrix& matrix, const Rows& x, float* out) override;

protected:
    // The rest of a top-k whose products [rows, stride] are known, or that has none.
    void select(const TopK& args, const float* products, size_t stride);

private:
    // Threads are worth waking only for enough work.
    int threads_for(double products) const { return products > 2e5 ? n_threads_ : 1; }

    int n_threads_;
    Traits traits_;
};

void cpu_tree_indices(const TreeIndices& args, int n_threads);

}  // namespace pydflash
