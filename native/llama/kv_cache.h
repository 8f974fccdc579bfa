// The cache that our passes use. llama.cpp lays out and allocates its tensors, and the books are ours.
#pragma once

#include <deque>

#include "compile/schedule.h"
#include "llama/verifier.h"

struct llama_memory_i;
class llama_kv_cache;

namespace pydflash {

// One attention cache, in which each slot has a stream of cells of its own. A table on the device names the
// cell of each position, so a tree's nodes take any free cells and the accepted ones never move.
class CellTable {
public:
    CellTable(const llama_kv_cache& cache, Executor& executor, int slots, int positions);

    const llama_kv_cache& cache() const { return cache_; }
    CellMap map() const { return {on_device(0), positions_}; }
    int size() const;  // the cells of one slot

    // The keys that llama.cpp lets a token see in this cache. Throws Unsupported for a window of another
    // kind.
    Mask mask() const;

    // A slot has the positions from oldest() to length().
    int oldest(int slot) const { return slots_[slot].oldest; }
    int length(int slot) const { return slots_[slot].cells.size(); }

    // Free cells for the rows of a pass. A sliding window gives up its oldest positions for them. Until the
    // next commit(), a call for more rows gives the same cells first.
    std::vector<int32_t> reserve(int slot, int rows);

    // Gives the next positions the cells of the reserved rows in `path`, which is in ascending order.
    void commit(int slot, std::span<const int> path);

    void rewind(int slot, int kept);

    // Empties a slot, and then gives cells to the positions from `oldest` to `length`.
    void refill(int slot, int oldest, int length);

    // Appends where each layer keeps the keys and the values of some positions.
    void add_regions(int slot, int begin, int end, std::vector<Region>& regions) const;

    std::vector<Matrix> tensors;    // each layer's keys and values, with a row for each cell
    Matrix last_keys, last_values;  // those that the last of its layers reads, by heads

private:
    struct Slot {
        int oldest = 0;
        int used = 0;                // the cells of its stream after these have never been handed out
        std::vector<int32_t> cells;  // by position
        std::deque<int32_t> free;
    };

    int32_t* on_device(int slot) const;
    void upload(int slot, int from);

    const llama_kv_cache& cache_;
    Executor& executor_;
    const int positions_;
    Memory table_;
    std::vector<Slot> slots_;
};

// The parts of a context's memory. A slot's number is also its index in the recurrent states.
class MemoryParts {
public:
    // Throws Unsupported for memory of another kind. `window` is that of the sliding layers.
    MemoryParts(llama_memory_i* memory, Executor& executor, int slots, int positions, int window);

    // Learns from the model's graph which tensors hold a slot's state.
    void find_tensors(const RowGraph& graph);

    // The most rows that one slot can have in a pass.
    int room() const;

    // See Verifier.
    int oldest(int slot) const { return tables.empty() ? 0 : tables.back().oldest(slot); }
    void rewind(int slot, int kept);
    size_t state_bytes(int slot) const;
    SlotState save(int slot, int length, SlotState::Extent extent);
    void restore(int slot, const SlotState& state);

    // Makes ready for snapshots now, and not at the first one. Whole slots will have up to `length` tokens.
    void expect_snapshots(int length);
    size_t staging_bytes() const;  // that they take on the device

    std::vector<CellTable> tables;  // full attention, and then the sliding window's; none without attention

private:
    std::vector<Region> regions(int slot, SlotState::Extent extent, int oldest, int length) const;
    size_t usual_snapshot_bytes() const;

    Executor& executor_;
    const int slots_, window_;
    // Of each recurrent state: the first slot's, and the floats from one slot's to the next.
    struct State {
        float* first;
        int64_t slot_stride, size;
    };
    std::vector<State> states_;
    std::unique_ptr<Snapshots> snapshots_;
};

}  // namespace pydflash
