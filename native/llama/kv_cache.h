// The cache that our passes use. llama.cpp lays out and allocates its tensors, and the books are ours.
#pragma once

#include "compile/schedule.h"
#include "llama/llama_context.h"
#include "runtime/cell_table.h"

struct llama_memory_i;
class llama_kv_cache;

namespace pydflash {

// One of llama.cpp's attention caches, with our books of its cells.
class AttentionCache : public CellTable {
public:
    AttentionCache(const llama_kv_cache& cache, Executor& executor, const Shape& shape, bool dry_run)
        : CellTable(executor, shape, dry_run), cache_(cache) {}

    const llama_kv_cache& cache() const { return cache_; }

    // The keys that llama.cpp lets a token see in this cache. Throws Unsupported for a window of another
    // kind.
    Mask mask() const;

    Matrix last_keys, last_values;  // those that the last of its layers reads, by heads

private:
    const llama_kv_cache& cache_;
};

// The parts of a context's memory. A slot's number is also its index in the recurrent states.
class MemoryParts {
public:
    // Throws Unsupported for memory of another kind.
    MemoryParts(const LlamaContext& context, Executor& executor);

    // Learns from the model's graph which tensors hold a slot's state.
    void find_tensors(const RowGraph& graph);

    // Whether a window gives up its oldest positions.
    bool slides() const { return !tables.empty() && tables.back().slides(); }

    // The most rows that one slot can have in a pass.
    int room() const;

    // See Verifier.
    int oldest(int slot) const { return tables.empty() ? 0 : tables.back().oldest(slot); }
    void rewind(int slot, int kept);
    size_t state_bytes(int slot) const;
    SlotState save(int slot, int length, SlotState::Extent extent);
    void restore(int slot, const SlotState& state, const RestoredPart& part);
    Blob to_blob(const SlotState& state);
    void from_blob(StateReader& reader, SlotState& state);
    void clone(int slot, int source);
    bool has_room(const Demand& demand) const;

    // Makes ready for snapshots now, and not at the first one. Whole slots will have up to `length` tokens.
    void expect_snapshots(int length);
    size_t staging_bytes() const;  // that they take on the device
    size_t table_bytes() const;

    std::vector<AttentionCache>
        tables;  // full attention, and then the sliding window's; none without attention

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
