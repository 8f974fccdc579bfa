#include "runtime/runtime.h"

#include "core/checks.h"
#include "core/threads.h"
#include "kernels/cpu/rows.h"
#include "runtime/backends.h"
#include "runtime/copy_now.h"
#include "runtime/ggml_executor.h"
#include "runtime/ggml_graph.h"

namespace pydflash {
namespace {

bool takes_fused_path(const Device& device, Placement::Path path) {
    require(device.fused || path != Placement::kFused, "there is no fused path on ", device.name);
    return device.fused && (path == Placement::kFused || (path == Placement::kAuto && kernels_enabled()));
}

Matrix as_matrix(const Array& array) {
    const int cols = static_cast<int>(array.shape[1]);
    return {array.data,  array.type, static_cast<int>(array.shape[0]), cols, ggml_row_size(array.type, cols),
            array.tensor};
}

}  // namespace

void* Arena::take(Executor& executor, size_t bytes) {
    bytes = (std::max<size_t>(bytes, 1) + 255) / 256 * 256;
    while (chunk_ < chunks_.size() && used_ + bytes > chunks_[chunk_].second) {
        chunk_++;
        used_ = 0;
    }
    if (chunk_ == chunks_.size()) {
        const size_t size = std::max(bytes, this->bytes());  // at least doubles the arena
        chunks_.emplace_back(executor.allocate(size), size);
    }
    used_ += bytes;
    return static_cast<uint8_t*>(chunks_[chunk_].first.get()) + used_ - bytes;
}

size_t Arena::bytes() const {
    size_t total = 0;
    for (const auto& [memory, size] : chunks_) total += size;
    return total;
}

Runtime::Runtime(const Placement& placement)
    : device(find_device(placement.device)),
      fused(takes_fused_path(device, placement.path)),
      n_threads(thread_count(placement.n_threads)),
      shard(placement.shard),
      workspace_(start()) {
    require(!shard || (shard->start >= 0 && shard->start <= shard->stop && shard->exchange),
            "a shard needs 0 <= start <= stop, and an exchange");
}

Runtime::Workspace Runtime::start() const {
    if (!device.is_cpu()) require_own_gpus(started_at);
    if (fused && device.cuda >= 0) return {cuda_library().executor(device.cuda)};
    if (fused) return {std::make_unique<CpuExecutor>(n_threads, cpu_traits())};
    return {ggml_executor(device, n_threads, cpu_traits()),
            device.cuda >= 0 ? cuda_library().executor(device.cuda) : nullptr};
}

const Matrix* Runtime::add_matrix(std::string_view name, const Array& array, std::optional<ggml_type> type) {
    expect_contiguous(array, name, Elements::kWeights, {kAny, kAny});
    require(array.shape[1] > 0, name, " has rows without elements");
    const ggml_type wanted = type.value_or(array.type);
    if (array.size() == 0)
        return &weights_.emplace_back(Matrix{nullptr, wanted, 0, as_matrix(array).cols}, false, nullptr, true)
                    .matrix;

    // The caller's memory is used in place if the kernels can read it as it is, and it will stay unchanged.
    const bool aligned =
        !ggml_is_quantized(wanted) || device.is_cpu() || reinterpret_cast<uintptr_t>(array.data) % 16 == 0;
    const bool readable_in_place =
        fused ? array.gpu == kernel_gpu() && aligned
              : array.tensor && array.tensor->ne[1] == array.shape[0] && array.gpu == device.cuda;
    if (readable_in_place && array.owner && !array.transient && array.type == wanted) {
        return &weights_.emplace_back(as_matrix(array), !fused, array.owner, true).matrix;
    }
    Array host = to_host(name, array);
    if (host.type != wanted) host = convert(host, wanted);
    host.tensor = nullptr;
    return add({as_matrix(host), !fused, host.transient ? nullptr : host.owner});
}

const Matrix* Runtime::add_vector(std::string_view name, const Array& array, int64_t size) {
    expect(array, name, Elements::kFloats, {size});
    const Array host = to_host(name, array);
    const Array floats = convert({host.data, host.type, {1, size}}, GGML_TYPE_F32);
    return add({as_matrix(floats), false, floats.owner});
}

const Matrix* Runtime::add_bytes(Matrix host, Memory memory) {
    return add({host, false, memory});
}

const Matrix* Runtime::add(Weight on_host) {
    return &weights_.emplace_back(uploaded(on_host, *workspace_->executor)).matrix;
}

Array Runtime::to_host(std::string_view name, const Array& array) {
    if (array.gpu == Array::kHost) return array;
    require(array.gpu == device.cuda, name, " is on cuda:", array.gpu, ", but the head is on ", device.name);
    require(array.is_contiguous(), name, " must be contiguous");
    const Memory memory = allocate_host(array.bytes());
    copy_now(workspace_->gpu(), [&] { workspace_->gpu().download(memory.get(), array.data, array.bytes()); });
    Array host(memory.get(), array.type, array.shape);
    host.owner = memory;
    return host;
}

Runtime::Weight Runtime::uploaded(Weight weight, Executor& executor) const {
    Matrix& matrix = weight.matrix;
    const void* from = matrix.data;
    const auto source = weight.memory;
    if (weight.for_ggml) {
        auto storage = std::make_shared<std::pair<ggml_context_ptr, ggml_backend_buffer_ptr>>(
            tensor_context(1), nullptr);
        matrix.tensor = ggml_new_tensor_2d(storage->first.get(), matrix.type, matrix.cols, matrix.rows);
        storage->second = allocate_tensors(storage->first.get(), device.ggml, "a head's weights");
        ggml_backend_buffer_set_usage(storage->second.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        ggml_backend_tensor_set(matrix.tensor, from, 0, weight.bytes());
        matrix.data = matrix.tensor->data;
        weight.memory = storage;
    } else if (kernel_gpu() != Array::kHost || !source) {
        const Memory memory = executor.allocate(weight.bytes());
        copy_now(executor, [&] { executor.upload(memory.get(), from, weight.bytes()); });
        matrix.data = memory.get();
        weight.memory = memory;
    }
    return weight;
}

Runtime::Weight Runtime::downloaded(Weight weight) const {
    if (!weight.for_ggml && kernel_gpu() == Array::kHost) return weight;
    const Memory memory = allocate_host(weight.bytes());
    if (weight.for_ggml) {
        ggml_backend_tensor_get(weight.matrix.tensor, memory.get(), 0, weight.bytes());
    } else {
        copy_now(workspace_->gpu(),
                 [&] { workspace_->gpu().download(memory.get(), weight.matrix.data, weight.bytes()); });
    }
    weight.matrix.data = memory.get();
    weight.matrix.tensor = nullptr;
    weight.memory = memory;
    return weight;
}

void Runtime::reserve(int cols, int k, size_t bytes) {
    max_cols_ = cols;
    max_k_ = k;
    temporary_bytes_ = bytes + (64 << 10);  // with room for alignment
    reserve(*workspace_);
}

void Runtime::reserve(Workspace& workspace) const {
    workspace.executor->reserve(max_cols_, max_k_, screened_tokens);
    workspace.arena.take(*workspace.executor, temporary_bytes_);
    workspace.arena.reset();
}

size_t Runtime::weight_bytes() const {
    const std::lock_guard lock(mutex_);
    size_t total = 0;
    for (const auto& weight : weights_) total += weight.borrowed || !workspace_ ? 0 : weight.bytes();
    return total;
}

size_t Runtime::scratch_bytes() const {
    const std::lock_guard lock(mutex_);
    return workspace_ ? workspace_->executor->scratch_bytes() + workspace_->arena.bytes() : 0;
}

size_t Runtime::cached_graphs() const {
    const std::lock_guard lock(mutex_);
    return workspace_ ? workspace_->executor->cached_graphs() : 0;
}

uint64_t Runtime::generation() const {
    const std::lock_guard lock(mutex_);
    return generation_;
}

bool Runtime::parked() const {
    const std::lock_guard lock(mutex_);
    return !workspace_;
}

void Runtime::invalidate() {
    const std::lock_guard lock(mutex_);
    if (workspace_) {
        Workspace fresh = start();
        reserve(fresh);
        workspace_ = std::move(fresh);
    }
    generation_++;
}

// park() and unpark() change nothing until all that can fail has succeeded.
void Runtime::park() {
    const std::lock_guard lock(mutex_);
    if (!workspace_) return;
    if (!device.is_cpu()) require_own_gpus(started_at);
    std::vector<Weight> moved;
    for (const auto& weight : weights_) moved.push_back(weight.borrowed ? weight : downloaded(weight));
    workspace_.reset();
    std::ranges::move(moved, weights_.begin());
    generation_++;
}

void Runtime::unpark() {
    const std::lock_guard lock(mutex_);
    if (workspace_) return;
    Workspace fresh = start();
    reserve(fresh);
    std::vector<Weight> moved;
    for (const auto& weight : weights_)
        moved.push_back(weight.borrowed ? weight : uploaded(weight, *fresh.executor));
    std::ranges::move(moved, weights_.begin());
    workspace_ = std::move(fresh);
    generation_++;
}

}  // namespace pydflash
