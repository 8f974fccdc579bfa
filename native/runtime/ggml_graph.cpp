#include "runtime/ggml_graph.h"

#include "core/checks.h"

namespace pydflash {

ggml_backend_ptr start_backend(const Device& device, int n_threads) {
    if (!device.ggml)
        throw std::invalid_argument(concat("ggml cannot run on ", device.name, ": ",
                                           gpu_problem().value_or("ggml does not know it")));
    ggml_backend_ptr backend(ggml_backend_dev_init(device.ggml, nullptr));
    require<std::runtime_error>(backend != nullptr, "could not start ", device.name);
    void* set = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device.ggml),
                                                  "ggml_backend_set_n_threads");
    if (set) reinterpret_cast<ggml_backend_set_n_threads_t>(set)(backend.get(), n_threads);
    return backend;
}

ggml_context_ptr tensor_context(size_t tensors, size_t extra_bytes) {
    return ggml_context_ptr(ggml_init({tensors * ggml_tensor_overhead() + extra_bytes, nullptr, true}));
}

ggml_backend_buffer_ptr allocate_tensors(ggml_context* context, ggml_backend_dev_t device,
                                         std::string_view what) {
    const ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(device);
    ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors_from_buft(context, type));
    if (buffer) return buffer;
    const size_t bytes = ggml_backend_alloc_ctx_tensors_from_buft_size(context, type);
    throw OutOfMemory(
        concat("could not allocate ", bytes >> 20, " MiB for ", what, " on ", ggml_backend_dev_name(device)));
}

Graph::Graph(ggml_backend_t backend, size_t max_nodes)
    : backend_(backend),
      context_(tensor_context(max_nodes, ggml_graph_overhead_custom(max_nodes, false))),
      graph_(ggml_new_graph_custom(context_.get(), max_nodes, false)),
      allocator_(ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend))) {}

ggml_tensor* Graph::input(ggml_type type, int64_t cols, int64_t rows) {
    ggml_tensor* tensor = ggml_new_tensor_2d(*this, type, cols, rows);
    ggml_set_input(tensor);
    return tensor;
}

ggml_tensor* Graph::output(ggml_tensor* tensor) {
    ggml_set_output(tensor);
    if (tensor->view_src) ggml_set_output(tensor->view_src);
    add(tensor);
    return tensor;
}

void Graph::add(ggml_tensor* tensor) {
    ggml_build_forward_expand(graph_, tensor);
}

void Graph::allocate() {
    for (int i = 0; i < ggml_graph_n_nodes(graph_); i++) {
        const ggml_tensor* node = ggml_graph_node(graph_, i);
        if (ggml_backend_supports_op(backend_, node)) continue;
        throw std::invalid_argument(concat("ggml's ", ggml_backend_name(backend_), " backend has no ",
                                           ggml_op_desc(node), " for ", type_name(node->src[0]->type),
                                           " at this shape"));
    }
    require<OutOfMemory>(
        ggml_gallocr_reserve(allocator_.get(), graph_) && ggml_gallocr_alloc_graph(allocator_.get(), graph_),
        "could not allocate a graph's scratch on ", ggml_backend_name(backend_));
}

size_t Graph::bytes() const {
    return ggml_gallocr_get_buffer_size(allocator_.get(), 0);
}

void Graph::set(ggml_tensor* input, const void* from) const {
    // CUDA stages pageable memory before it returns. Other backends promise that only of their blocking copy.
    if (std::string_view(ggml_backend_name(backend_)).starts_with("CUDA")) {
        ggml_backend_tensor_set_async(backend_, input, from, 0, ggml_nbytes(input));
    } else {
        ggml_backend_tensor_set(input, from, 0, ggml_nbytes(input));
    }
}

void Graph::run() const {
    const ggml_status status = ggml_backend_graph_compute_async(backend_, graph_);
    require<std::runtime_error>(status == GGML_STATUS_SUCCESS,
                                "a graph failed: ", ggml_status_to_string(status));
}

void Graph::get(const ggml_tensor* output, void* to) const {
    ggml_backend_tensor_get_async(backend_, output, to, 0, ggml_nbytes(output));
}

void Graph::wait() const {
    ggml_backend_synchronize(backend_);
}

}  // namespace pydflash
