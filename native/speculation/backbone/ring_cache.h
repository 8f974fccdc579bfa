// A drafter's cache in which each slot has a ring of its own. Both our kernels and ggml's can read it.
#pragma once

#include "runtime/ggml_graph.h"
#include "speculation/backbone/cache.h"

namespace pydflash {

// A slot's entries are its private ones, and then the ring of positions.
class RingCache final : public DraftCache {
public:
    RingCache(const Shape& shape, const Device& device, bool dry_run);

    size_t bytes() const override { return bytes_; }

    // [width, entries, slots] of one layer's keys (side 0) or values (side 1).
    ggml_tensor* view(ggml_context* graph, int layer, int side, int first_slot, int slots) const;

    Matrix cells(int layer, int side) const override;
    CellMap cell_map() const override {
        return {nullptr, 2 * shape_.layers * entries_, shape_.block + 1, ring_};
    }
    int private_cell(int slot, int entry) const override { return slot * cell_map().slot_stride + entry; }
    int oldest(int slot) const override { return held_[slot].begin; }

    // Counts in a slot's next position, and gives its entry.
    int append(int slot);
    std::vector<int32_t> append_cells(int slot, int rows) override;
    int most_new_rows() const override { return ring_; }
    int entries_for(int length) const;  // that ggml's attention must read

    // Fills the attention mask [block, entries] of the block that follows a slot's positions.
    void write_mask(int slot, bool causal, int block, int entries, ggml_fp16_t* mask) const;

    int reusable(int slot, int wanted, int length) const override;
    void rewind(int slot, int kept, int length) override;
    void checkpoint(int slot) override;

    Saved save(int slot) override;
    void restore(int slot, const Saved& saved, const RestoredPart&) override;
    void store(const Saved& saved, StoredState& state) override;
    Saved load(StateReader& reader, int length) override;
    void clone(int slot, int source) override;

private:
    int first_needed(int length) const { return std::max(0, length - shape_.window + 1); }
    int reusable(Range held, int wanted, int length) const;

    // Calls visit(tensor, offset, bytes) for the entries in use of each layer's keys and values.
    template <class Visit>
    void for_each_run(int slot, Visit visit) const;

    int entries_, ring_;
    std::vector<Range> held_, saved_;
    ggml_context_ptr context_;
    ggml_backend_buffer_ptr buffer_;
    size_t bytes_;
    ggml_tensor* all_;
    std::vector<ggml_tensor*> slots_, copies_;
};

}  // namespace pydflash
