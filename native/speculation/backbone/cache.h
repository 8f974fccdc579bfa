// The interface to the keys and values of all draft layers that have one window.
#pragma once

#include <span>

#include "kernels/program.h"
#include "kernels/snapshots.h"
#include "runtime/cache_requests.h"

namespace pydflash {

// Besides its positions, a slot has private entries: one for each row of the block, and one that takes
// padding.
class DraftCache {
public:
    struct Shape {
        int width, layers, slots, block;
        int window;  // INT32_MAX: none
        int n_ctx;   // of one slot
        int pad;     // ggml's attention reads a multiple of this many entries
        ggml_type type;
        bool checkpoints;
        int rewindable;  // positions before the window that stay too
    };

    struct Range {
        int begin = 0, end = 0;
    };

    // A slot in host memory.
    struct Saved {
        Range held, checkpoint;  // the positions of the slot, and of its copy
        size_t bytes = 0;
        Snapshots::Snapshot data;
    };

    explicit DraftCache(const Shape& shape) : shape_(shape) {}
    virtual ~DraftCache() = default;

    virtual size_t bytes() const = 0;
    int window() const { return shape_.window; }
    int spare_entry() const { return shape_.block; }

    // One layer's keys (side 0) or values (side 1), with a row for each cell.
    virtual Matrix cells(int layer, int side) const = 0;
    virtual CellMap cell_map() const = 0;
    virtual int private_cell(int slot, int entry) const = 0;
    virtual int oldest(int slot) const = 0;

    // Counts in a slot's next positions, and gives their cells. One pass may add most_new_rows() to a slot.
    virtual std::vector<int32_t> append_cells(int slot, int rows) = 0;
    virtual int most_new_rows() const = 0;

    // How many of a slot's first `wanted` positions can stay, if it is to hold a whole window at `length`.
    virtual int reusable(int slot, int wanted, int length) const = 0;

    // If more are kept than that, the window lacks its older positions until it has slid past them.
    virtual void rewind(int slot, int kept, int length) = 0;

    // Keeps a copy of the slot, for when its window has moved on.
    virtual void checkpoint(int /*slot*/) {}

    // See Drafter.
    virtual Saved save(int slot) = 0;
    virtual void restore(int slot, const Saved& saved, const RestoredPart& part) = 0;
    virtual void store(const Saved& saved, StoredState& state) = 0;
    virtual Saved load(StateReader& reader, int length) = 0;
    virtual void clone(int slot, int source) = 0;
    virtual bool has_room(const Demand&) const { return true; }

protected:
    const Shape shape_;
};

}  // namespace pydflash
