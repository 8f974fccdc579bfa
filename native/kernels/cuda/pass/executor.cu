// A GPU's memory, transfers and stream, and what its programs' kernels take.
#include "kernels/cuda/executor.cuh"

#include <utility>

#include "kernels/any_type.h"
#include "kernels/cuda/pass/attention.cuh"
#include "kernels/cuda/pass/cache_rows.cuh"
#include "kernels/cuda/pass/executable.cuh"
#include "kernels/cuda/pass/matmul.cuh"
#include "kernels/cuda/pass/snapshots.cuh"
#include "kernels/cuda/pass/weight_stream.cuh"
#include "pydflash/error.h"

namespace pydflash::cuda {
namespace {

constexpr size_t kStagingBytes = 4 << 20;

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

}  // namespace

CudaExecutor::CudaExecutor(int device) : device_(device) {
    const OnDevice on(device);
    queue_ = describe_queue(device);
    check(cudaStreamCreateWithFlags(&queue_.stream, cudaStreamNonBlocking), "create a stream");
    own_stream_.reset(queue_.stream, cudaStreamDestroy);
    cudaEvent_t event;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    last_call_.reset(event, cudaEventDestroy);
    staging_.at_least<uint8_t>(kStagingBytes);  // now, since a call that is being captured could not

    program_queue_ = queue_;
    program_queue_.carveout = 100;  // the rings take it all
    // Code for an older GPU keeps to that GPU's shared memory, so it runs here as it would there.
    if (queue_.arch == 75) program_queue_.limit_shared_memory(64 << 10, 64 << 10);
    if (queue_.arch == 86 || queue_.arch == 89) program_queue_.limit_shared_memory(99 << 10, 100 << 10);
}

// It waits for the zeros, since the memory's first user may be on a caller's stream.
Memory CudaExecutor::allocate(size_t bytes) {
    const OnDevice on(device_);
    void* memory;
    const cudaError_t error = cudaMalloc(&memory, std::max<size_t>(bytes, 1));
    if (error == cudaErrorMemoryAllocation) {
        cudaGetLastError();
        throw OutOfMemory("could not allocate " + std::to_string(bytes >> 20) + " MiB on the GPU");
    }
    check(error, "allocate memory");
    const Memory owned(memory, [device = device_](void* p) {
        const OnDevice on(device);
        cudaFree(p);
    });
    check(cudaMemsetAsync(memory, 0, bytes, own_stream_.get()), "clear memory");
    check(cudaStreamSynchronize(own_stream_.get()), "finish its work");
    return owned;
}

Memory CudaExecutor::allocate_pinned(size_t bytes) {
    const OnDevice on(device_);
    void* memory;
    if (cudaMallocHost(&memory, std::max<size_t>(bytes, 1)) != cudaSuccess) {
        cudaGetLastError();
        throw OutOfMemory("could not pin " + std::to_string(bytes >> 20) + " MiB of host memory");
    }
    return {memory, cudaFreeHost};
}

bool CudaExecutor::reads_host_memory(const void* data) const {
    const OnDevice on(device_);
    cudaPointerAttributes attributes;
    check(cudaPointerGetAttributes(&attributes, data), "look at an address");
    return attributes.type == cudaMemoryTypeHost && attributes.devicePointer == data;
}

// Small copies go through pinned memory, so that they do not block. Null for one that cannot.
uint8_t* CudaExecutor::stage(size_t bytes) {
    if (staged_ + bytes > kStagingBytes) {
        if (bytes > kStagingBytes || capturing_) return nullptr;
        wait();
    }
    return staging_.at_least<uint8_t>(kStagingBytes) + std::exchange(staged_, staged_ + GGML_PAD(bytes, 64));
}

void CudaExecutor::upload(void* to, const void* from, size_t bytes) {
    if (!bytes) return;
    const OnDevice on(device_);
    if (uint8_t* staged = stage(bytes)) from = memcpy(staged, from, bytes);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, busy().stream), "copy to the GPU");
}

void CudaExecutor::download(void* to, const void* from, size_t bytes) {
    const OnDevice on(device_);
    if (uint8_t* staged = stage(bytes)) {
        downloads_.push_back({to, staged, bytes});
        to = staged;
    }
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, busy().stream), "copy from the GPU");
}

void CudaExecutor::copy_rows(float* to, const float* from, int width, std::span<const RowCopy> copies) {
    const OnDevice on(device_);
    for (size_t first = 0; first < copies.size(); first += Copies::kMost) {
        const int count = std::min<size_t>(Copies::kMost, copies.size() - first);
        Copies some;
        std::copy_n(copies.begin() + first, count, some.rows);
        program_queue_.launch(copy_rows_kernel, dim3(ceil_div(width, 256), count), 256, 0, to, from, width,
                              some);
    }
}

void CudaExecutor::wait() {
    check(cudaStreamSynchronize(queue_.stream), "finish its work");
    for (const Download& copy : downloads_) memcpy(copy.to, copy.from, copy.bytes);
    downloads_.clear();
    staged_ = 0;
    waited_ = true;
}

void CudaExecutor::begin(void* stream, void* event) {
    on_.emplace(device_);
    const cudaStream_t chosen = stream ? static_cast<cudaStream_t>(stream) : own_stream_.get();
    cudaStreamCaptureStatus status;
    check(cudaStreamIsCapturing(chosen, &status), "use the stream");
    capturing_ = status != cudaStreamCaptureStatusNone;
    queue_.stream = chosen;
    // The scratch may still be in use by the call before this one, on another stream.
    if (!capturing_ && pending_) check(cudaStreamWaitEvent(chosen, last_call_.get()), "order two streams");
    if (event) check(cudaStreamWaitEvent(chosen, static_cast<cudaEvent_t>(event)), "order two streams");
    waited_ = false;
}

void CudaExecutor::end() noexcept {
    if (staged_ && !capturing_) cudaStreamSynchronize(queue_.stream);  // a call that failed midway
    downloads_.clear();
    staged_ = 0;
    if (!capturing_ && (pending_ = !waited_)) cudaEventRecord(last_call_.get(), queue_.stream);
    queue_.stream = own_stream_.get();
    capturing_ = false;
    on_.reset();
}

std::unique_ptr<Snapshots> CudaExecutor::snapshots(size_t usual_bytes, int at_once) {
    return make_snapshots(*this, device_, usual_bytes, at_once);
}

std::function<double()> CudaExecutor::timed(const std::function<void()>& work) {
    return time_work(*this, device_, work);
}

const float* CudaExecutor::fetch(const float* values, size_t count) {
    const OnDevice on(device_);
    float* to = fetched_.at_least<float>(count);
    check(cudaMemcpyAsync(to, values, count * sizeof(float), cudaMemcpyDeviceToHost, queue_.stream),
          "copy from the GPU");
    wait();
    return to;
}

bool CudaExecutor::reads_weights(ggml_type type) const {
    return decodes(type);
}

bool CudaExecutor::keeps_cache(ggml_type type) const {
    return is_cache_type(type);
}

int CudaExecutor::activation_format(const Matrix& matrix, int experts) const {
    return cuda::activation_format(matrix, experts);
}

// A matmul reads whole groups of vectors, and drops the results of those that are not there.
size_t CudaExecutor::activation_bytes(int, int cols, int vectors) const {
    return Activations::group_bytes(cols) * ceil_div(vectors, Activations::kGroup);
}

int CudaExecutor::split_k(const MatmulLaunch& matmul) const {
    return cuda::split_k(program_queue_, matmul);
}

int CudaExecutor::queries_per_task() const {
    return kQueriesPerTask;
}

int CudaExecutor::queries_per_prompt_task() const {
    return kQueriesPerPromptTask;
}

std::unique_ptr<Executable> CudaExecutor::load(const Program& program, size_t max_batch_bytes) {
    return make_executable(*this, device_, program_queue_, program, max_batch_bytes);
}

std::unique_ptr<WeightStream> CudaExecutor::weight_stream(const WeightStream::Sizes& sizes) {
    return make_weight_stream(*this, device_, program_queue_, sizes);
}

// The heads' top-k writes its results straight to the host.
std::span<const Key> CudaExecutor::best(const float* logits, int rows, int vocab, int k) {
    const OnDevice on(device_);
    if (!heads_) reserve(1, kMaxTopK, 0);
    constexpr size_t kMost = kMaxPassRows * kMaxTopK;
    const TopK args{.base = Rows::floats(const_cast<float*>(logits), rows, vocab),
                    .vocab = vocab,
                    .k = k,
                    .nan_ranks_first = true,
                    .ids = {best_ids_.at_least<int32_t>(kMost)},
                    .values = best_values_.at_least<float>(kMost)};
    if (k) top_k(args);
    wait();
    best_.resize(rows * k);
    for (size_t i = 0; i < best_.size(); i++) best_[i] = make_key(args.values[i], args.ids[i]);
    return best_;
}

}  // namespace pydflash::cuda
