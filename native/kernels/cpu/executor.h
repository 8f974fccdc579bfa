// The CPU as a device. Its work is done when a call returns, so it needs no stream.
#pragma once

#include "kernels/cpu/isa_kernels.h"
#include "kernels/cpu/offload.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/snapshots.h"

namespace pydflash {

class CpuExecutor : public Executor {
public:
    CpuExecutor(int n_threads, CpuTraits traits) : n_threads_(n_threads), traits_(traits) {}

    const char* name() const override { return instruction_set_name(); }
    bool on_host() const override { return true; }

    Memory allocate(size_t bytes) override;
    Memory allocate_pinned(size_t bytes) override { return allocate(bytes); }
    bool reads_host_memory(const void*) const override { return true; }
    void upload(void* to, const void* from, size_t bytes) override;
    void download(void* to, const void* from, size_t bytes) override { upload(to, from, bytes); }
    void copy_rows(float* to, const float* from, int width, std::span<const RowCopy> copies) override;
    void wait() override {}
    void* stream() const override { return nullptr; }
    void begin(void*, void*) override {}
    void end() noexcept override {}
    bool capturing() const override { return false; }
    std::unique_ptr<Snapshots> snapshots(size_t, int) override { return host_snapshots(); }
    std::function<double()> timed(const std::function<void()>& work) override;
    const float* fetch(const float* values, size_t) override { return values; }

    bool reads_weights(ggml_type type) const override { return traits_(type)->vec_dot; }
    bool keeps_cache(ggml_type type) const override { return traits_(type)->from_float; }
    int activation_format(const Matrix& matrix, int) const override {
        return cpu_activation_format(matrix.type, traits_);
    }
    int split_k(const MatmulLaunch&) const override { return 1; }
    int queries_per_task() const override { return kQueriesPerTask; }
    int queries_per_prompt_task() const override { return 0; }
    int prompt_rows() const override { return 128; }
    std::unique_ptr<WeightStream> weight_stream(const WeightStream::Sizes& sizes) override {
        return host_weight_stream(sizes);
    }
    std::span<const Key> best(const float*, int, int, int) override { return {}; }

    // These are in executable.cpp.
    size_t activation_bytes(int format, int cols, int vectors) const override;
    std::unique_ptr<Executable> load(const Program& program, size_t max_batch_bytes) override;

    // These are in head_kernels.cpp.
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

    const int n_threads_;
    const CpuTraits traits_;
};

void cpu_tree_indices(const TreeIndices& args, int n_threads);

}  // namespace pydflash
