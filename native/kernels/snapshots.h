// Copies of a device's caches in host memory: a slot's checkpoints, and conversations that lose their slot.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>

#include "core/stored_state.h"

namespace pydflash {

// Some rows of a table on the device.
struct Region {
    void* data;
    size_t row_bytes;  // an even number
    int rows = 1;
    const int32_t* indices = nullptr;  // of the rows, on the device too. Null: the table's first rows

    size_t bytes() const { return row_bytes * rows; }
};

inline size_t total_bytes(std::span<const Region> regions) {
    size_t total = 0;
    for (const Region& region : regions) total += region.bytes();
    return total;
}

// save() and restore() take their place among the executor's other work. A GPU copies to the host beside
// later passes.
class Snapshots {
public:
    using Snapshot = std::shared_ptr<const void>;

    virtual ~Snapshots() = default;

    virtual Snapshot save(std::span<const Region> regions) = 0;

    // The regions have the sizes of those that were saved, but may lie elsewhere.
    virtual void restore(const Snapshot& snapshot, std::span<const Region> regions) = 0;

    // A snapshot of regions with these sizes as plain bytes, and back. The first waits until it is complete.
    virtual Blob to_blob(const Snapshot& snapshot, std::span<const Region> regions) = 0;
    virtual Snapshot from_blob(StateReader& reader, std::span<const Region> regions) = 0;
};

// A GPU passes a snapshot through a ring of so many blocks in its own memory.
constexpr int kStagedBlocks = 8;

// The size of those blocks, such that the ring holds a usual snapshot if 256 MiB can.
inline size_t snapshot_block_bytes(size_t usual_bytes) {
    constexpr size_t kUnit = 4096, kMost = 32 << 20;
    return std::min(kMost, (usual_bytes / kStagedBlocks / kUnit + 2) * kUnit);
}

}  // namespace pydflash
