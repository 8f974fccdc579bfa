// Programs on a GPU. A pass is one copy of its batch and one CUDA graph, whose kernels overlap by PDL.
#include <bit>
#include <map>
#include <utility>

#include "kernels/any_type.h"
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/pass/attention.cuh"
#include "kernels/cuda/pass/cache_rows.cuh"
#include "kernels/cuda/pass/operand.cuh"
#include "kernels/cuda/pass/snapshots.cuh"
#include "pydflash/error.h"

namespace pydflash::cuda {
namespace {

// Graphs are made for a few numbers of rows, which are the widths of the product's tiles.
int padded_rows(int rows) {
    return rows <= 64 ? std::bit_ceil<unsigned>(rows) : GGML_PAD(rows, 64);
}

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
        queue.carveout = 100;                                           // the rings take it all
        if (const char* kilobytes = getenv("PYDFLASH_TEST_SHARED_KB"))  // plans as a smaller card would
            queue.shared_per_sm = queue.shared_per_block =
                std::min(queue.shared_per_block, atoi(kilobytes) << 10);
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

    int operand_format(const Matrix& matrix, int experts) const override {
        return cuda::operand_format(queue, matrix, experts);
    }

    // A product reads whole tiles of vectors, and drops the results of those that are not there.
    size_t operand_bytes(int format, int cols, int vectors) const override {
        return OperandFormat::from(format).group_bytes(cols) * ceil_div(padded_rows(vectors), 8);
    }

    int split_k(const ProductLaunch& product) const override {
        return product.segments[0].format == kFloatOperand ? general_split_k(queue, product)
                                                           : cuda::split_k(queue, product);
    }

    std::unique_ptr<Executable> load(const Program& program, size_t max_batch_bytes) override;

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

class CudaExecutable final : public Executable {
public:
    CudaExecutable(CudaExecutor& executor, const Program& program, size_t max_batch_bytes)
        : executor_(executor), program_(program), batch_(executor.allocate(max_batch_bytes)) {
        std::vector<Step> steps;
        for (const Launch& launch : program.launches) {
            const auto* layer = std::get_if<DeltaLaunch>(&launch);
            places_.push_back(layer ? layers_.size() : steps.size());
            if (layer) layers_.push_back(*layer);
            if (const auto* rows = std::get_if<RowLaunch>(&launch)) {
                for (const Pipeline& pipeline : rows->pipelines)
                    steps.insert(steps.end(), pipeline.steps.begin(), pipeline.steps.end());
            }
        }
        device_steps_ = on_device(steps), device_layers_ = on_device(layers_);

        // A capture takes as long as several passes, which the first request would otherwise pay for.
        const OnDevice on(executor.device);
        for (int rows = 1; rows <= padded_rows(program.max_rows); rows = padded_rows(rows + 1))
            graph(rows, program.launches.size());
    }

    void run(const Batch& batch) override {
        const int launches = program_.launches.size();
        const OnDevice on(executor_.device);
        executor_.upload(batch_.get(), &batch, batch.bytes);
        check(cudaGraphLaunch(graph(padded_rows(batch.rows.size), launches), executor_.queue.stream),
              "launch a pass");
    }

    void replay(const Batch& batch) override {
        const OnDevice on(executor_.device);
        executor_.upload(batch_.get(), &batch, batch.bytes);
        launch_replay(target(batch.walks.size), layers_[0], static_cast<DeltaLaunch*>(device_layers_.get()),
                      layers_.size());
    }

private:
    using Graph = std::shared_ptr<CUgraphExec_st>;

    template <class T>
    Memory on_device(const std::vector<T>& items) {
        Memory memory = executor_.allocate(items.size() * sizeof(T));
        executor_.upload(memory.get(), items.data(), items.size() * sizeof(T));
        return memory;
    }

    Target target(int rows) const { return {executor_.queue, static_cast<const Batch*>(batch_.get()), rows}; }

    void enqueue(const Target& target, int index) const {
        const Launch& launch = program_.launches[index];
        if (const auto* rows = std::get_if<RowLaunch>(&launch)) {
            if (launch_usual_pipelines(target, *rows)) return;
            launch_pipelines(target, *rows, static_cast<Step*>(device_steps_.get()) + places_[index]);
        } else if (const auto* product = std::get_if<ProductLaunch>(&launch)) {
            (product->segments[0].format == kFloatOperand ? launch_general_product : launch_product)(
                target, *product);
        } else if (const auto* attention = std::get_if<AttentionLaunch>(&launch)) {
            launch_attention(target, *attention);
        } else {
            launch_delta_rule(target, layers_[places_[index]],
                              static_cast<DeltaLaunch*>(device_layers_.get()) + places_[index]);
        }
    }

    cudaGraphExec_t graph(int rows, int launches) {
        Graph& known = graphs_[{rows, launches}];
        if (!known) {
            known = capture(rows, launches);
            check(cudaGraphUpload(known.get(), executor_.queue.stream), "prepare a pass");
        }
        return known.get();
    }

    Graph capture(int rows, int launches) const {
        const cudaStream_t stream = executor_.queue.stream;
        check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "record a pass");
        cudaGraph_t recorded = nullptr;
        try {
            for (int i = 0; i < launches; i++) enqueue(target(rows), i);
        } catch (...) {
            if (cudaStreamEndCapture(stream, &recorded) == cudaSuccess) cudaGraphDestroy(recorded);
            throw;
        }
        check(cudaStreamEndCapture(stream, &recorded), "record a pass");
        const std::shared_ptr<CUgraph_st> owner(recorded, cudaGraphDestroy);
        cudaGraphExec_t graph;
        check(cudaGraphInstantiate(&graph, recorded), "prepare a pass");
        return {graph, cudaGraphExecDestroy};
    }

    CudaExecutor& executor_;
    const Program& program_;
    Memory batch_, device_steps_, device_layers_;
    std::vector<DeltaLaunch> layers_;
    std::vector<size_t> places_;                   // of each launch, in the steps or the layers
    std::map<std::pair<int, int>, Graph> graphs_;  // by rows and launches
};

std::unique_ptr<Executable> CudaExecutor::load(const Program& program, size_t max_batch_bytes) {
    return std::make_unique<CudaExecutable>(*this, program, max_batch_bytes);
}

}  // namespace

std::shared_ptr<Executor> make_executor(int device) {
    return std::make_shared<CudaExecutor>(device);
}

}  // namespace pydflash::cuda
