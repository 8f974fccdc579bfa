// The keys and values of all draft layers that have one window.
#pragma once

#include <span>

#include "kernels/program.h"
#include "runtime/ggml_graph.h"

namespace pydflash {

// A slot's entries are the block's own, one that takes padding, and then a ring of positions.
class DraftCache {
public:
    struct Shape {
        int width, layers, slots, block;
        int window;  // INT32_MAX: none
        int n_ctx;
        int pad;  // attention reads a multiple of this many entries
        ggml_type type;
        bool checkpoints;
        int rewindable;  // positions before the window that stay too

        int entries() const {
            return GGML_PAD(block + 1 + std::min(window, n_ctx - rewindable) + rewindable, pad);
        }
        bool has_copies() const {
            return checkpoints && entries() - block - 1 < n_ctx;
        }  // if the ring can wrap
        size_t bytes() const {
            return ggml_row_size(type, width) * entries() * 2 * layers * slots * (has_copies() ? 2 : 1);
        }
    };

    DraftCache(const Shape& shape, const Device& device);

    size_t bytes() const { return ggml_backend_buffer_get_size(buffer_.get()); }
    int ring() const { return ring_; }
    int spare_entry() const { return shape_.block; }

    // [width, entries, slots] of one layer's keys (side 0) or values (side 1).
    ggml_tensor* view(ggml_context* graph, int layer, int side, int first_slot, int slots) const;

    // The same for our kernels: a row for each entry of each slot, and which of them hold a slot's positions.
    Matrix cells(int layer, int side) const;
    CellMap cell_map() const { return {nullptr, 2 * shape_.layers * entries_, shape_.block + 1, ring_}; }
    int cell(int slot, int entry) const { return slot * cell_map().slot_stride + entry; }
    int oldest(int slot) const { return held_[slot].begin; }
    int window() const { return shape_.window; }

    // Counts in a slot's next position, and gives its entry.
    int append(int slot);
    int entries_for(int length) const;  // that attention must read

    // Fills the attention mask [block, entries] of the block that follows a slot's positions.
    void write_mask(int slot, bool causal, int block, int entries, ggml_fp16_t* mask) const;

    // How many of a slot's first `wanted` positions can stay, if it is to hold a whole window at `length`.
    int reusable(int slot, int wanted, int length) const;
    void rewind(int slot, int kept, int length);

    // Keeps a copy of the slot, for when the ring has moved on.
    void checkpoint(int slot);

    // The slot and its copy in host memory. restore() gives the slot's length.
    std::vector<uint8_t> save(int slot) const;
    int restore(int slot, std::span<const uint8_t> saved);

private:
    struct Range {
        int begin = 0, end = 0;
    };

    int first_needed(int length) const { return std::max(0, length - shape_.window + 1); }
    int reusable(Range held, int wanted, int length) const;

    // Calls visit(tensor, offset, bytes) for the entries in use of each layer's keys and values.
    template <class Visit>
    void for_each_run(int slot, Visit visit) const;

    Shape shape_;
    int entries_, ring_;
    std::vector<Range> held_, saved_;
    ggml_context_ptr context_;
    ggml_backend_buffer_ptr buffer_;
    ggml_tensor* all_;
    std::vector<ggml_tensor*> slots_, copies_;
};

}  // namespace pydflash
