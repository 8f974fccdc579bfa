#include "kernels/cuda/pass/host_ops.cuh"

#include <utility>

namespace pydflash::cuda {
namespace {

constexpr int kThreads = 256;

// Kernels reach it by the host's own address.
Memory pinned(size_t bytes) {
    void* memory;
    check(cudaMallocHost(&memory, bytes), "allocate pinned memory");
    return {memory, cudaFreeHost};
}

// A thread block for each row, of which a CUDA graph may launch more than the batch has.
__global__ void copy_batch_rows(const Batch* batch, BatchRow* rows, int* count) {
    const int real = min(static_cast<int>(gridDim.x), batch->rows.size), row = blockIdx.x;
    if (row == 0) *count = real;
    if (row < real) rows[row] = batch->row(row);
}

__global__ void __launch_bounds__(kThreads) copy_values(const Batch* batch, View from, View to) {
    const int row = blockIdx.y, i = blockIdx.x * kThreads + threadIdx.x;
    if (row < batch->rows.size && i < to.width) *to.at(row, i) = *from.at(row, i);
}

}  // namespace

HostOps::HostOps(const Queue& queue, const Program& program) : queue_(queue) {
    size_t widest = 0;
    for (const Launch& launch : program.launches) {
        const auto* op = std::get_if<HostLaunch>(&launch);
        if (!op) continue;
        size_t width = op->out.width;
        for (const View& input : op->inputs) width += input.width;
        widest = std::max(widest, width);
        ops_.push_back({this, op});
    }
    if (ops_.empty()) return;

    row_count_ = pinned(sizeof(int));
    rows_ = pinned(sizeof(BatchRow) * program.max_rows);
    values_ = pinned(sizeof(float) * program.max_rows * widest);
    for (Staged& staged : ops_) {
        float* next = static_cast<float*>(values_.get());
        const auto rows_like = [&](const View& view) {
            return View{std::exchange(next, next + size_t(program.max_rows) * view.width), view.width,
                        view.width};
        };
        for (const View& input : staged.op->inputs) staged.inputs.push_back(rows_like(input));
        staged.out = rows_like(staged.op->out);
    }
}

// A pass that is still running calls this object's functions.
HostOps::~HostOps() {
    if (!ops_.empty()) cudaStreamSynchronize(queue_.stream);
}

void HostOps::launch(const Target& target, int index) const {
    const Staged& staged = ops_[index];
    // Programmatic dependent launch is only for one kernel after another, so these launches go without it.
    Queue in_order = target.queue;
    in_order.arch = 0;
    const auto copy = [&](const View& from, const View& to) {
        in_order.launch(copy_values, dim3(ceil_div(to.width, kThreads), target.rows), kThreads, 0,
                        target.batch, from, to);
    };
    in_order.launch(copy_batch_rows, target.rows, 1, 0, target.batch, static_cast<BatchRow*>(rows_.get()),
                    static_cast<int*>(row_count_.get()));
    for (size_t i = 0; i < staged.inputs.size(); i++) copy(staged.op->inputs[i], staged.inputs[i]);
    check(cudaLaunchHostFunc(in_order.stream, compute, const_cast<Staged*>(&staged)),
          "queue a call of the host");
    copy(staged.out, staged.op->out);
}

void CUDART_CB HostOps::compute(void* pointer) {
    const Staged& staged = *static_cast<const Staged*>(pointer);
    HostOps& owner = *staged.owner;
    const size_t count = *static_cast<const int*>(owner.row_count_.get());
    try {
        staged.op->compute({static_cast<const BatchRow*>(owner.rows_.get()), count}, staged.inputs,
                           staged.out);
    } catch (...) {
        std::fill_n(staged.out.data, count * staged.out.width, NAN);
        owner.error_ = std::current_exception();
    }
}

void HostOps::finish() {
    if (ops_.empty()) return;
    check(cudaStreamSynchronize(queue_.stream), "finish its work");
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

}  // namespace pydflash::cuda
