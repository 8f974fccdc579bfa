#include "runtime/call.h"

#include "core/checks.h"

namespace pydflash {

Rows rows_of(const Array& array) {
    if (!array) return {};
    const bool grouped = array.shape.size() == 3;
    const int group = grouped ? array.shape[1] : 1;
    return {array.data,
            array.type,
            static_cast<int>(array.shape[0] * group),
            static_cast<int>(array.shape.back()),
            group,
            static_cast<size_t>(array.strides[0]),
            static_cast<size_t>(grouped ? array.strides[1] : 0)};
}

Ints ints_of(const Array& array) {
    if (!array) return {};
    const int64_t item = ggml_type_size(array.type);
    return {array.data, item == 8, array.shape.size() == 1 ? array.strides[0] / item : 1};
}

Call::Call(Runtime& runtime, const Stream& stream)
    : lock_(runtime.mutex_),
      runtime_(runtime),
      workspace_(runtime.workspace_ ? &*runtime.workspace_ : nullptr),
      stream_(stream) {
    if (!runtime.device.is_cpu()) require_own_gpus(runtime.started_at);
    require<std::runtime_error>(workspace_, "this head is parked; call unpark() first");
    // A shard's exchange cannot wait on the head's private stream, so it gets CUDA's legacy default stream.
    void* const legacy_default = reinterpret_cast<void*>(1);
    try {
        workspace_->gpu().begin(stream.handle || !runtime.shard ? stream.handle : legacy_default,
                                stream.after);
    } catch (...) {
        workspace_->gpu().end();
        throw;
    }
}

Call::~Call() {
    workspace_->gpu().end();
    workspace_->arena.reset();
}

void Call::check_device(std::string_view name, const Array& array) const {
    require(array.gpu == Array::kHost || array.gpu == runtime_.device.cuda, name, " is on cuda:", array.gpu,
            ", but the head is on ", runtime_.device.name);
}

Array Call::stage(std::string_view name, const Array& array, bool read, bool written) {
    if (!array || array.gpu == runtime_.kernel_gpu()) return array;
    check_device(name, array);
    require(!workspace_->gpu().capturing(), name,
            " would have to be copied, which a CUDA graph cannot capture: ",
            "all arrays must be on the GPU, and the path must be fused");
    const Array staged = temporary(array.type, array.shape);
    if (read) copy(staged, array);
    if (read && staged.gpu == Array::kHost) workspace_->gpu().wait();
    if (written) results_.emplace_back(array, staged);
    staged_ = true;
    return staged;
}

Array Call::temporary(ggml_type type, std::vector<int64_t> shape) {
    Array array(nullptr, type, std::move(shape), runtime_.kernel_gpu());
    array.data = workspace_->arena.take(*workspace_->executor, array.bytes());
    return array;
}

Array Call::out_or_temporary(std::string_view name, const Array& array, ggml_type type,
                             std::vector<int64_t> shape) {
    return array ? out(name, array) : temporary(type, std::move(shape));
}

void Call::copy(const Array& to, const Array& from) {
    if (to.size() == 0) return;
    if (!to.is_contiguous() || !from.is_contiguous()) {
        for (int64_t i = 0; i < to.shape[0]; i++) copy(to.at(0, i), from.at(0, i));
    } else if (to.gpu == Array::kHost) {
        workspace_->gpu().download(to.data, from.data, to.bytes());
    } else {
        workspace_->gpu().upload(to.data, from.data, to.bytes());
    }
}

std::optional<std::vector<int64_t>> Call::peek(std::string_view name, const Array& integers) {
    check_device(name, integers);
    std::vector<int64_t> values(integers.size());
    Array host = integers;
    std::vector<uint8_t> downloaded;
    if (integers.gpu != Array::kHost) {
        if (!stream_.check_ids || workspace_->gpu().capturing()) return {};
        downloaded.resize(integers.bytes());
        copy(host = {downloaded.data(), integers.type, integers.shape}, integers);
        workspace_->gpu().wait();
    }
    for (size_t i = 0; i < values.size(); i++) values[i] = ints_of(host)[i];
    return values;
}

void Call::check_range(std::string_view name, const Array& integers, int64_t low, int64_t high) {
    if (!integers) return;
    for (int64_t value : peek(name, integers).value_or(std::vector<int64_t>{}))
        in_range(name, value, low, high);
}

void Call::finish_batch() {
    for (const auto& [to, from] : results_) copy(to, from);
    results_.clear();
    if (staged_ || !stream_.handle) workspace_->gpu().wait();
    staged_ = false;
    workspace_->arena.reset();
}

}  // namespace pydflash
