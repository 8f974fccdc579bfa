#include "runtime/attention_tasks.h"

#include "runtime/partitions.h"

namespace pydflash {

AttentionTasks::AttentionTasks(const Executor& executor, const Program& program, int mask)
    : program_(program),
      mask_(mask),
      group_(program.masks[mask].group),
      per_split_task_(executor.queries_per_task()),
      per_prompt_task_(executor.queries_per_prompt_task()) {}

size_t AttentionTasks::capacity(int max_positions) const {
    const size_t partitions = partition_of(max_positions - 1) + 1;
    return program_.split_rows * partitions * (group_ / per_split_task_ + 1) +
           (per_prompt_task_ ? program_.max_rows * (group_ / per_prompt_task_ + 1) : 0);
}

void AttentionTasks::clear() {
    split.clear();
    prompt.clear();
}

// The longest partitions come first, so that a GPU's warps end together.
void AttentionTasks::add_split(std::span<const BatchRow> rows, const Queries& queries, int first_partition,
                               int end_partition) {
    int begin = INT32_MAX, end = 0;
    for (int row = queries.first_row; row < queries.end_row; row++) {
        begin = std::min(begin, rows[row].visible[mask_].begin);
        end = std::max(end, rows[row].visible[mask_].end);
    }
    const int end_query = queries.end_row * group_;
    first_partition = std::max(first_partition, partition_of(begin));
    for (int partition = std::min(end_partition - 1, partition_of(end - 1)); partition >= first_partition;
         partition--) {
        const int from = std::max(begin, partition_starts()[partition]),
                  to = std::min(end, partition_starts()[partition + 1]);
        int query = queries.first_row * group_;
        while (rows[query / group_].visible[mask_].end <= from)
            query += group_;  // they end before the partition
        for (; query < end_query; query += per_split_task_) {
            split.push_back({partition, from, to, query, std::min(per_split_task_, end_query - query),
                             queries.slot, queries.length, queries.path});
        }
    }
}

// The last rows see the most keys, so they come first.
void AttentionTasks::add_prompt(std::span<const BatchRow> rows, const Queries& queries) {
    const int first_query = queries.first_row * group_;
    for (int end = queries.end_row * group_; end > first_query; end -= per_prompt_task_) {
        const int first = std::max(first_query, end - per_prompt_task_);
        const BatchRow::Visible& earliest = rows[first / group_].visible[mask_];
        prompt.push_back({earliest.first_partition, earliest.begin,
                          rows[(end - 1) / group_].visible[mask_].end, first, end - first, queries.slot,
                          queries.length, queries.path});
    }
}

}  // namespace pydflash
