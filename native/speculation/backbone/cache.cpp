#include "speculation/backbone/cache.h"

#include <cmath>
#include <cstring>

namespace pydflash {

DraftCache::DraftCache(const Shape& shape, const Device& device)
    : shape_(shape),
      slots_(shape.slots()),
      ring_(slots_ - shape.block - 1),
      held_(shape.lanes),
      saved_(shape.lanes),
      context_(tensor_context(1 + 2 * shape.lanes)) {
    ggml_context* context = context_.get();
    all_ = ggml_new_tensor_4d(context, shape.type, shape.width, slots_, 2 * shape.layers, shape.lanes);
    const int64_t lane_size = ggml_nelements(all_) / shape.lanes;
    for (int lane = 0; lane < shape.lanes; lane++) {
        lanes_.push_back(ggml_view_1d(context, all_, lane_size, lane * all_->nb[3]));
    }
    for (int lane = 0; lane < shape.lanes && shape.has_copies(); lane++) {
        copies_.push_back(ggml_new_tensor_1d(context, shape.type, lane_size));
    }
    buffer_ = allocate_tensors(context, device.ggml, "the drafter's cache");
    ggml_backend_buffer_clear(buffer_.get(), 0);
}

ggml_tensor* DraftCache::view(ggml_context* graph, int layer, int side, int first_lane, int lanes) const {
    return ggml_view_3d(graph, all_, shape_.width, slots_, lanes, all_->nb[1], all_->nb[3],
                        (2 * layer + side) * all_->nb[2] + first_lane * all_->nb[3]);
}

Matrix DraftCache::cells(int layer, int side) const {
    return {static_cast<uint8_t*>(all_->data) + (2 * layer + side) * all_->nb[2], shape_.type, 0,
            shape_.width, all_->nb[1]};
}

int DraftCache::append(int lane) {
    Range& held = held_[lane];
    held.begin = std::max(held.begin, ++held.end - ring_);
    return shape_.block + 1 + (held.end - 1) % ring_;
}

int DraftCache::slots_for(int length) const {
    return GGML_PAD(shape_.block + 1 + std::min(length, ring_), shape_.pad);
}

void DraftCache::write_mask(int lane, bool causal, int slots, ggml_fp16_t* mask) const {
    const Range held = held_[lane];
    std::fill_n(mask, shape_.block * slots, ggml_fp32_to_fp16(-INFINITY));
    for (int row = 0; row < shape_.block; row++, mask += slots) {
        for (int other = 0; other < (causal ? row + 1 : shape_.block); other++) {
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

int DraftCache::reusable(int lane, int wanted, int length) const {
    return std::max(reusable(held_[lane], wanted, length), reusable(saved_[lane], wanted, length));
}

void DraftCache::rewind(int lane, int kept, int length) {
    Range &held = held_[lane], &saved = saved_[lane];
    if (kept <= first_needed(length)) {
        held = {kept, kept};
        ggml_backend_tensor_memset(lanes_[lane], 0, 0,
                                   ggml_nbytes(lanes_[lane]));  // a masked NaN would still spread
    } else if (reusable(held, kept, length) < kept) {
        ggml_backend_tensor_copy(copies_[lane], lanes_[lane]);
        held = saved;
    }
    held.end = kept;
    saved.end = std::min(saved.end, kept);
}

void DraftCache::checkpoint(int lane) {
    if (copies_.empty()) return;
    ggml_backend_tensor_copy(lanes_[lane], copies_[lane]);
    saved_[lane] = held_[lane];
}

template <class Visit>
void DraftCache::for_each_run(int lane, Visit visit) const {
    for (const bool copy : {false, true}) {
        const int slots = std::min((copy ? saved_ : held_)[lane].end, ring_);
        for (int i = 0; i < 2 * shape_.layers && slots; i++) {
            visit((copy ? copies_ : lanes_)[lane], i * all_->nb[2] + (shape_.block + 1) * all_->nb[1],
                  slots * all_->nb[1]);
        }
    }
}

std::vector<uint8_t> DraftCache::save(int lane) const {
    const Range ranges[] = {held_[lane], saved_[lane]};
    size_t end = sizeof(ranges), total = end;
    for_each_run(lane, [&](ggml_tensor*, size_t, size_t bytes) { total += bytes; });
    std::vector<uint8_t> saved(total);
    std::memcpy(saved.data(), ranges, sizeof(ranges));
    for_each_run(lane, [&](ggml_tensor* tensor, size_t offset, size_t bytes) {
        ggml_backend_tensor_get(tensor, &saved[end], offset, bytes);
        end += bytes;
    });
    return saved;
}

int DraftCache::restore(int lane, std::span<const uint8_t> saved) {
    Range ranges[2];
    std::memcpy(ranges, saved.data(), sizeof(ranges));
    held_[lane] = ranges[0], saved_[lane] = ranges[1];
    size_t end = sizeof(ranges);
    for_each_run(lane, [&](ggml_tensor* tensor, size_t offset, size_t bytes) {
        ggml_backend_tensor_set(tensor, &saved[end], offset, bytes);
        end += bytes;
    });
    return held_[lane].end;
}

}  // namespace pydflash
