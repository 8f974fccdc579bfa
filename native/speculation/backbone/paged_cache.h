// A drafter's cache for layers that see the whole text. As in the target's, all slots share one pool. Only
// our kernels can read it.
#pragma once

#include "runtime/cell_table.h"
#include "speculation/backbone/cache.h"

namespace pydflash {

// The pool's cells come first, and then the slots' private entries.
class PagedCache final : public DraftCache {
public:
    PagedCache(const Shape& shape, int n_ctx_pool, Executor& executor, bool dry_run);

    size_t bytes() const override { return bytes_; }
    Matrix cells(int layer, int side) const override { return table_.tensors[2 * layer + side]; }
    CellMap cell_map() const override { return table_.map(); }
    int private_cell(int slot, int entry) const override {
        return table_.shape().cells + slot * (shape_.block + 1) + entry;
    }
    int oldest(int) const override { return 0; }

    std::vector<int32_t> append_cells(int slot, int rows) override { return table_.append(slot, rows); }
    int most_new_rows() const override { return shape_.n_ctx; }

    int reusable(int slot, int wanted, int) const override { return std::min(wanted, table_.length(slot)); }
    void rewind(int slot, int kept, int) override { table_.rewind(slot, kept); }

    Saved save(int slot) override;
    void restore(int slot, const Saved& saved, const RestoredPart& part) override;
    void store(const Saved& saved, StoredState& state) override;
    Saved load(StateReader& reader, int length) override;
    void clone(int slot, int source) override { table_.share(slot, source); }
    bool has_room(const Demand& demand) const override { return table_.has_room(demand); }

private:
    std::vector<Region> regions(int slot, int length) const;

    CellTable table_;
    Memory memory_;
    size_t bytes_;
    std::unique_ptr<Snapshots> snapshots_;
};

}  // namespace pydflash
