// A GPU's memory, copies and stream, for programs.
#include "kernels/any_type.h"
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/pass/attention.cuh"
#include "kernels/cuda/pass/cache_rows.cuh"
#include "kernels/cuda/pass/executable.cuh"
#include "kernels/cuda/pass/matmul.cuh"
#include "kernels/cuda/pass/snapshots.cuh"
#include "pydflash/error.h"

namespace pydflash::cuda {
namespace {

struct Copies {
    static constexpr int kMost = 256;
    RowCopy rows[kMost];
};

__global__ void copy_rows_kernel(float* to, const float* from, int width,
                                 const __grid_constant__ Copies copies) {
    pdl_wait();
    const RowCopy copy = copies.rows[blockIdx.y];
    const size_t col = blockIdx.x * blockDim.x + threadIdx.x, stride = width;
    if (col < stride) to[copy.to * stride + col] = from[copy.from * stride + col];
}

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

class CudaExecutor final : public Executor {
public:
    explicit CudaExecutor(int device) : device(device) {
        const OnDevice on(device);
        queue = describe_queue(device);
        queue.carveout = 100;  // the rings take it all
        // Code for an older GPU keeps to that GPU's shared memory, so it runs here as it would there.
        if (queue.arch == 75) queue.limit_shared_memory(64 << 10, 64 << 10);
        if (queue.arch == 86 || queue.arch == 89) queue.limit_shared_memory(99 << 10, 100 << 10);
        check(cudaStreamCreateWithFlags(&queue.stream, cudaStreamNonBlocking), "create a stream");
        stream_.reset(queue.stream, cudaStreamDestroy);
    }

    const char* name() const override { return "cuda"; }
    bool on_host() const override { return false; }
    bool reads_weights(ggml_type type) const override { return decodes(type); }
    bool keeps_cache(ggml_type type) const override { return is_cache_type(type); }
    int queries_per_task() const override { return kQueriesPerTask; }
    int queries_per_prompt_task() const override { return kQueriesPerPromptTask; }
    int prompt_rows() const override { return 2048; }

    int activation_format(const Matrix& matrix, int experts) const override {
        return cuda::activation_format(matrix, experts);
    }

    // A matmul reads whole groups of vectors, and drops the results of those that are not there.
    size_t activation_bytes(int, int cols, int vectors) const override {
        return Activations::group_bytes(cols) * ceil_div(vectors, Activations::kGroup);
    }

    int split_k(const MatmulLaunch& product) const override { return cuda::split_k(queue, product); }

    std::unique_ptr<Executable> load(const Program& program, size_t max_batch_bytes) override {
        return make_executable(*this, device, queue, program, max_batch_bytes);
    }

    Memory allocate(size_t bytes) override {
        const OnDevice on(device);
        void* memory;
        if (cudaMalloc(&memory, std::max<size_t>(bytes, 1)) != cudaSuccess) {
            cudaGetLastError();
            throw OutOfMemory("could not allocate " + std::to_string(bytes >> 20) +
                              " MiB on the GPU for a pass");
        }
        const Memory owned(memory, [device = device](void* p) {
            const OnDevice on(device);
            cudaFree(p);
        });
        check(cudaMemsetAsync(memory, 0, bytes, queue.stream), "clear memory");
        return owned;
    }

    void upload(void* to, const void* from, size_t bytes) override {
        if (!bytes) return;
        const OnDevice on(device);
        if (bytes <= kStagingBytes) {
            if (staged_ + bytes > kStagingBytes) wait();
            from = memcpy(staging_.at_least<uint8_t>(kStagingBytes) + staged_, from, bytes);
            staged_ += GGML_PAD(bytes, 64);
        }
        check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, queue.stream), "copy to the GPU");
    }

    void copy_rows(float* to, const float* from, int width, std::span<const RowCopy> copies) override {
        const OnDevice on(device);
        for (size_t first = 0; first < copies.size(); first += Copies::kMost) {
            const int count = std::min<size_t>(Copies::kMost, copies.size() - first);
            Copies some;
            std::copy_n(copies.begin() + first, count, some.rows);
            queue.launch(copy_rows_kernel, dim3(ceil_div(width, 256), count), 256, 0, to, from, width, some);
        }
    }

    void wait() override {
        check(cudaStreamSynchronize(queue.stream), "finish its work");
        staged_ = 0;
    }

    void* stream() const override { return queue.stream; }

    std::unique_ptr<Snapshots> snapshots(size_t usual_bytes, int at_once) override {
        return make_snapshots(*this, device, usual_bytes, at_once);
    }

    std::function<double()> timed(const std::function<void()>& work) override {
        return time_work(*this, device, work);
    }

    const float* fetch(const float* values, size_t count) override {
        const OnDevice on(device);
        float* to = fetched_.at_least<float>(count);
        check(cudaMemcpyAsync(to, values, count * sizeof(float), cudaMemcpyDeviceToHost, queue.stream),
              "copy from the GPU");
        wait();
        return to;
    }

    // The heads' top-k writes its results straight to the host.
    std::span<const Key> best(const float* logits, int rows, int vocab, int k) override {
        const OnDevice on(device);
        if (!heads_) (heads_ = make_kernels(device))->reserve(1, kMaxTopK, 0);
        constexpr size_t kMost = kMaxPassRows * kMaxTopK;
        const TopK args{.base = Rows::floats(const_cast<float*>(logits), rows, vocab),
                        .vocab = vocab,
                        .k = k,
                        .nan_ranks_first = true,
                        .ids = {best_ids_.at_least<int32_t>(kMost)},
                        .values = best_values_.at_least<float>(kMost)};
        heads_->begin(queue.stream, nullptr);
        if (k) heads_->top_k(args);
        heads_->wait();
        heads_->end();
        staged_ = 0;
        best_.resize(rows * k);
        for (size_t i = 0; i < best_.size(); i++) best_[i] = make_key(args.values[i], args.ids[i]);
        return best_;
    }

    const int device;
    Queue queue;

private:
    static constexpr size_t kStagingBytes = 4 << 20;

    std::shared_ptr<CUstream_st> stream_;
    std::unique_ptr<Kernels> heads_;
    Pinned staging_, fetched_, best_ids_, best_values_;
    size_t staged_ = 0;
    std::vector<Key> best_;
};

}  // namespace

std::shared_ptr<Executor> make_executor(int device) {
    return std::make_shared<CudaExecutor>(device);
}

}  // namespace pydflash::cuda
