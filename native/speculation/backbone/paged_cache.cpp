#include "speculation/backbone/paged_cache.h"

namespace pydflash {
namespace {

// A GPU copies so many positions of a slot at a time, and buffers so many such copies on their way to the
// host.
constexpr int kCopiedPositions = 256, kBufferedCopies = 16;

constexpr int kRingNumbers = 4;  // that RingCache::store() adds

// The one cell of headroom takes the rows of a snapshot that are not wanted.
CellTable::Shape table_shape(const DraftCache::Shape& shape, int n_ctx_pool) {
    return {.slots = shape.slots, .positions = shape.n_ctx, .cells = n_ctx_pool + 1, .headroom = 1};
}

}  // namespace

PagedCache::PagedCache(const Shape& shape, int n_ctx_pool, Executor& executor, bool dry_run)
    : DraftCache(shape), table_(executor, table_shape(shape, n_ctx_pool), dry_run) {
    const int tensors = 2 * shape.layers;
    const size_t row_bytes = ggml_row_size(shape.type, shape.width);
    const size_t tensor_bytes = GGML_PAD(private_cell(shape.slots, 0) * row_bytes, 256);
    memory_ = executor.allocate(dry_run ? 0 : tensors * tensor_bytes);
    for (int i = 0; i < tensors; i++) {
        const uint8_t* data = dry_run ? nullptr : static_cast<uint8_t*>(memory_.get()) + i * tensor_bytes;
        table_.tensors.push_back({data, shape.type, 0, shape.width, row_bytes});
    }
    const size_t copy_bytes = kCopiedPositions * tensors * row_bytes;
    if (!dry_run) snapshots_ = executor.snapshots(copy_bytes, kBufferedCopies);
    bytes_ = tensors * tensor_bytes + table_.shape().table_bytes();
    if (!executor.on_host()) bytes_ += kStagedBlocks * snapshot_block_bytes(copy_bytes);
}

std::vector<Region> PagedCache::regions(int slot, int length) const {
    std::vector<Region> all;
    table_.add_regions(slot, 0, length, all);
    return all;
}

DraftCache::Saved PagedCache::save(int slot) {
    const std::vector<Region> parts = regions(slot, table_.length(slot));
    return {.held = {0, table_.length(slot)}, .bytes = total_bytes(parts), .data = snapshots_->save(parts)};
}

void PagedCache::restore(int slot, const Saved& saved, const RestoredPart& part) {
    table_.begin_refill(slot, 0, saved.held.end, part);
    snapshots_->restore(saved.data, regions(slot, saved.held.end));
    table_.end_refill(slot);
}

// The zeros make it the state of a RingCache that has not wrapped, so a file serves any number of slots.
void PagedCache::store(const Saved& saved, StoredState& state) {
    for (int i = 0; i < kRingNumbers; i++) state.add(0);
    state.add(snapshots_->to_blob(saved.data, regions(0, saved.held.end)));
}

DraftCache::Saved PagedCache::load(StateReader& reader, int length) {
    for (int i = 0; i < kRingNumbers; i++) reader.number(0, 0);
    const std::vector<Region> parts = regions(0, length);
    return {.held = {0, length}, .bytes = total_bytes(parts), .data = snapshots_->from_blob(reader, parts)};
}

}  // namespace pydflash
