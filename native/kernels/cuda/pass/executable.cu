// A program on a GPU. A round is one copy of its batch and one CUDA graph. A pass with prompts takes longer
// than its launches do, so it is launched kernel by kernel. In both, kernels overlap by PDL.
#include "kernels/cuda/pass/executable.cuh"

#include <bit>
#include <map>
#include <utility>

#include "kernels/cuda/device.cuh"
#include "kernels/cuda/pass/attention.cuh"
#include "kernels/cuda/pass/host_ops.cuh"
#include "kernels/cuda/pass/matmul.cuh"
#include "kernels/cuda/pass/recurrence.cuh"
#include "kernels/cuda/pass/sparse_attention.cuh"

namespace pydflash::cuda {
namespace {

// More slots than this share the blocks of a round's recurrences.
constexpr int kMaxWalksAtOnce = 8;

// Graphs are made for a few numbers of rows, which are the widths of the matmul's tiles.
int padded_rows(int rows) {
    return rows <= 64 ? std::bit_ceil<unsigned>(rows) : GGML_PAD(rows, 64);
}

template <class T>
Memory on_device(Executor& executor, const std::vector<T>& items) {
    Memory memory = executor.allocate(items.size() * sizeof(T));
    executor.upload(memory.get(), items.data(), items.size() * sizeof(T));
    return memory;
}

// A launch as a pass of more than kMaxPassRows rows runs it, where matmuls leave no partial sums.
Launch with_whole_sums(Launch launch) {
    if (auto* rows = std::get_if<ElementwiseLaunch>(&launch)) {
        for (FusedKernel& fused : rows->kernels) {
            for (Step& step : fused.steps) step.x.parts = step.y.parts = 1;
        }
    } else if (auto* product = std::get_if<MatmulLaunch>(&launch)) {
        for (Segment& segment : product->segments) segment.out.parts = 1;
    }
    return launch;
}

// The fused kernels for the rows whose attention has merged its partitions itself.
ElementwiseLaunch with_merged_partitions(ElementwiseLaunch launch) {
    for (FusedKernel& fused : launch.kernels) {
        Step& source = fused.steps[0];
        if (source.op != Op::kMergePartitions) continue;
        const View merged{source.merge.merged, source.merge.merged_stride, fused.size};
        source = {.op = Op::kLoad, .x = merged};
    }
    return launch;
}

// A program's launches, with the copies on the device that some of their kernels read.
class Launches {
public:
    Launches(Executor& executor, const HostOps& host_ops, const std::vector<Launch>& launches)
        : host_ops_(host_ops) {
        size_t host_launches = 0;
        std::vector<Step> steps;
        std::vector<DeltaLaunch> layers;
        std::vector<RecurrentLayer> recurrences;
        const auto add_steps = [&](const ElementwiseLaunch& rows) {
            const size_t first = steps.size();
            for (const FusedKernel& fused : rows.kernels)
                steps.insert(steps.end(), fused.steps.begin(), fused.steps.end());
            return first;
        };
        const auto merges = [](const FusedKernel& fused) {
            return fused.steps[0].op == Op::kMergePartitions;
        };
        for (const Launch& launch : launches) {
            Entry& entry = entries_.emplace_back(Entry{launch});
            if (const auto* layer = std::get_if<DeltaLaunch>(&launch)) {
                entry.place = layers.size();
                layers.push_back(*layer);
            } else if (const auto* recurrence = std::get_if<RecurrenceLaunch>(&launch)) {
                entry.place = recurrences.size();
                recurrences.push_back(RecurrentLayer::of(*recurrence));
            } else if (std::holds_alternative<HostLaunch>(launch)) {
                entry.place = host_launches++;
            } else if (const auto* rows = std::get_if<ElementwiseLaunch>(&launch)) {
                entry.place = add_steps(*rows);
                if (std::ranges::any_of(rows->kernels, merges)) entry.merged = with_merged_partitions(*rows);
                entry.merged_place = add_steps(entry.merged);
            }
        }
        steps_ = on_device(executor, steps);
        layers_ = on_device(executor, layers);
        recurrences_ = on_device(executor, recurrences);
    }

    // `walks` is the number of slots in the round, if there is one.
    void enqueue(const Target& target, Matmuls& matmuls, int walks, int begin, int end) const {
        for (const Entry& entry : std::span(entries_).subspan(begin, end - begin)) {
            if (const auto* rows = std::get_if<ElementwiseLaunch>(&entry.launch)) {
                enqueue_rows(target, *rows, entry);
            } else if (const auto* product = std::get_if<MatmulLaunch>(&entry.launch)) {
                matmuls.launch(target, *product);
            } else if (const auto* attention = std::get_if<AttentionLaunch>(&entry.launch)) {
                Target split = target;
                split.rows = split_rows(target);
                if (split.rows > 0) launch_attention(split, *attention);
                if (split.rows < target.rows) launch_prompt_attention(target, *attention);
            } else if (const auto* indexer = std::get_if<IndexerLaunch>(&entry.launch)) {
                launch_indexer(target, *indexer);
            } else if (const auto* sparse = std::get_if<SparseAttentionLaunch>(&entry.launch)) {
                launch_sparse_attention(target, *sparse);
            } else if (std::holds_alternative<HostLaunch>(entry.launch)) {
                host_ops_.launch(target, entry.place);
            } else if (const auto* recurrence = std::get_if<RecurrenceLaunch>(&entry.launch)) {
                launch_recurrence(target, RecurrentLayer::of(*recurrence),
                                  static_cast<RecurrentLayer*>(recurrences_.get()) + entry.place, walks);
            } else {
                const DeltaLaunch& layer = std::get<DeltaLaunch>(entry.launch);
                if (walks)
                    launch_delta_rule(target, layer, static_cast<DeltaLaunch*>(layers_.get()) + entry.place,
                                      walks);
                if (target.prompts) launch_prompt_delta_rule(target, layer);
            }
        }
        matmuls.finish(target.queue);
    }

private:
    struct Entry {
        Launch launch;
        size_t place = 0;          // in the steps, the layers, the recurrences or the host's ops
        ElementwiseLaunch merged;  // if the launch merges partitions
        size_t merged_place = 0;
    };

    static int split_rows(const Target& target) {
        return target.prompts ? target.prompts->split_rows : target.rows;
    }

    void enqueue_rows(const Target& target, const ElementwiseLaunch& launch, const Entry& entry) const {
        const auto enqueue = [&](const ElementwiseLaunch& kernels, size_t place, int first_row, int end_row) {
            if (first_row == end_row) return;
            Target some = target;
            some.first_row = first_row;
            some.rows = end_row - first_row;
            if (!launch_fast_elementwise(some, kernels))
                launch_elementwise(some, kernels, static_cast<Step*>(steps_.get()) + place);
        };
        const int border = entry.merged.kernels.empty() ? target.rows : split_rows(target);
        enqueue(launch, entry.place, 0, border);
        enqueue(entry.merged, entry.merged_place, border, target.rows);
    }

    const HostOps& host_ops_;
    std::vector<Entry> entries_;
    Memory steps_, layers_, recurrences_;
};

// Copies large batches to the device without waiting for the pass before, from two pinned buffers in turn.
class BatchUploader {
public:
    explicit BatchUploader(size_t most_bytes) {
        for (Buffer& buffer : buffers_) {
            void* memory;
            check(cudaMallocHost(&memory, most_bytes), "allocate pinned memory");
            buffer.memory.reset(memory, cudaFreeHost);
            cudaEvent_t event;
            check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
            buffer.copied.reset(event, cudaEventDestroy);
        }
    }

    void upload(void* to, const Batch& batch, cudaStream_t stream) {
        std::swap(buffers_[0], buffers_[1]);
        const Buffer& buffer = buffers_[0];
        check(cudaEventSynchronize(buffer.copied.get()), "finish its work");
        memcpy(buffer.memory.get(), &batch, batch.bytes);
        check(cudaMemcpyAsync(to, buffer.memory.get(), batch.bytes, cudaMemcpyHostToDevice, stream),
              "copy to the GPU");
        check(cudaEventRecord(buffer.copied.get(), stream), "record an event");
    }

private:
    struct Buffer {
        Memory memory;
        std::shared_ptr<CUevent_st> copied;
    } buffers_[2];
};

class CudaExecutable final : public Executable {
public:
    CudaExecutable(Executor& executor, int device, const Queue& queue, const Program& program,
                   size_t max_batch_bytes)
        : executor_(executor),
          device_(device),
          queue_(queue),
          program_(program),
          batch_(executor.allocate(max_batch_bytes)),
          uploader_(max_batch_bytes),
          matmuls_(executor, queue, program),
          host_ops_(queue, program),
          narrow_(executor, host_ops_, program.launches),
          wide_(executor, host_ops_, wide_launches(program)) {
        for (const Launch& launch : program.launches) {
            if (const auto* layer = std::get_if<DeltaLaunch>(&launch))
                replayed_.push_back(layer->reading(layer->kept));
            if (const auto* recurrence = std::get_if<RecurrenceLaunch>(&launch))
                replayed_recurrences_.push_back(RecurrentLayer::of(*recurrence).reading_kept());
        }
        device_replayed_ = on_device(executor, replayed_);
        device_recurrences_ = on_device(executor, replayed_recurrences_);

        // A capture takes as long as several passes, which the first request would otherwise pay for.
        for (int rows = 1; rows <= padded_rows(program.round_rows) && !program.has_host_matmuls;
             rows = padded_rows(rows + 1))
            graph(rows, 1, 0, program.launches.size());
    }

    void run(const Batch& batch, int begin, int end) override {
        const OnDevice on(device_);
        if (batch.round_rows == batch.rows.size) {
            if (begin == 0) executor_.upload(batch_.get(), &batch, batch.bytes);
            check(cudaGraphLaunch(graph(padded_rows(batch.rows.size), batch.walks.size, begin, end),
                                  queue_.stream),
                  "launch a pass");
        } else {
            if (begin == 0) uploader_.upload(batch_.get(), batch, queue_.stream);
            const Launches& launches = batch.rows.size > kMaxPassRows ? wide_ : narrow_;
            const int border = std::clamp(program_.prefill_launches, begin, end);
            launches.enqueue(target(batch.rows.size, &batch), matmuls_, batch.walks.size, begin, border);
            launches.enqueue(target(batch.round_rows), matmuls_, batch.walks.size, border, end);
        }
        host_ops_.finish();
    }

    void replay(const Batch& batch) override {
        const OnDevice on(device_);
        executor_.upload(batch_.get(), &batch, batch.bytes);
        if (!replayed_.empty())
            launch_replay(target(batch.walks.size), replayed_[0],
                          static_cast<DeltaLaunch*>(device_replayed_.get()), replayed_.size());
        if (!replayed_recurrences_.empty())
            launch_recurrence_replay(target(batch.walks.size), replayed_recurrences_,
                                     static_cast<RecurrentLayer*>(device_recurrences_.get()));
    }

private:
    using Graph = std::shared_ptr<CUgraphExec_st>;

    static std::vector<Launch> wide_launches(const Program& program) {
        std::vector<Launch> launches;
        if (program.max_rows > kMaxPassRows)
            std::ranges::transform(program.launches, std::back_inserter(launches), with_whole_sums);
        return launches;
    }

    Target target(int rows, const Batch* prompts = nullptr) const {
        return {queue_, static_cast<const Batch*>(batch_.get()), rows, prompts};
    }

    cudaGraphExec_t graph(int rows, int walks, int begin, int end) {
        walks = program_.recurrent && walks > 1 ? std::min(rows, kMaxWalksAtOnce) : 1;
        Graph& known = graphs_[{rows, walks, begin}];
        if (!known) {
            known = capture(rows, walks, begin, end);
            check(cudaGraphUpload(known.get(), queue_.stream), "prepare a pass");
        }
        return known.get();
    }

    Graph capture(int rows, int walks, int begin, int end) {
        check(cudaStreamBeginCapture(queue_.stream, cudaStreamCaptureModeRelaxed), "record a pass");
        cudaGraph_t recorded = nullptr;
        try {
            narrow_.enqueue(target(rows), matmuls_, walks, begin, end);
        } catch (...) {
            if (cudaStreamEndCapture(queue_.stream, &recorded) == cudaSuccess) cudaGraphDestroy(recorded);
            throw;
        }
        check(cudaStreamEndCapture(queue_.stream, &recorded), "record a pass");
        const std::shared_ptr<CUgraph_st> owner(recorded, cudaGraphDestroy);
        cudaGraphExec_t graph;
        check(cudaGraphInstantiate(&graph, recorded), "prepare a pass");
        return {graph, cudaGraphExecDestroy};
    }

    Executor& executor_;
    const int device_;
    const Queue& queue_;
    const Program& program_;
    Memory batch_;
    BatchUploader uploader_;
    Matmuls matmuls_;
    HostOps host_ops_;
    Launches narrow_, wide_;

    // The recurrent layers, reading their kept inputs, and their copies on the device.
    std::vector<DeltaLaunch> replayed_;
    std::vector<RecurrentLayer> replayed_recurrences_;
    Memory device_replayed_, device_recurrences_;

    std::map<std::tuple<int, int, int>, Graph> graphs_;  // by rows, walks and the first launch
};

}  // namespace

std::unique_ptr<Executable> make_executable(Executor& executor, int device, const Queue& queue,
                                            const Program& program, size_t max_batch_bytes) {
    const OnDevice on(device);
    return std::make_unique<CudaExecutable>(executor, device, queue, program, max_batch_bytes);
}

}  // namespace pydflash::cuda
