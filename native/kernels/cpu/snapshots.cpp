#include "kernels/cpu/snapshots.h"

#include <cstring>

namespace pydflash {
namespace {

class HostSnapshots final : public Snapshots {
public:
    Snapshot save(std::span<const Region> regions) override {
        std::shared_ptr<uint8_t[]> saved = std::make_unique_for_overwrite<uint8_t[]>(total_bytes(regions));
        for_each_row(regions, [&](uint8_t* row, size_t offset, size_t bytes) {
            std::memcpy(saved.get() + offset, row, bytes);
        });
        return saved;
    }

    void restore(const Snapshot& snapshot, std::span<const Region> regions) override {
        for_each_row(regions, [&](uint8_t* row, size_t offset, size_t bytes) {
            std::memcpy(row, static_cast<const uint8_t*>(snapshot.get()) + offset, bytes);
        });
    }

    Blob to_blob(const Snapshot& snapshot, std::span<const Region> regions) override {
        return Blob::of(snapshot, total_bytes(regions));
    }

    Snapshot from_blob(StateReader& reader, std::span<const Region> regions) override {
        return reader.bytes(total_bytes(regions));
    }

private:
    // Calls visit(row, its offset in the snapshot, its bytes).
    template <class Visit>
    static void for_each_row(std::span<const Region> regions, Visit visit) {
        size_t offset = 0;
        for (const Region& region : regions) {
            for (int i = 0; i < region.rows; i++, offset += region.row_bytes) {
                const size_t row = region.indices ? region.indices[i] : i;
                visit(static_cast<uint8_t*>(region.data) + row * region.row_bytes, offset, region.row_bytes);
            }
        }
    }
};

}  // namespace

std::unique_ptr<Snapshots> host_snapshots() {
    return std::make_unique<HostSnapshots>();
}

}  // namespace pydflash
