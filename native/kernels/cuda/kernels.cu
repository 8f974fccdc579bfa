// The CUDA kernels as one object: its stream, its scratch, and which kernel serves which call.
#include <optional>
#include <utility>
#include <vector>

#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/device.cuh"
#include "kernels/cuda/launchers.cuh"

namespace pydflash::cuda {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif
constexpr int kProbeThreadsWithWgmma = 64;

// Never launched. Its attributes tell which of the compiled architectures runs on a device.
__global__ void __launch_bounds__(kHasWgmma ? kProbeThreadsWithWgmma : 32) probe() {}

class CudaKernels final : public Kernels {
public:
    explicit CudaKernels(int device) : device_(device) {
        const OnDevice on(device_);
        queue_ = describe_queue(device);
        cudaStream_t stream;
        check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
        own_stream_.reset(stream, cudaStreamDestroy);
        cudaEvent_t event;
        check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
        last_call_.reset(event, cudaEventDestroy);
        uint8_t* pinned;
        check(cudaMallocHost(&pinned, kPinnedBytes), "allocate pinned memory");
        pinned_.reset(pinned, cudaFreeHost);
        queue_.stream = stream;
    }

    void reserve(int cols, int k, int screened) override {
        const size_t floats = static_cast<size_t>(kMaxWidth) * padded(cols), list = std::max(k, kScreenList);
        x_ = scratch<float>(floats);
        operand_ = scratch<uint32_t>(floats / 2);
        info_ = scratch<RowInfo>(kMaxWidth);
        marks_ = scratch<uint32_t>(kMaxWidth * kMaxTopK);
        lists_ = scratch<Key>(kMaxLists * list);
        sums_ = scratch<ExpSum>(kMaxLists);
        const size_t rough_row = padded(screened) * sizeof(nv_bfloat16);
        if (screened)
            rough_ = {scratch<uint8_t>(kMaxScreenedRows * rough_row),
                      GGML_TYPE_BF16,
                      kMaxScreenedRows,
                      screened,
                      1,
                      rough_row};
        walk_ = {scratch<uint8_t>(kMaxRows * kMaxTopK), scratch<unsigned>(kMaxRows)};
        const OnDevice on(device_);
        check(cudaMemsetAsync(walk_.finished, 0, kMaxRows * sizeof(unsigned), queue_.stream), "clear memory");
        wait();
    }

    size_t scratch_bytes() const override { return scratch_bytes_; }

    Memory allocate(size_t bytes) override {
        const OnDevice on(device_);
        void* memory;
        check(cudaMalloc(&memory, bytes), "allocate " + std::to_string(bytes) + " bytes");
        return {memory, [device = device_](void* p) {
                    const OnDevice on(device);
                    cudaFree(p);
                }};
    }

    void begin(void* stream, void* event) override {
        on_.emplace(device_);
        const cudaStream_t chosen = stream ? static_cast<cudaStream_t>(stream) : own_stream_.get();
        cudaStreamCaptureStatus status;
        check(cudaStreamIsCapturing(chosen, &status), "use the stream");
        capturing_ = status != cudaStreamCaptureStatusNone;
        queue_.stream = chosen;
        // The scratch may still be in use by the call before this one, on another stream.
        if (!capturing_ && pending_)
            check(cudaStreamWaitEvent(chosen, last_call_.get()), "order two streams");
        if (event) check(cudaStreamWaitEvent(chosen, static_cast<cudaEvent_t>(event)), "order two streams");
        waited_ = false;
    }

    void end() noexcept override {
        if (pinned_used_ && !capturing_) cudaStreamSynchronize(queue_.stream);  // a call that failed midway
        downloads_.clear();
        pinned_used_ = 0;
        if (!capturing_ && (pending_ = !waited_)) cudaEventRecord(last_call_.get(), queue_.stream);
        queue_.stream = own_stream_.get();
        capturing_ = false;
        on_.reset();
    }

    bool capturing() const override { return capturing_; }

    void upload(void* to, const void* from, size_t bytes) override {
        if (uint8_t* staged = pin(bytes)) from = memcpy(staged, from, bytes);
        check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, busy().stream), "copy to the GPU");
    }

    void download(void* to, const void* from, size_t bytes) override {
        if (uint8_t* staged = pin(bytes)) {
            downloads_.push_back({to, staged, bytes});
            to = staged;
        }
        check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, busy().stream), "copy from the GPU");
    }

    void wait() override {
        check(cudaStreamSynchronize(queue_.stream), "finish its work");
        for (const Download& copy : downloads_) memcpy(copy.to, copy.from, copy.bytes);
        downloads_.clear();
        pinned_used_ = 0;
        waited_ = true;
    }

    void top_k(const TopK& given) override {
        const Queue& queue = busy();
        TopK args = given;
        // `prepare` gathers only the common types.
        if (args.lookup.table.data && !has_own_kernels(args.lookup.table.type))
            cuda::gather(queue, std::exchange(args.lookup, {}));
        const Matrix& matrix = args.screen.data ? args.screen : args.head;
        for (int first = 0; first < args.rows();) {
            const int left = args.rows() - first;
            const auto [scan, width] = choose_scan(matrix, left, list_length(args));
            Pass pass = start_pass(args, first, std::min(left, width));
            pass.width = width;
            const bool tensor_cores = scan == scan_mma || scan == scan_wgmma;
            if (args.x.data) prepare(queue, pass, tensor_cores ? matrix.type : GGML_TYPE_F32);
            pass.parts = scan ? scan(queue, matrix, pass) : scan_logits(queue, pass);
            if (args.projection.data) {
                cuda::project(queue, args.projection, pass.prepared(),
                              args.projected + static_cast<size_t>(first) * args.projection.rows, true);
            }
            if (args.screen.data) pass.parts = rescore(queue, pass);
            merge(queue, pass);
            first += pass.count;
        }
    }

    void project(const Matrix& matrix, const Rows& x, float* out) override {
        const bool laid_out = x.type == GGML_TYPE_F32 && x.group == 1 && x.cols % 64 == 0 &&
                              (reinterpret_cast<uintptr_t>(x.data) | x.group_stride) % 16 == 0;
        if (laid_out) return cuda::project(busy(), matrix, x, out, false);
        for (int first = 0; first < x.count; first += kMaxWidth) {
            TopK args;
            args.x = x;
            const Pass pass = start_pass(args, first, std::min(x.count - first, kMaxWidth));
            prepare(busy(), pass, GGML_TYPE_F32);
            cuda::project(queue_, matrix, pass.prepared(), out + static_cast<size_t>(first) * matrix.rows,
                          false);
        }
    }

    void lattice(const Lattice& args) override { cuda::lattice(busy(), args, walk_); }
    void gather(const Gather& args) override { cuda::gather(busy(), args); }
    void take(const Take& args) override { cuda::take(busy(), args); }
    void activate(const Activation& args) override { cuda::activate(busy(), args); }

private:
    static constexpr size_t kPinnedBytes = 2 << 20;
    static constexpr int kScreenList = kShortlist / kScreenParts;

    struct Download {
        void* to;
        const void* from;
        size_t bytes;
    };

    using Scan = int (*)(const Queue&, const Matrix&, Pass);

    static int padded(int cols) { return ceil_div(cols, kColumnPad) * kColumnPad; }

    static int list_length(const TopK& args) { return std::max(args.k, args.screen.data ? kScreenList : 1); }

    // The scan for `rows` more rows, and how many it takes. None: there is no matrix.
    std::pair<Scan, int> choose_scan(const Matrix& matrix, int rows, int k) const {
        if (!matrix.data) return {nullptr, std::min(rows, kMaxWidth)};
        if (const int width = rows > 32 ? wgmma_width(queue_, matrix, rows, k) : 0)
            return {scan_wgmma, width};
        if (const int width = mma_width(queue_, matrix, rows, k)) return {scan_mma, width};
        return {scan_float, std::min(ceil_div(rows, 8) * 8, 32)};
    }

    Pass start_pass(const TopK& args, int first, int count) const {
        const int k = list_length(args);
        return {.args = args,
                .first = first,
                .count = count,
                .width = count,
                .k = k,
                .padded_cols = padded(args.x.cols),
                .x = x_,
                .operand = operand_,
                .info = info_,
                .marks = k > 1 ? marks_ : nullptr,
                .lists = lists_,
                .sums = sums_,
                .rough = rough_};
    }

    const Queue& busy() {
        waited_ = false;
        return queue_;
    }

    template <class T>
    T* scratch(size_t count) {
        scratch_bytes_ += count * sizeof(T);
        return static_cast<T*>(scratch_.emplace_back(allocate(count * sizeof(T))).get());
    }

    // Small copies go through pinned memory, so that they do not block.
    uint8_t* pin(size_t bytes) {
        if (bytes > kPinnedBytes - pinned_used_) return nullptr;
        return pinned_.get() + std::exchange(pinned_used_, pinned_used_ + (bytes + 63) / 64 * 64);
    }

    const int device_;
    Queue queue_;
    std::optional<OnDevice> on_;
    std::shared_ptr<CUstream_st> own_stream_;
    std::shared_ptr<CUevent_st> last_call_;
    bool capturing_ = false, waited_ = true, pending_ = false;

    std::shared_ptr<uint8_t> pinned_;
    size_t pinned_used_ = 0;
    std::vector<Download> downloads_;

    std::vector<Memory> scratch_;
    size_t scratch_bytes_ = 0;
    float* x_ = nullptr;
    uint32_t *operand_ = nullptr, *marks_ = nullptr;
    RowInfo* info_ = nullptr;
    Key* lists_ = nullptr;
    ExpSum* sums_ = nullptr;
    Rows rough_;
    WalkScratch walk_{};
};

int device_count() {
    int count;
    check(cudaGetDeviceCount(&count), "find a GPU");
    return count;
}

std::string describe(int device) {
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, device), "describe the GPU");
    return std::string(properties.name) + " (sm_" + std::to_string(10 * properties.major + properties.minor) +
           ")";
}

bool has_code_for(int device) {
    const OnDevice on(device);
    cudaFuncAttributes code;
    const bool found = cudaFuncGetAttributes(&code, probe) == cudaSuccess;
    cudaGetLastError();
    return found;
}

void memory(int device, size_t* free, size_t* total) {
    const OnDevice on(device);
    check(cudaMemGetInfo(free, total), "measure its memory");
}

void link_trees(int device, const TreeIndices& args, void* stream) {
    const OnDevice on(device);
    cudaFuncAttributes code;
    check(cudaFuncGetAttributes(&code, probe), "find kernels built for this GPU");
    tree_indices({.stream = static_cast<cudaStream_t>(stream), .arch = code.ptxVersion}, args);
    if (!stream) check(cudaStreamSynchronize(nullptr), "finish its work");
}

}  // namespace

Queue describe_queue(int device) {
    const auto attribute = [&](cudaDeviceAttr which) {
        int value;
        check(cudaDeviceGetAttribute(&value, which, device), "describe the GPU");
        return value;
    };
    cudaFuncAttributes code;
    check(cudaFuncGetAttributes(&code, probe), "find kernels built for this GPU");
    return {.sms = attribute(cudaDevAttrMultiProcessorCount),
            .arch = code.ptxVersion,
            .wgmma = code.maxThreadsPerBlock == kProbeThreadsWithWgmma,
            .shared_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
            .shared_per_sm = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor)};
}

std::unique_ptr<Kernels> make_kernels(int device) {
    return std::make_unique<CudaKernels>(device);
}

}  // namespace pydflash::cuda

const pydflash::CudaLibrary* pydflash_cuda_library() {
    using namespace pydflash::cuda;
    static const pydflash::CudaLibrary library{device_count, describe,      has_code_for, memory,
                                               make_kernels, make_executor, link_trees};
    return &library;
}
