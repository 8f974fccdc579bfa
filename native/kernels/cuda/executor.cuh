// A GPU as a device. The heads' kernels are in kernels.cu, and all else is in pass/executor.cu.
#pragma once

#include <optional>
#include <vector>

#include "kernels/cuda/device.cuh"

namespace pydflash::cuda {

// Page-locked host memory, which copies reach without blocking and kernels can write.
class Pinned {
public:
    // What it held is lost if it has to grow.
    template <class T>
    T* at_least(size_t count) {
        if (count * sizeof(T) > bytes_) {
            void* memory;
            check(cudaMallocHost(&memory, count * sizeof(T)), "allocate pinned memory");
            memory_.reset(memory, cudaFreeHost), bytes_ = count * sizeof(T);
        }
        return static_cast<T*>(memory_.get());
    }

private:
    Memory memory_;
    size_t bytes_ = 0;
};

struct HeadScratch;

class CudaExecutor final : public Executor {
public:
    explicit CudaExecutor(int device);

    const char* name() const override { return "cuda"; }
    bool on_host() const override { return false; }

    Memory allocate(size_t bytes) override;
    Memory allocate_pinned(size_t bytes) override;
    bool reads_host_memory(const void* data) const override;
    void upload(void* to, const void* from, size_t bytes) override;
    void download(void* to, const void* from, size_t bytes) override;
    void copy_rows(float* to, const float* from, int width, std::span<const RowCopy> copies) override;
    void wait() override;
    void* stream() const override { return own_stream_.get(); }
    void begin(void* stream, void* event) override;
    void end() noexcept override;
    bool capturing() const override { return capturing_; }
    std::unique_ptr<Snapshots> snapshots(size_t usual_bytes, int at_once) override;
    std::function<double()> timed(const std::function<void()>& work) override;
    const float* fetch(const float* values, size_t count) override;

    bool reads_weights(ggml_type type) const override;
    bool keeps_cache(ggml_type type) const override;
    int activation_format(const Matrix& matrix, int experts) const override;
    size_t activation_bytes(int format, int cols, int vectors) const override;
    int split_k(const MatmulLaunch& matmul) const override;
    int queries_per_task() const override;
    int queries_per_prompt_task() const override;
    int prompt_rows() const override { return 2048; }
    std::unique_ptr<Executable> load(const Program& program, size_t max_batch_bytes) override;
    std::unique_ptr<WeightStream> weight_stream(const WeightStream::Sizes& sizes) override;
    std::span<const Key> best(const float* logits, int rows, int vocab, int k) override;

    void reserve(int cols, int k, int screened) override;
    size_t scratch_bytes() const override;
    void top_k(const TopK& args) override;
    void lattice(const Lattice& args) override;
    void gather(const Gather& args) override;
    void take(const Take& args) override;
    void activate(const Activation& args) override;
    void project(const Matrix& matrix, const Rows& x, float* out) override;

private:
    struct Download {
        void* to;
        const void* from;
        size_t bytes;
    };

    // The queue, which is about to get work.
    const Queue& busy() {
        waited_ = false;
        return queue_;
    }

    uint8_t* stage(size_t bytes);

    const int device_;
    std::shared_ptr<CUstream_st> own_stream_;
    Queue queue_;          // of transfers and the heads' kernels, on the stream that begin() has chosen
    Queue program_queue_;  // always on our own stream

    // Of the calls between begin() and end().
    std::optional<OnDevice> on_;
    std::shared_ptr<CUevent_st> last_call_;
    bool capturing_ = false, waited_ = true, pending_ = false;

    Pinned staging_, fetched_, best_ids_, best_values_;
    size_t staged_ = 0;
    std::vector<Download> downloads_;  // that wait in staging_
    std::vector<Key> best_;
    std::shared_ptr<HeadScratch> heads_;
};

}  // namespace pydflash::cuda
