// The keys and values of all draft layers that have one window.
#pragma once

#include <span>

#include "kernels/program.h"
#include "runtime/ggml_graph.h"

namespace pydflash {

// A lane's slots are the block's own, one that takes padding, and then a ring of positions.
class DraftCache {
public:
    struct Shape {
        int width, layers, lanes, block;
        int window;  // INT32_MAX: none
        int n_ctx;
        int pad;  // attention reads a multiple of this many slots
        ggml_type type;
        bool checkpoints;
        int rewindable;  // positions before the window that stay too

        int slots() const {
            return GGML_PAD(block + 1 + std::min(window, n_ctx - rewindable) + rewindable, pad);
        }
        bool has_copies() const {
            return checkpoints && slots() - block - 1 < n_ctx;
        }  // if the ring can wrap
        size_t bytes() const {
            return ggml_row_size(type, width) * slots() * 2 * layers * lanes * (has_copies() ? 2 : 1);
        }
    };

    DraftCache(const Shape& shape, const Device& device);

    size_t bytes() const { return ggml_backend_buffer_get_size(buffer_.get()); }
    int ring() const { return ring_; }
    int spare_slot() const { return shape_.block; }

    // [width, slots, lanes] of one layer's keys (side 0) or values (side 1).
    ggml_tensor* view(ggml_context* graph, int layer, int side, int first_lane, int lanes) const;

    // The same for our kernels: a row for each slot of each lane, and which of them hold a lane's positions.
    Matrix cells(int layer, int side) const;
    CellMap cell_map() const { return {nullptr, 2 * shape_.layers * slots_, shape_.block + 1, ring_}; }
    int cell(int lane, int slot) const { return lane * cell_map().lane_stride + slot; }
    int oldest(int lane) const { return held_[lane].begin; }
    int window() const { return shape_.window; }

    // Counts in a lane's next position, and gives its slot.
    int append(int lane);
    int slots_for(int length) const;  // that attention must read

    // Fills the attention mask [block, slots] of the block that follows a lane's positions.
    void write_mask(int lane, bool causal, int slots, ggml_fp16_t* mask) const;

    // How many of a lane's first `wanted` positions can stay, if it is to hold a whole window at `length`.
    int reusable(int lane, int wanted, int length) const;
    void rewind(int lane, int kept, int length);

    // Keeps a copy of the lane, for when the ring has moved on.
    void checkpoint(int lane);

    // The lane and its copy in host memory. restore() gives the lane's length.
    std::vector<uint8_t> save(int lane) const;
    int restore(int lane, std::span<const uint8_t> saved);

private:
    struct Range {
        int begin = 0, end = 0;
    };

    int first_needed(int length) const { return std::max(0, length - shape_.window + 1); }
    int reusable(Range held, int wanted, int length) const;

    // Calls visit(tensor, offset, bytes) for the slots in use of each layer's keys and values.
    template <class Visit>
    void for_each_run(int lane, Visit visit) const;

    Shape shape_;
    int slots_, ring_;
    std::vector<Range> held_, saved_;
    ggml_context_ptr context_;
    ggml_backend_buffer_ptr buffer_;
    ggml_tensor* all_;
    std::vector<ggml_tensor*> lanes_, copies_;
};

}  // namespace pydflash
