#include "speculation/backbone/ring_cache.h"

#include <cmath>

namespace pydflash {

RingCache::RingCache(const Shape& shape, const Device& device, bool dry_run)
    : DraftCache(shape),
      entries_(GGML_PAD(
          shape.block + 1 + std::min(shape.window, shape.n_ctx - shape.rewindable) + shape.rewindable,
          shape.pad)),
      ring_(entries_ - shape.block - 1),
      held_(shape.slots),
      saved_(shape.slots),
      context_(tensor_context(1 + 2 * shape.slots)) {
    ggml_context* context = context_.get();
    all_ = ggml_new_tensor_4d(context, shape.type, shape.width, entries_, 2 * shape.layers, shape.slots);
    const int64_t slot_size = ggml_nelements(all_) / shape.slots;
    for (int slot = 0; slot < shape.slots; slot++) {
        slots_.push_back(ggml_view_1d(context, all_, slot_size, slot * all_->nb[3]));
    }
    const bool wraps = ring_ < shape.n_ctx;
    for (int slot = 0; slot < shape.slots && shape.checkpoints && wraps; slot++) {
        copies_.push_back(ggml_new_tensor_1d(context, shape.type, slot_size));
    }
    bytes_ = ggml_nbytes(all_) * (copies_.empty() ? 1 : 2);
    if (dry_run) return;
    buffer_ = allocate_tensors(context, device.ggml, "the drafter's cache");
    ggml_backend_buffer_clear(buffer_.get(), 0);
}

ggml_tensor* RingCache::view(ggml_context* graph, int layer, int side, int first_slot, int slots) const {
    return ggml_view_3d(graph, all_, shape_.width, entries_, slots, all_->nb[1], all_->nb[3],
                        (2 * layer + side) * all_->nb[2] + first_slot * all_->nb[3]);
}

Matrix RingCache::cells(int layer, int side) const {
    const size_t offset = buffer_ ? (2 * layer + side) * all_->nb[2] : 0;
    return {static_cast<uint8_t*>(all_->data) + offset, shape_.type, 0, shape_.width, all_->nb[1]};
}

int RingCache::append(int slot) {
    Range& held = held_[slot];
    held.begin = std::max(held.begin, ++held.end - ring_);
    return shape_.block + 1 + (held.end - 1) % ring_;
}

std::vector<int32_t> RingCache::append_cells(int slot, int rows) {
    std::vector<int32_t> cells;
    for (int row = 0; row < rows; row++) cells.push_back(slot * cell_map().slot_stride + append(slot));
    return cells;
}

int RingCache::entries_for(int length) const {
    return GGML_PAD(shape_.block + 1 + std::min(length, ring_), shape_.pad);
}

void RingCache::write_mask(int slot, bool causal, int block, int entries, ggml_fp16_t* mask) const {
    const Range held = held_[slot];
    std::fill_n(mask, block * entries, ggml_fp32_to_fp16(-INFINITY));
    for (int row = 0; row < block; row++, mask += entries) {
        for (int other = 0; other < (causal ? row + 1 : block); other++) {
            if (std::abs(row - other) < shape_.window) mask[other] = 0;
        }
        const int first = std::max(held.begin, first_needed(held.end + row)),
                  count = std::max(0, held.end - first);
        const int before_wrap = std::min(count, ring_ - first % ring_);
        std::fill_n(mask + shape_.block + 1 + first % ring_, before_wrap, 0);
        std::fill_n(mask + shape_.block + 1, count - before_wrap, 0);
    }
}

int RingCache::reusable(Range held, int wanted, int length) const {
    const int needed = first_needed(length);
    return std::min(wanted, held.begin <= needed ? std::max(held.end, needed) : needed);
}

int RingCache::reusable(int slot, int wanted, int length) const {
    return std::max(reusable(held_[slot], wanted, length), reusable(saved_[slot], wanted, length));
}

void RingCache::rewind(int slot, int kept, int length) {
    Range &held = held_[slot], &saved = saved_[slot];
    // How many of the positions that the window needs would be there.
    const auto useful = [&](Range range) {
        return kept <= range.end ? std::max(0, kept - std::max(range.begin, first_needed(length))) : 0;
    };
    if (useful(saved) > useful(held)) {
        ggml_backend_tensor_copy(copies_[slot], slots_[slot]);
        held = saved;
    } else if (useful(held) == 0) {
        held = {kept, kept};
        // A masked NaN would still spread.
        ggml_backend_tensor_memset(slots_[slot], 0, 0, ggml_nbytes(slots_[slot]));
    }
    held.end = kept;
    saved.end = std::min(saved.end, kept);
}

void RingCache::checkpoint(int slot) {
    if (copies_.empty()) return;
    ggml_backend_tensor_copy(slots_[slot], copies_[slot]);
    saved_[slot] = held_[slot];
}

template <class Visit>
void RingCache::for_each_run(int slot, Visit visit) const {
    for (const bool copy : {false, true}) {
        const int entries = std::min((copy ? saved_ : held_)[slot].end, ring_);
        for (int i = 0; i < 2 * shape_.layers && entries; i++) {
            visit((copy ? copies_ : slots_)[slot], i * all_->nb[2] + (shape_.block + 1) * all_->nb[1],
                  entries * all_->nb[1]);
        }
    }
}

DraftCache::Saved RingCache::save(int slot) {
    size_t total = 0;
    for_each_run(slot, [&](ggml_tensor*, size_t, size_t bytes) { total += bytes; });
    const std::shared_ptr<uint8_t[]> data = std::make_unique_for_overwrite<uint8_t[]>(total);
    uint8_t* next = data.get();
    for_each_run(slot, [&](ggml_tensor* tensor, size_t offset, size_t bytes) {
        ggml_backend_tensor_get(tensor, next, offset, bytes);
        next += bytes;
    });
    return {held_[slot], saved_[slot], total, data};
}

void RingCache::restore(int slot, const Saved& saved, const RestoredPart&) {
    rewind(slot, 0, 0);
    held_[slot] = saved.held;
    saved_[slot] = saved.checkpoint;
    const uint8_t* next = static_cast<const uint8_t*>(saved.data.get());
    for_each_run(slot, [&](ggml_tensor* tensor, size_t offset, size_t bytes) {
        ggml_backend_tensor_set(tensor, next, offset, bytes);
        next += bytes;
    });
}

// Until a ring has wrapped, its length does not matter, and its state is that of a PagedCache.
void RingCache::store(const Saved& saved, StoredState& state) {
    state.add(saved.held.end > ring_ ? ring_ : 0);
    for (int position :
         {saved.held.begin, saved.checkpoint.end, std::min(saved.checkpoint.begin, saved.checkpoint.end)})
        state.add(position);
    state.add(Blob::of(saved.data, saved.bytes));
}

DraftCache::Saved RingCache::load(StateReader& reader, int length) {
    const int wrapped = length > ring_ ? ring_ : 0;
    reader.number(wrapped, wrapped);
    const auto range_to = [&](int end) { return Range{reader.number(std::max(0, end - ring_), end), end}; };
    Saved saved{.held = range_to(length)};
    saved.checkpoint = range_to(reader.number(0, copies_.empty() ? 0 : length));
    const size_t entries = std::min(length, ring_) + std::min(saved.checkpoint.end, ring_);
    saved.bytes = 2 * shape_.layers * entries * all_->nb[1];
    saved.data = reader.bytes(saved.bytes);
    return saved;
}

void RingCache::clone(int slot, int source) {
    ggml_backend_tensor_copy(slots_[source], slots_[slot]);
    if (saved_[source].end) ggml_backend_tensor_copy(copies_[source], copies_[slot]);
    held_[slot] = held_[source];
    saved_[slot] = saved_[source];
}

}  // namespace pydflash
