#include "runtime/cell_table.h"

#include <numeric>
#include <utility>

#include "core/checks.h"

namespace pydflash {

CellTable::CellTable(Executor& executor, const Shape& shape, bool dry_run)
    : executor_(executor),
      shape_(shape),
      table_(executor.allocate(dry_run ? 0 : shape.table_bytes())),
      new_cells_(executor.allocate(dry_run ? 0 : sizeof(int32_t) * kMaxPassRows)),
      slots_(shape.slots) {}

int CellTable::used() const {
    int cells = references_.size() - free_.size();
    for (const Slot& slot : slots_) cells -= slot.reserved.size();
    return cells;
}

// Slots that share a window's cells soon slide past them, so there each slot counts in full.
bool CellTable::has_room(const Demand& demand) const {
    int64_t needed = slides() ? 0 : used() + shape_.headroom;
    for (int slot = 0; slot < shape_.slots; slot++) {
        const int longest = std::max(length(slot), demand.lengths[slot]);
        if (slides()) {
            needed += longest ? std::min(longest + shape_.headroom, shape_.quota) : 0;
        } else if (slot != demand.sharing) {
            needed += longest - length(slot);
        }
    }
    return needed <= shape_.cells;
}

int32_t CellTable::take() {
    if (free_.empty()) {
        require<std::logic_error>(std::ssize(references_) < shape_.cells, "the KV cache has no free cell");
        references_.push_back(1);
        return references_.size() - 1;
    }
    const int32_t cell = free_.top();
    free_.pop();
    references_[cell] = 1;
    return cell;
}

void CellTable::release(std::span<const int32_t> cells) {
    for (int32_t cell : cells) {
        if (--references_[cell] == 0) free_.push(cell);
    }
}

int32_t* CellTable::on_device(int slot) const {
    return static_cast<int32_t*>(table_.get()) + static_cast<size_t>(slot) * shape_.positions;
}

void CellTable::upload(int slot, int from, std::span<const int32_t> cells) {
    executor_.upload(on_device(slot) + from, cells.data() + from, cells.subspan(from).size_bytes());
}

std::vector<int32_t> CellTable::reserve(int index, int rows) {
    Slot& slot = slots_[index];
    while (std::ssize(slot.reserved) < rows) {
        if (length(index) - slot.oldest + std::ssize(slot.reserved) == shape_.quota)
            release({&slot.cells.at(slot.oldest++), 1});
        slot.reserved.push_back(take());
    }
    return {slot.reserved.begin(), slot.reserved.begin() + rows};
}

// Each upload takes the host microseconds, so several slots' cells go in one, and the device deals them out.
void CellTable::commit(std::span<const Path> paths) {
    std::vector<int32_t> cells;
    std::vector<RowCopy> places;
    for (const auto& [index, rows] : paths) {
        Slot& slot = slots_[index];
        const int before = length(index);
        for (int row : rows) references_[slot.cells.emplace_back(slot.reserved[row])]++;
        release(slot.reserved);
        slot.reserved.clear();
        const bool joins = paths.size() > 2 && cells.size() + rows.size() <= kMaxPassRows;
        if (!joins) upload(index, before, slot.cells);
        for (int position = before; joins && position < length(index); position++) {
            places.push_back(
                {.to = index * shape_.positions + position, .from = static_cast<int>(cells.size())});
            cells.push_back(slot.cells[position]);
        }
    }
    if (cells.empty()) return;
    executor_.upload(new_cells_.get(), cells.data(), sizeof(int32_t) * cells.size());
    executor_.copy_rows(static_cast<float*>(table_.get()), static_cast<float*>(new_cells_.get()), 1, places);
}

std::vector<int32_t> CellTable::append(int slot, int rows) {
    std::vector<int32_t> cells = reserve(slot, rows);
    Path all{slot, std::vector<int>(rows)};
    std::iota(all.rows.begin(), all.rows.end(), 0);
    commit({&all, 1});
    return cells;
}

void CellTable::rewind(int index, int kept) {
    Slot& slot = slots_[index];
    if (kept > 0)
        in_range<std::logic_error>("the tokens that a cache keeps", kept, slot.oldest, length(index));
    release(std::exchange(slot.reserved, {}));
    release(std::span(slot.cells).subspan(std::max(kept, slot.oldest)));
    slot.cells.resize(kept);
    slot.oldest = std::min(slot.oldest, kept);
}

void CellTable::share(int index, int source) {
    rewind(index, 0);
    Slot& slot = slots_[index] = {oldest(source), slots_[source].cells};
    for (int32_t cell : std::span(slot.cells).subspan(slot.oldest)) references_[cell]++;
    upload(index, slot.oldest, slot.cells);
}

// The snapshot's rows for the kept positions also go to the unread cell, since other slots may share theirs.
void CellTable::begin_refill(int index, int oldest, int length, const RestoredPart& part) {
    const int kept = slides() ? 0 : std::min({part.begin, length, this->length(index)});
    const int end = std::clamp(part.end, std::max(kept, oldest), length);
    rewind(index, kept);
    Slot& slot = slots_[index];
    slot.oldest = oldest;
    slot.cells.resize(std::max(kept, oldest));
    while (this->length(index) < end) slot.cells.push_back(take());
    if (kept == 0 && end == length) return upload(index, oldest, slot.cells);

    const int32_t unread = take();
    slot.cells.resize(length, unread);
    references_[unread] += length - end;
    release({&unread, 1});
    std::vector<int32_t> written = slot.cells;
    std::fill_n(written.begin(), kept, unread);
    upload(index, oldest, written);
}

void CellTable::add_regions(int slot, int begin, int end, std::vector<Region>& regions) const {
    for (const Matrix& tensor : tensors)
        regions.push_back(
            {const_cast<void*>(tensor.data), tensor.stride, end - begin, on_device(slot) + begin});
}

}  // namespace pydflash
