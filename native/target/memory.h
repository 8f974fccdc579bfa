// Our pass shares llama.cpp's cache with llama.cpp's prefill. This keeps the books of both in step.
#pragma once

#include "pass/pass.h"

struct llama_memory_i;
class llama_kv_cache;
class llama_memory_recurrent;

namespace pydflash {

// One attention cache, in which each lane has a stream of cells of its own. A table on the device names the
// cell of each position, so a tree's nodes take any free cells and the accepted ones never move.
class CellTable {
public:
    CellTable(llama_kv_cache& cache, Executor& executor, int lanes, int positions);

    const llama_kv_cache& cache() const { return cache_; }
    CellMap map() const { return {static_cast<const int32_t*>(table_.get()), positions_}; }

    // Free cells for the rows of a pass. A sliding window gives up its oldest positions for them. Until the
    // next commit(), a call for more rows gives the same cells first.
    std::vector<int32_t> reserve(int lane, int rows);
    int oldest(int lane) const { return lanes_[lane].oldest; }

    // Gives the positions from `length` on the cells of the rows in `path`, and frees the other rows'.
    void commit(int lane, int length, std::span<const int32_t> reserved, std::span<const int> path);

    // Says that llama.cpp has changed the lane's cells.
    void invalidate(int lane) { lanes_[lane].stale = true; }

    // Makes llama.cpp's next prefill of an emptied lane start from its first cell, as the very first one did.
    void restart(int lane);

private:
    struct Lane {
        bool stale = true;
        int oldest = 0;
        std::vector<int32_t> cells;  // by position
        std::vector<int32_t> free;
    };

    int first_cell(int lane) const;
    void reload(int lane);
    void upload(int lane, int from);

    llama_kv_cache& cache_;
    Executor& executor_;
    const int positions_;
    Memory table_;
    std::vector<Lane> lanes_;
};

// The parts of a context's memory.
struct MemoryParts {
    // Throws Unsupported for memory of another kind.
    MemoryParts(llama_memory_i* memory, Executor& executor, int lanes, int positions);

    // The lane's index in the recurrent states. A lane that has none is given one.
    int state_of(int lane);
    void set_length(int lane, int length);

    std::vector<CellTable> tables;  // full attention, and then the sliding window's
    llama_memory_recurrent* recurrent = nullptr;
};

}  // namespace pydflash
