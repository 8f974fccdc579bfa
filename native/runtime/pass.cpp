#include "runtime/pass.h"

#include <utility>

#include "core/checks.h"
#include "kernels/cpu/executor.h"
#include "kernels/cpu/rows.h"
#include "runtime/backends.h"
#include "runtime/partitions.h"

namespace pydflash {
namespace {

// The positions that a row sees. `end` is the position after its sequence's deepest row, and
// `own_end` is RowInput::visible_end.
BatchRow::Visible visible_from(int position, const Mask& mask, int oldest, int end, int own_end) {
    const int reach = mask.chunked ? position % mask.window : mask.window - 1;
    const int first = std::max(oldest, position - reach);
    const int last = own_end       ? own_end - 1
                     : mask.causal ? position
                                   : position + std::min(reach, end - 1 - position);
    return {first, last + 1, partition_of(first), partition_of(last) + 1};
}

}  // namespace

std::shared_ptr<Executor> make_executor(const Device& device, int n_threads) {
    require<Unsupported>(kernels_enabled(), "PYDFLASH_KERNELS is off");
    require<Unsupported>(device.fused, "pydflash has no kernels for ", device.name);
    if (device.cuda >= 0) return cuda_library().executor(device.cuda);
    return std::make_shared<CpuExecutor>(n_threads, cpu_traits());
}

Pass::Pass(std::shared_ptr<Executor> executor, Scheduled scheduled)
    : executor_(std::move(executor)), scheduled_(std::move(scheduled)) {
    for (size_t mask = 0; mask < scheduled_.program.masks.size(); mask++)
        tasks_.emplace_back(*executor_, scheduled_.program, mask);
    const size_t batch_bytes = max_batch_bytes();
    packed_ = allocate_host(batch_bytes);
    executable_ = executor_->load(scheduled_.program, batch_bytes);
    if (scheduled_.program.has_host_matmuls)
        host_matmuls_.emplace(*executor_, scheduled_.program, scheduled_.host_threads);
}

size_t Pass::max_batch_bytes() const {
    const size_t rows = max_rows(), round_rows = scheduled_.program.round_rows;
    const size_t path_entries = round_rows * (round_rows + 1) / 2 + rows;
    size_t bytes = 2 * sizeof(Batch) + 32 * 16 + rows * (sizeof(BatchRow) + sizeof(RowText) + sizeof(Walk)) +
                   path_entries * (sizeof(int) + sizeof(Visit));
    bytes += max_ancestors() * (sizeof(BatchRow) + sizeof(int));
    for (const AttentionTasks& tasks : tasks_)
        bytes += tasks.capacity(scheduled_.max_positions) * sizeof(AttentionTask);
    for (const HostEmbedding& embedding : scheduled_.program.embeddings)
        bytes += rows * embedding.table.stride;
    return bytes;
}

void Pass::clear() {
    rows_.clear(), ancestors_.clear(), paths_.clear(), walks_.clear(), prompt_walks_.clear(), visits_.clear();
    texts_.clear();
    for (AttentionTasks& tasks : tasks_) tasks.clear();
    round_rows_ = split_rows_ = 0;
}

void Pass::run(std::span<const Sequence> sequences) {
    begin(sequences);
    const Program& program = scheduled_.program;
    run_launches(0, round_rows_ ? program.launches.size() : program.prefill_launches);
}

bool Pass::resume(const std::function<bool()>& pause) {
    const int end = scheduled_.program.prefill_launches;
    while (next_launch_ < end) {
        const int first = std::exchange(next_launch_, executor_->on_host() ? next_launch_ + 1 : end);
        run_launches(first, next_launch_);
        if (pause()) break;
    }
    return next_launch_ == end;
}

void Pass::run_launches(int begin, int end) {
    for (int i = 0; host_matmuls_ && i < std::ssize(host_matmuls_->launches()); i++) {
        const int place = host_matmuls_->launches()[i];
        if (place < begin || place >= end) continue;
        if (begin < place) executable_->run(batch(), begin, place);
        host_matmuls_->run(i, place < scheduled_.program.prefill_launches ? rows_.size() : round_rows_);
        begin = place + 1;
    }
    if (begin < end) executable_->run(batch(), begin, end);
}

void Pass::begin(std::span<const Sequence> sequences) {
    clear();
    for (const Sequence& sequence : sequences) add_sequence(sequence);
    in_range<std::logic_error>("the number of rows in a pass", rows_.size(), 1, max_rows());
    in_range<std::logic_error>("the number of rows in a round", round_rows_, 0,
                               scheduled_.program.round_rows);
    in_range<std::logic_error>("the number of ancestors in a pass", ancestors_.size(), 0, max_ancestors());
    pack();
    next_launch_ = 0;
}

void Pass::add_sequence(const Sequence& sequence) {
    const std::vector<Mask>& masks = scheduled_.program.masks;
    const int first_row = rows_.size(), count = sequence.tokens.size(), first_visit = visits_.size();
    const int above = sequence.ancestors.size();
    const int end = sequence.length + above + std::ranges::max(sequence.depths) + 1;
    for (int i = 0; i < count; i++) {
        BatchRow& row = rows_.emplace_back(sequence.tokens[i], sequence.length + above + sequence.depths[i],
                                           sequence.depths[i]);
        for (int c = 0; c < kMaxCaches; c++)
            row.cells[c] = sequence.cells[c].empty() ? 0 : sequence.cells[c][i];
        const RowInput input = sequence.inputs.empty()
                                   ? RowInput{{row.position, row.position, row.position, 0}}
                                   : sequence.inputs[i];
        std::ranges::copy(input.rope, row.rope);
        row.image_row = input.image_row;
        for (size_t m = 0; m < masks.size(); m++) {
            const int cache = masks[m].cache;
            row.visible[m] =
                visible_from(row.position, masks[m], sequence.oldest[cache], end, input.visible_end[cache]);
        }
    }

    if (!sequence.prompt) round_rows_ = rows_.size();
    const bool split = std::ssize(rows_) <= scheduled_.program.split_rows;
    if (split) split_rows_ = rows_.size();

    // Spans that end with the anchor or before it hold the same keys for all rows. The later ones differ
    // from branch to branch, and the rows of a branch share the path to its leaf.
    const int shared_partitions = partition_of(sequence.length + 1), anchor_path = paths_.size();
    std::vector<int> path;
    for (const auto& cells : sequence.ancestors) {
        std::ranges::copy(cells, ancestors_.emplace_back().cells);
        path.push_back(-std::ssize(ancestors_));
    }
    for (int i = 0, branch = 0; i < count; i++) {
        path.resize(above + sequence.depths[i]);
        path.push_back(first_row + i);
        if (i + 1 < count && sequence.depths[i + 1] > sequence.depths[i]) continue;
        const AttentionTasks::Queries queries{sequence.slot, sequence.length, first_row + branch,
                                              first_row + i + 1, static_cast<int>(paths_.size())};
        for (AttentionTasks& tasks : tasks_)
            split ? tasks.add_split(rows_, queries, shared_partitions, INT32_MAX)
                  : tasks.add_prompt(rows_, queries);
        texts_.resize(queries.end_row, {sequence.slot, sequence.length, queries.path});
        paths_.insert(paths_.end(), path.begin(), path.end());
        for (int depth = 0; depth < std::ssize(path) && scheduled_.program.recurrent; depth++)
            visits_.push_back({path[depth], depth, path[depth] >= first_row + branch});
        branch = i + 1;
    }
    for (size_t m = 0; m < masks.size() && split; m++)
        tasks_[m].add_split(rows_,
                            {sequence.slot, sequence.length, first_row, first_row + count, anchor_path}, 0,
                            shared_partitions);
    (sequence.prompt ? prompt_walks_ : walks_)
        .push_back({sequence.state, sequence.length == 0, first_visit,
                    static_cast<int>(visits_.size()) - first_visit});
}

void Pass::replay(std::span<const Sequence> sequences, const std::vector<std::vector<int>>& paths) {
    if (!scheduled_.program.recurrent) return;
    clear();
    for (int i = 0, first_row = 0; i < std::ssize(paths); first_row += sequences[i++].tokens.size()) {
        const int visits = paths[i].size();
        walks_.push_back(
            {sequences[i].state, sequences[i].length == 0, static_cast<int>(visits_.size()), visits});
        for (int depth = 0; depth < visits; depth++)
            visits_.push_back({first_row + paths[i][depth], depth, false});
    }
    executable_->replay(pack());
}

const Batch& Pass::pack() {
    Batch& batch = *new (packed_.get())
                       Batch{.round_rows = round_rows_, .split_rows = split_rows_, .bytes = sizeof(Batch)};
    const auto reserve = [&]<class T>(Batch::List<T>& list, size_t size) {
        list = {batch.bytes, static_cast<int>(size)};
        batch.bytes += GGML_PAD(size * sizeof(T), 16);
        return const_cast<T*>(batch[list]);
    };
    const auto add = [&](auto& list, const auto& items) {
        std::ranges::copy(items, reserve(list, items.size()));
    };
    batch.bytes += GGML_PAD(ancestors_.size() * sizeof(BatchRow), 16);
    add(batch.rows, rows_);
    std::ranges::reverse_copy(ancestors_, const_cast<BatchRow*>(batch[batch.rows]) - ancestors_.size());
    add(batch.paths, paths_), add(batch.walks, walks_), add(batch.visits, visits_);
    add(batch.prompt_walks, prompt_walks_);
    add(batch.texts, texts_);
    for (size_t m = 0; m < tasks_.size(); m++) {
        add(batch.tasks[m], tasks_[m].split);
        add(batch.prompt_tasks[m], tasks_[m].prompt);
    }
    for (size_t i = 0; i < scheduled_.program.embeddings.size(); i++) {
        const auto& [table, by_position] = scheduled_.program.embeddings[i];
        uint8_t* to = reserve(batch.embedding_rows[i], rows_.size() * table.stride);
        for (const BatchRow& row : rows_)
            to = std::copy_n(table.row(by_position ? row.position : row.token), table.stride, to);
    }
    return batch;
}

}  // namespace pydflash
