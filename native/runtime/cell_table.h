// The books of a paged KV cache: one pool of cells for all slots, where a page holds one position.
#pragma once

#include <queue>

#include "kernels/executor.h"
#include "runtime/cache_requests.h"

namespace pydflash {

// A table on the device names the cell of each of a slot's positions. So a tree's nodes take any free cells,
// the accepted ones never move, and slots with a common prefix name the same cells. A committed cell is never
// written again, and it is free once no slot names it.
class CellTable {
public:
    struct Shape {
        int slots;
        int positions;  // of one slot
        int cells;
        int headroom;  // the cells that are kept for rows which have not been committed

        // A sliding window's slot has at most so many cells. It gives up its oldest positions for new ones.
        int quota = INT32_MAX;

        size_t table_bytes() const { return sizeof(int32_t) * slots * positions; }
    };

    CellTable(Executor& executor, const Shape& shape, bool dry_run = false);

    const Shape& shape() const { return shape_; }
    bool slides() const { return shape_.quota != INT32_MAX; }
    CellMap map() const { return {on_device(0), shape_.positions}; }

    // A slot has the positions from oldest() to length().
    int oldest(int slot) const { return slots_[slot].oldest; }
    int length(int slot) const { return slots_[slot].cells.size(); }

    // The cells that hold committed positions. One that several slots share counts once.
    int used() const;
    bool has_room(const Demand& demand) const;

    // Free cells for the rows of a pass. Until the next commit(), a call for more rows gives the same cells
    // first.
    std::vector<int32_t> reserve(int slot, int rows);

    struct Path {
        int slot;
        std::vector<int> rows;  // in ascending order
    };

    // Gives each slot's next positions the cells of the reserved rows on its path. Its other reserved cells
    // are free again.
    void commit(std::span<const Path> paths);

    // Gives the next `rows` positions new cells, and returns those.
    std::vector<int32_t> append(int slot, int rows);

    void rewind(int slot, int kept);

    // Makes a slot name the cells of another.
    void share(int slot, int source);

    // Gives a slot the positions from `oldest` to `length`, for a snapshot to be restored into. All that lie
    // outside `part` name one cell that nobody reads, so they take no room. end_refill() follows the restore.
    void begin_refill(int slot, int oldest, int length, const RestoredPart& part);
    void end_refill(int slot) { upload(slot, oldest(slot), slots_[slot].cells); }

    // Appends where each layer keeps the keys and the values of some positions.
    void add_regions(int slot, int begin, int end, std::vector<Region>& regions) const;

    std::vector<Matrix> tensors;  // each layer's keys and values, with a row for each cell

private:
    struct Slot {
        int oldest = 0;
        std::vector<int32_t> cells;  // by position
        std::vector<int32_t> reserved;
    };

    int32_t take();
    void release(std::span<const int32_t> cells);
    int32_t* on_device(int slot) const;
    void upload(int slot, int from, std::span<const int32_t> cells);

    Executor& executor_;
    const Shape shape_;
    Memory table_, new_cells_;
    std::vector<Slot> slots_;

    // How often each cell is named. The cells after these have never been handed out.
    std::vector<int32_t> references_;

    // The lowest goes first, so that a text's cells lie close together and in its order.
    std::priority_queue<int32_t, std::vector<int32_t>, std::greater<>> free_;
};

}  // namespace pydflash
