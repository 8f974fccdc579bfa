// Cuts a pass's attention under one mask into tasks.
#pragma once

#include "kernels/executor.h"

namespace pydflash {

class AttentionTasks {
public:
    // Rows first_row..end_row of a slot, which share the keys of one path.
    struct Queries {
        int slot, length;  // positions from `length` on are rows of this pass
        int first_row, end_row;
        int path;  // the entry of Batch::paths for the first of those positions
    };

    AttentionTasks(const Executor& executor, const Program& program, int mask);

    // The most that the two lists hold together, where no position reaches `max_positions`.
    size_t capacity(int max_positions) const;

    void clear();

    // Adds to `split` the tasks for the partitions first_partition..end_partition.
    void add_split(std::span<const BatchRow> rows, const Queries& queries, int first_partition,
                   int end_partition);

    // Adds to `prompt` the tasks for a chain of rows, each over all of its partitions.
    void add_prompt(std::span<const BatchRow> rows, const Queries& queries);

    std::vector<AttentionTask> split, prompt;

private:
    const Program& program_;
    const int mask_, group_;
    const int per_split_task_, per_prompt_task_;  // queries
};

}  // namespace pydflash
