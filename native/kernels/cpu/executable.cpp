// Runs a program on the CPU. Each launch is cut into tasks, which the threads take as they come.
#include <algorithm>

#include "core/threads.h"
#include "kernels/cpu/executor.h"
#include "kernels/cpu/indexer.h"
#include "kernels/functions.h"

namespace pydflash {
namespace {

constexpr int kUsualChunk = 8 * kChunk;  // of a fused kernel that can be cut anywhere
constexpr int kTasksPerThread = 4;       // more even out cores of different speeds, and fewer prefetch better

// Below these sizes, a launch takes less time than handing it to other threads.
constexpr int kValuesWorthSharing = 4096, kProductsWorthSharing = 1 << 16;

size_t vector_bytes(int format, int cols) {
    if (format == kByteActivations) return cols / 32 * sizeof(ByteRun);
    return ggml_row_size(static_cast<ggml_type>(format - kGgmlActivations), cols);
}

// The same layer, with its inputs side by side in the rows that are kept of a round.
RecurrenceLaunch reading_kept(RecurrenceLaunch layer) {
    int width = 0;
    for (View& input : layer.inputs) {
        input.data = layer.kept + width;
        width += input.width;
    }
    for (View& input : layer.inputs) input.row_stride = width;
    return layer;
}

// What a thread needs for the largest task: attention's queries and sums, a padded tile of weights,
// a table's row, a state's row at each depth, or an indexer's queries.
size_t scratch_bytes(const Program& program) {
    size_t bytes = sizeof(float) *
                   std::max(2 * kMaxHostHeadWidth * (kKeyTile + kQueriesPerTask), 4 * 128 * program.max_rows);
    bytes = std::max(bytes, sizeof(float) * kMaxPassRows * kMaxRecurrenceWidth);
    bytes = std::max(bytes, sizeof(float) * IndexerLaunch::kMaxWidth * (kKeyTile + IndexerLaunch::kMaxHeads));
    for (const Launch& launch : program.launches) {
        if (const auto* matmul = std::get_if<MatmulLaunch>(&launch)) {
            for (const Segment& segment : matmul->segments)
                bytes = std::max(bytes, kRowTile * segment.matrix.stride);
        } else if (const auto* rows = std::get_if<ElementwiseLaunch>(&launch)) {
            for (const FusedKernel& fused : rows->kernels) {
                if (const Step& source = fused.steps[0]; source.op == Op::kEmbedding)
                    bytes = std::max(bytes, sizeof(float) * (kMaxVectorWidth + source.embedding.table.cols));
            }
        }
    }
    return bytes;
}

class CpuExecutable final : public Executable {
public:
    CpuExecutable(const Program& program, int n_threads, CpuTraits traits)
        : program_(program), n_threads_(n_threads), traits_(traits) {
        for (int i = 0; i < n_threads; i++) scratch_.push_back(allocate_host(scratch_bytes(program)));
    }

    void run(const Batch& batch, int begin, int end) override {
        for (int i = begin; i < end; i++) {
            // Later launches leave the prompts' rows out.
            const int rows = i < program_.prefill_launches ? batch.rows.size : batch.round_rows;
            std::visit([&](const auto& launch) { run_launch(launch, batch, rows); }, program_.launches[i]);
        }
    }

    void replay(const Batch& batch) override {
        for (const Launch& launch : program_.launches) {
            if (const auto* layer = std::get_if<DeltaLaunch>(&launch))
                walk(layer->reading(layer->kept), batch, batch.walks, /*advance=*/true);
            if (const auto* layer = std::get_if<RecurrenceLaunch>(&launch))
                walk(reading_kept(*layer), batch, batch.walks, /*advance=*/true);
        }
    }

private:
    Worker worker(const Batch& batch, int thread) const {
        return {batch, traits_, static_cast<float*>(scratch_[thread].get())};
    }

    void run_launch(const ElementwiseLaunch& launch, const Batch& batch, int rows) {
        chunks_.clear();
        int values = 0;
        for (const FusedKernel& fused : launch.kernels) {
            const int size = fused.tile ? fused.tile : kUsualChunk;
            for (int first = 0; first < fused.size; first += size)
                chunks_.push_back({&fused, first, std::min(size, fused.size - first)});
            values += fused.size;
        }
        const int threads = int64_t{values} * rows < kValuesWorthSharing ? 1 : n_threads_;
        parallel_ranges(rows * chunks_.size(), threads, [&](int begin, int end, int thread) {
            for (int i = begin; i < end; i++) {
                const auto& [fused, first, count] = chunks_[i % chunks_.size()];
                kernels_.elementwise(worker(batch, thread), fused->steps.data(), fused->steps.size(),
                                     i / chunks_.size(), first, count);
            }
        });
    }

    void run_launch(const MatmulLaunch& launch, const Batch& batch, int rows) {
        if (launch.fetch) fetch_experts(launch, rows, /*for_prompt=*/rows > batch.round_rows);
        int64_t products = 0;
        for (const Segment& segment : launch.segments)
            products += int64_t{segment.out.width} * segment.matrix.cols * rows * launch.used;
        const int threads = products < kProductsWorthSharing ? 1 : n_threads_;
        list_matmul_tasks(launch, rows, threads);
        parallel_for(tasks_.size(), threads, [&](int i, int thread) {
            kernels_.matmul(tasks_[i], traits_, worker(batch, thread).scratch);
        });
    }

    void run_launch(const AttentionLaunch& launch, const Batch& batch, int rows) {
        const auto& tasks = batch.tasks[launch.mask];
        parallel_for(tasks.size * launch.key_heads, n_threads_, [&](int i, int thread) {
            const AttentionTask& task = batch[tasks][i / launch.key_heads];
            if (task.first_query < rows * launch.group)
                kernels_.attention(worker(batch, thread), launch, task, i % launch.key_heads);
        });
    }

    void run_launch(const IndexerLaunch& indexer, const Batch& batch, int rows) {
        for (int first = 0; first < rows; first += IndexerLaunch::kRowsAtOnce) {
            const int count = std::min(rows - first, IndexerLaunch::kRowsAtOnce);
            const int parts = (n_threads_ * kTasksPerThread - 1) / count + 1;
            parallel_for(count * parts, n_threads_, [&](int i, int thread) {
                const int row = first + i / parts, part = i % parts;
                const int64_t blocks = indexer.blocks(batch.row(row).position);
                if (blocks > indexer.top)
                    kernels_.score_blocks(worker(batch, thread), indexer, row, blocks * part / parts,
                                          blocks * (part + 1) / parts);
            });
            parallel_for(count * indexer.choices(), n_threads_, [&](int i) {
                choose_cells(batch, indexer, first + i / indexer.choices(), i % indexer.choices());
            });
        }
    }

    // The heads of a group share the widening of its keys, so they are parted only to give each thread a
    // task.
    void run_launch(const SparseAttentionLaunch& launch, const Batch& batch, int rows) {
        const int groups = rows * launch.key_heads;
        const int heads =
            std::clamp(groups * launch.group / n_threads_, 1, std::min(launch.group, kQueriesPerTask));
        const int parts = (launch.group - 1) / heads + 1;
        parallel_for(groups * parts, n_threads_, [&](int i, int thread) {
            const int key_head = i / parts % launch.key_heads, first = i % parts * heads;
            kernels_.sparse_attention(worker(batch, thread), launch, i / parts / launch.key_heads,
                                      key_head * launch.group + first, std::min(heads, launch.group - first));
        });
    }

    void run_launch(const DeltaLaunch& layer, const Batch& batch, int) {
        const DeltaLaunch kept = layer.reading(layer.kept);
        parallel_for(batch.round_rows, n_threads_, [&](int row) {
            std::copy_n(layer.mixed.at(row, 0), layer.channels(), kept.mixed.at(row, 0));
            for (int head = 0; head < layer.heads; head++) {
                *kept.log_decay.at(row, head) = *layer.log_decay.at(row, head);
                *kept.beta.at(row, head) = *layer.beta.at(row, head);
            }
        });
        walk(layer, batch, batch.walks, /*advance=*/false);
        walk(layer, batch, batch.prompt_walks, /*advance=*/true);
    }

    void walk(const DeltaLaunch& layer, const Batch& batch, Batch::List<Walk> list, bool advance) const {
        const Walk* walks = batch[list];
        parallel_for(list.size * layer.heads, n_threads_, [&](int i, int thread) {
            kernels_.delta_rule(worker(batch, thread), layer, walks[i / layer.heads], i % layer.heads,
                                advance);
        });
        if (!advance) return;
        parallel_ranges(list.size * layer.channels(), n_threads_, [&](int first, int end, int) {
            for (int i = first; i < end; i++)
                advance_conv_state(layer, batch, walks[i / layer.channels()], i % layer.channels());
        });
    }

    void run_launch(const RecurrenceLaunch& layer, const Batch& batch, int) {
        const RecurrenceLaunch kept = reading_kept(layer);
        for (size_t i = 0; i < layer.inputs.size(); i++) {
            for (int row = 0; row < batch.round_rows; row++)
                std::copy_n(layer.inputs[i].at(row, 0), layer.inputs[i].width, kept.inputs[i].at(row, 0));
        }
        walk(layer, batch, batch.walks, /*advance=*/false);
        walk(layer, batch, batch.prompt_walks, /*advance=*/true);
    }

    void walk(const RecurrenceLaunch& layer, const Batch& batch, Batch::List<Walk> list, bool advance) const {
        if (!list.size) return;
        parallel_ranges(layer.rows(), n_threads_, [&](int first, int end, int thread) {
            for (const Walk& walk : std::span(batch[list], list.size))
                kernels_.recurrence(worker(batch, thread), layer, walk, first, end, advance);
        });
    }

    void run_launch(const HostLaunch& op, const Batch& batch, int rows) {
        op.compute(std::span(batch[batch.rows], rows), op.inputs, op.out);
    }

    // A task is some rows of one matrix or expert, with all the inputs that go to it.
    void list_matmul_tasks(const MatmulLaunch& launch, int batch_rows, int threads) {
        const int vectors = batch_rows * launch.used;
        by_expert_.clear();
        tasks_.clear();
        for (int i = 0; i < vectors; i++) {
            const int expert =
                launch.experts ? as_index(*launch.ids.at(i / launch.used, i % launch.used), launch.experts)
                               : 0;
            by_expert_.emplace_back(launch.places ? launch.places[expert] : expert, i);
        }
        if (launch.experts) std::ranges::sort(by_expert_);
        inputs_.resize(launch.segments.size() * vectors), outputs_.resize(inputs_.size());

        int all_rows = 0, place = 0;
        for (const Segment& segment : launch.segments) all_rows += segment.out.width * launch.used;
        const int share = (all_rows - 1) / (threads * kTasksPerThread) + 1;
        for (const Segment& segment : launch.segments) {
            Matrix matrix = segment.matrix;
            const int rows = segment.out.width, cols = matrix.cols;
            for (int begin = 0, end = 0; begin < vectors; begin = end) {
                for (; end < vectors && by_expert_[end].first == by_expert_[begin].first; end++, place++) {
                    const int vector = by_expert_[end].second, row = vector / launch.used,
                              slot = vector % launch.used;
                    outputs_[place] = segment.out.at(row, slot * rows);
                    if (segment.format == kFloatActivations) {
                        inputs_[place] = segment.x.at(row, launch.input_per_expert ? slot * cols : 0);
                    } else {
                        inputs_[place] =
                            static_cast<const uint8_t*>(segment.activations) +
                            (launch.input_per_expert ? vector : row) * vector_bytes(segment.format, cols);
                    }
                }
                matrix.data = segment.resident().row(int64_t{by_expert_[begin].first} * rows);
                // Many inputs make even a short task long. Two or more are multiplied by pairs of tiles.
                const int count = end - begin, step = count == 1 ? kRowTile : 2 * kRowTile;
                const int most = count >= kManyInputs ? 4 * kRowTile : GGML_PAD(share, step);
                for (int first = 0; first < rows; first += most) {
                    tasks_.push_back({matrix, first, std::min(rows, first + most), segment.format, count,
                                      &inputs_[place - count], &outputs_[place - count]});
                }
            }
        }
    }

    // The values first..first + count of a fused kernel, in any row.
    struct Chunk {
        const FusedKernel* fused;
        int first, count;
    };

    const Program& program_;
    const int n_threads_;
    const CpuTraits traits_;
    const IsaKernels& kernels_ = best_kernels();
    std::vector<Memory> scratch_;  // for each thread

    // The lists of the present launch.
    std::vector<Chunk> chunks_;
    std::vector<std::pair<int, int>> by_expert_;
    std::vector<const void*> inputs_;
    std::vector<float*> outputs_;
    std::vector<MatmulTask> tasks_;
};

}  // namespace

size_t CpuExecutor::activation_bytes(int format, int cols, int vectors) const {
    return vector_bytes(format, cols) * vectors;
}

std::unique_ptr<Executable> CpuExecutor::load(const Program& program, size_t) {
    return std::make_unique<CpuExecutable>(program, n_threads_, traits_);
}

}  // namespace pydflash
