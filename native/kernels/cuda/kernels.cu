// The heads' kernels on a GPU: their scratch, and which kernel serves which call. Also the library's entry.
#include <utility>
#include <vector>

#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/executor.cuh"
#include "kernels/cuda/launchers.cuh"

namespace pydflash::cuda {

struct HeadScratch {
    std::vector<Memory> memory;
    size_t bytes = 0;

    float* x;
    uint32_t *operand, *marks;
    RowInfo* info;
    Key* lists;
    ExpSum* sums;
    Rows rough;
    WalkScratch walk;
};

namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif
constexpr int kProbeThreadsWithWgmma = 64;

// Never launched. Its attributes tell which of the compiled architectures runs on a device.
__global__ void __launch_bounds__(kHasWgmma ? kProbeThreadsWithWgmma : 32) probe() {}

constexpr int kScreenList = kShortlist / kScreenParts;

using Scan = int (*)(const Queue&, const Matrix&, Pass);

int padded(int cols) {
    return ceil_div(cols, kColumnPad) * kColumnPad;
}

int list_length(const TopK& args) {
    return std::max(args.k, args.screen.data ? kScreenList : 1);
}

// The scan for `rows` more rows, and how many it takes. None: there is no matrix.
std::pair<Scan, int> choose_scan(const Queue& queue, const Matrix& matrix, int rows, int k) {
    if (!matrix.data) return {nullptr, std::min(rows, kMaxWidth)};
    if (const int width = rows > 32 ? wgmma_width(queue, matrix, rows, k) : 0) return {scan_wgmma, width};
    if (const int width = mma_width(queue, matrix, rows, k)) return {scan_mma, width};
    return {scan_float, std::min(ceil_div(rows, 8) * 8, 32)};
}

Pass start_pass(const HeadScratch& scratch, const TopK& args, int first, int count) {
    const int k = list_length(args);
    return {.args = args,
            .first = first,
            .count = count,
            .width = count,
            .k = k,
            .padded_cols = padded(args.x.cols),
            .x = scratch.x,
            .operand = scratch.operand,
            .info = scratch.info,
            .marks = k > 1 ? scratch.marks : nullptr,
            .lists = scratch.lists,
            .sums = scratch.sums,
            .rough = scratch.rough};
}

template <class T>
T* allocate_in(HeadScratch& scratch, Executor& executor, size_t count) {
    scratch.bytes += count * sizeof(T);
    return static_cast<T*>(scratch.memory.emplace_back(executor.allocate(count * sizeof(T))).get());
}

std::unique_ptr<Executor> make_executor(int device) {
    return std::make_unique<CudaExecutor>(device);
}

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

void CudaExecutor::reserve(int cols, int k, int screened) {
    const size_t floats = static_cast<size_t>(kMaxWidth) * padded(cols), list = std::max(k, kScreenList);
    HeadScratch own{};
    own.x = allocate_in<float>(own, *this, floats);
    own.operand = allocate_in<uint32_t>(own, *this, floats / 2);
    own.info = allocate_in<RowInfo>(own, *this, kMaxWidth);
    own.marks = allocate_in<uint32_t>(own, *this, kMaxWidth * kMaxTopK);
    own.lists = allocate_in<Key>(own, *this, kMaxLists * list);
    own.sums = allocate_in<ExpSum>(own, *this, kMaxLists);
    if (screened) {
        const size_t row = padded(screened) * sizeof(nv_bfloat16);
        uint8_t* rough = allocate_in<uint8_t>(own, *this, kMaxScreenedRows * row);
        own.rough = {rough, GGML_TYPE_BF16, kMaxScreenedRows, screened, 1, row};
    }
    own.walk = {allocate_in<uint8_t>(own, *this, kMaxRows * kMaxTopK),
                allocate_in<unsigned>(own, *this, kMaxRows)};
    heads_ = std::make_shared<HeadScratch>(std::move(own));
}

size_t CudaExecutor::scratch_bytes() const {
    return heads_ ? heads_->bytes : 0;
}

void CudaExecutor::top_k(const TopK& given) {
    const Queue& queue = busy();
    TopK args = given;
    // `prepare` gathers only the common types.
    if (args.lookup.table.data && !has_own_kernels(args.lookup.table.type))
        cuda::gather(queue, std::exchange(args.lookup, {}));
    const Matrix& matrix = args.screen.data ? args.screen : args.head;
    for (int first = 0; first < args.rows();) {
        const int left = args.rows() - first;
        const auto [scan, width] = choose_scan(queue, matrix, left, list_length(args));
        Pass pass = start_pass(*heads_, args, first, std::min(left, width));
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

void CudaExecutor::project(const Matrix& matrix, const Rows& x, float* out) {
    const bool laid_out = x.type == GGML_TYPE_F32 && x.group == 1 && x.cols % 64 == 0 &&
                          (reinterpret_cast<uintptr_t>(x.data) | x.group_stride) % 16 == 0;
    if (laid_out) return cuda::project(busy(), matrix, x, out, false);
    for (int first = 0; first < x.count; first += kMaxWidth) {
        TopK args;
        args.x = x;
        const Pass pass = start_pass(*heads_, args, first, std::min(x.count - first, kMaxWidth));
        prepare(busy(), pass, GGML_TYPE_F32);
        cuda::project(queue_, matrix, pass.prepared(), out + static_cast<size_t>(first) * matrix.rows, false);
    }
}

void CudaExecutor::lattice(const Lattice& args) {
    cuda::lattice(busy(), args, heads_->walk);
}

void CudaExecutor::gather(const Gather& args) {
    cuda::gather(busy(), args);
}

void CudaExecutor::take(const Take& args) {
    cuda::take(busy(), args);
}

void CudaExecutor::activate(const Activation& args) {
    cuda::activate(busy(), args);
}

}  // namespace pydflash::cuda

const pydflash::CudaLibrary* pydflash_cuda_library() {
    using namespace pydflash::cuda;
    static const pydflash::CudaLibrary library{device_count, describe,      has_code_for,
                                               memory,       make_executor, link_trees};
    return &library;
}
