#include "speculation/backbone/cache.h"

#include <cmath>
#include <cstring>

namespace pydflash {

DraftCache::DraftCache(const Shape& shape, const Device& device)
    : shape_(shape),
      entries_(shape.entries()),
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
    for (int slot = 0; slot < shape.slots && shape.has_copies(); slot++) {
        copies_.push_back(ggml_new_tensor_1d(context, shape.type, slot_size));
    }
    buffer_ = allocate_tensors(context, device.ggml, "the drafter's cache");
    ggml_backend_buffer_clear(buffer_.get(), 0);
}

ggml_tensor* DraftCache::view(ggml_context* graph, int layer, int side, int first_slot, int slots) const {
    return ggml_view_3d(graph, all_, shape_.width, entries_, slots, all_->nb[1], all_->nb[3],
                        (2 * layer + side) * all_->nb[2] + first_slot * all_->nb[3]);
}

Matrix DraftCache::cells(int layer, int side) const {
    return {static_cast<uint8_t*>(all_->data) + (2 * layer + side) * all_->nb[2], shape_.type, 0,
            shape_.width, all_->nb[1]};
}

int DraftCache::append(int slot) {
    Range& held = held_[slot];
    held.begin = std::max(held.begin, ++held.end - ring_);
    return shape_.block + 1 + (held.end - 1) % ring_;
}

int DraftCache::entries_for(int length) const {
    return GGML_PAD(shape_.block + 1 + std::min(length, ring_), shape_.pad);
}

void DraftCache::write_mask(int slot, bool causal, int block, int entries, ggml_fp16_t* mask) const {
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

int DraftCache::reusable(Range held, int wanted, int length) const {
    const int needed = first_needed(length);
    return std::min(wanted, held.begin <= needed ? std::max(held.end, needed) : needed);
}

int DraftCache::reusable(int slot, int wanted, int length) const {
    return std::max(reusable(held_[slot], wanted, length), reusable(saved_[slot], wanted, length));
}

void DraftCache::rewind(int slot, int kept, int length) {
    Range &held = held_[slot], &saved = saved_[slot];
    if (kept <= first_needed(length)) {
        held = {kept, kept};
        ggml_backend_tensor_memset(slots_[slot], 0, 0,
                                   ggml_nbytes(slots_[slot]));  // a masked NaN would still spread
    } else if (reusable(held, kept, length) < kept) {
        ggml_backend_tensor_copy(copies_[slot], slots_[slot]);
        held = saved;
    }
    held.end = kept;
    saved.end = std::min(saved.end, kept);
}

void DraftCache::checkpoint(int slot) {
    if (copies_.empty()) return;
    ggml_backend_tensor_copy(slots_[slot], copies_[slot]);
    saved_[slot] = held_[slot];
}

template <class Visit>
void DraftCache::for_each_run(int slot, Visit visit) const {
    for (const bool copy : {false, true}) {
        const int entries = std::min((copy ? saved_ : held_)[slot].end, ring_);
        for (int i = 0; i < 2 * shape_.layers && entries; i++) {
            visit((copy ? copies_ : slots_)[slot], i * all_->nb[2] + (shape_.block + 1) * all_->nb[1],
                  entries * all_->nb[1]);
        }
    }
}

std::vector<uint8_t> DraftCache::save(int slot) const {
    const Range ranges[] = {held_[slot], saved_[slot]};
    size_t end = sizeof(ranges), total = end;
    for_each_run(slot, [&](ggml_tensor*, size_t, size_t bytes) { total += bytes; });
    std::vector<uint8_t> saved(total);
    std::memcpy(saved.data(), ranges, sizeof(ranges));
    for_each_run(slot, [&](ggml_tensor* tensor, size_t offset, size_t bytes) {
        ggml_backend_tensor_get(tensor, &saved[end], offset, bytes);
        end += bytes;
    });
    return saved;
}

int DraftCache::restore(int slot, std::span<const uint8_t> saved) {
    Range ranges[2];
    std::memcpy(ranges, saved.data(), sizeof(ranges));
    held_[slot] = ranges[0], saved_[slot] = ranges[1];
    size_t end = sizeof(ranges);
    for_each_run(slot, [&](ggml_tensor* tensor, size_t offset, size_t bytes) {
        ggml_backend_tensor_set(tensor, &saved[end], offset, bytes);
        end += bytes;
    });
    return held_[slot].end;
}

}  // namespace pydflash
