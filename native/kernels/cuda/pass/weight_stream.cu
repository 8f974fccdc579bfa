// The host decodes into a ring of pinned buffers, a second stream copies each to one of two on the GPU, and
// the executor's stream multiplies. So all three work at once.
#include "kernels/cuda/pass/weight_stream.cuh"

#include "kernels/cuda/pass/byte_gemm.cuh"
#include "kernels/cuda/pass/events.cuh"

namespace pydflash::cuda {
namespace {

class CudaWeightStream final : public WeightStream {
public:
    CudaWeightStream(Executor& executor, int device, const Queue& queue, const Sizes& sizes)
        : device_(device),
          queue_(queue),
          copies_(make_stream()),
          rounded_(executor.allocate(sizes.rounded_bytes())) {
        queue_.carveout = 0;  // The kernels want L1, and no shared memory.
        for (Buffer& buffer : on_host_) buffer = {executor.allocate_pinned(sizes.buffer_bytes), make_event()};
        for (Buffer& buffer : on_device_) buffer = {executor.allocate(sizes.buffer_bytes), make_event()};
    }

    void set_inputs(const View& x, int inputs, int cols) override {
        const OnDevice on(device_);
        inputs_ = inputs;
        const int runs = cols / kRunColumns;
        queue_.launch(round_inputs, ceil_div(inputs * runs, kByteGemmThreads), kByteGemmThreads, 0, x, inputs,
                      runs, static_cast<RoundedInputs*>(rounded_.get()));
    }

    uint32_t* next_buffer() override {
        const Buffer& buffer = on_host_[turns_ % std::size(on_host_)];
        check(cudaEventSynchronize(buffer.read.get()), "copy to the GPU");
        return static_cast<uint32_t*>(buffer.memory.get());
    }

    void multiply(const DecodedRows& rows, float* out, int64_t out_stride) override {
        const OnDevice on(device_);
        const Buffer &from = on_host_[turns_ % std::size(on_host_)],
                     &to = on_device_[turns_ % std::size(on_device_)];
        turns_++;
        follow(copies_.get(), to.read);
        check(
            cudaMemcpyAsync(to.memory.get(), rows.data, rows.bytes(), cudaMemcpyHostToDevice, copies_.get()),
            "copy to the GPU");
        record(from.read, copies_.get());
        follow(queue_.stream, from.read);

        DecodedRows copied = rows;
        copied.data = static_cast<const uint32_t*>(to.memory.get());
        const dim3 grid(ceil_div(inputs_, kByteGemmInputs), ceil_div(rows.rows, kByteGemmRows));
        with_coding(rows, [&]<int kGroups, bool kMinimums>() {
            queue_.launch(byte_gemm<kGroups, kMinimums>, grid, kByteGemmThreads, 0, copied,
                          static_cast<const RoundedInputs*>(rounded_.get()), inputs_, out, out_stride);
        });
        record(to.read, queue_.stream);
    }

private:
    struct Buffer {
        Memory memory;
        Event read;  // after its last reader
    };

    const int device_;
    Queue queue_;
    const std::shared_ptr<CUstream_st> copies_;
    Memory rounded_;
    Buffer on_host_[3], on_device_[2];
    size_t turns_ = 0;
    int inputs_ = 0;
};

}  // namespace

std::unique_ptr<WeightStream> make_weight_stream(Executor& executor, int device, const Queue& queue,
                                                 const WeightStream::Sizes& sizes) {
    const OnDevice on(device);
    return std::make_unique<CudaWeightStream>(executor, device, queue, sizes);
}

}  // namespace pydflash::cuda
