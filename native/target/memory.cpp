#include "target/memory.h"

#include <llama-kv-cache-iswa.h>
#include <llama-kv-cache.h>
#include <llama-memory-hybrid-iswa.h>
#include <llama-memory-hybrid.h>
#include <llama-memory-recurrent.h>

#include "core/checks.h"

namespace pydflash {
namespace {

llama_kv_cells& cells_of(llama_kv_cache& cache, int lane) {
    return const_cast<llama_kv_cells&>(cache.get_cells(lane));
}

// A class that derives from one that we know has more in it.
template <class Memory>
Memory* exactly(llama_memory_i* memory) {
    return typeid(*memory) == typeid(Memory) ? static_cast<Memory*>(memory) : nullptr;
}

}  // namespace

CellTable::CellTable(llama_kv_cache& cache, Executor& executor, int lanes, int positions)
    : cache_(cache),
      executor_(executor),
      positions_(positions),
      table_(executor.allocate(sizeof(int32_t) * lanes * positions)),
      lanes_(lanes) {}

int CellTable::first_cell(int lane) const {
    return cache_.get_stream(lane) * cache_.get_size();
}

void CellTable::reload(int index) {
    Lane& lane = lanes_[index];
    const llama_kv_cells& cells = cells_of(cache_, index);
    lane.oldest = std::max(0, cells.seq_pos_min(index));
    lane.cells.resize(cells.seq_pos_max(index) + 1);
    lane.free.clear();
    for (int cell = cells.size() - 1, first = first_cell(index); cell >= 0; cell--) {
        (cells.is_empty(cell) ? lane.free.emplace_back() : lane.cells[cells.pos_get(cell)]) = first + cell;
    }
    upload(index, lane.oldest);
    lane.stale = false;
}

void CellTable::upload(int lane, int from) {
    const std::vector<int32_t>& cells = lanes_[lane].cells;
    int32_t* to = static_cast<int32_t*>(table_.get()) + static_cast<size_t>(lane) * positions_;
    executor_.upload(to + from, cells.data() + from, (cells.size() - from) * sizeof(int32_t));
}

std::vector<int32_t> CellTable::reserve(int index, int rows) {
    Lane& lane = lanes_[index];
    if (lane.stale) reload(index);
    while (std::ssize(lane.free) < rows) {
        lane.free.insert(lane.free.begin(), lane.cells.at(lane.oldest++));
        cells_of(cache_, index).rm(lane.free.front() - first_cell(index));
    }
    return {lane.free.rbegin(), lane.free.rbegin() + rows};
}

void CellTable::commit(int index, int length, std::span<const int32_t> reserved, std::span<const int> path) {
    Lane& lane = lanes_[index];
    llama_kv_cells& cells = cells_of(cache_, index);
    for (int row : path) {
        const int cell = reserved[row] - first_cell(index);
        cells.pos_set(cell, lane.cells.size());
        cells.seq_add(cell, index);
        lane.cells.push_back(reserved[row]);
    }
    const auto taken = [&](int32_t cell) { return !cells.is_empty(cell - first_cell(index)); };
    lane.free.erase(std::remove_if(lane.free.end() - reserved.size(), lane.free.end(), taken),
                    lane.free.end());
    upload(index, length);
}

// llama.cpp searches from the lowest cell that it has freed itself.
void CellTable::restart(int lane) {
    llama_kv_cells& cells = cells_of(cache_, lane);
    cells.pos_set(0, 0);
    cells.seq_add(0, lane);
    cache_.seq_rm(lane, -1, -1);
}

MemoryParts::MemoryParts(llama_memory_i* memory, Executor& executor, int lanes, int positions) {
    if (auto* hybrid = exactly<llama_memory_hybrid>(memory)) {
        memory = hybrid->get_mem_attn(), recurrent = hybrid->get_mem_recr();
    } else if (auto* sliding_hybrid = exactly<llama_memory_hybrid_iswa>(memory)) {
        memory = sliding_hybrid->get_mem_attn(), recurrent = sliding_hybrid->get_mem_recr();
    }
    if (auto* cache = exactly<llama_kv_cache>(memory)) {
        tables.emplace_back(*cache, executor, lanes, positions);
    } else if (auto* both = exactly<llama_kv_cache_iswa>(memory)) {
        for (llama_kv_cache* part : {both->get_base(), both->get_swa()})
            tables.emplace_back(*part, executor, lanes, positions);
    }
    require<Unsupported>(!tables.empty(), "its cache is of a kind that pydflash has no kernels for");
}

int MemoryParts::state_of(int lane) {
    if (!recurrent) return 0;
    auto& cells = recurrent->cells;
    if (cells[lane].tail < 0) {
        const int free =
            std::ranges::find_if(cells, &llama_memory_recurrent::mem_cell::is_empty) - cells.begin();
        cells[lane].tail = cells[free].src = free;
        cells[free].seq_id = {lane};
        cells[free].pos = 0;
        recurrent->used++;
    }
    return cells[lane].tail;
}

void MemoryParts::set_length(int lane, int length) {
    if (recurrent) recurrent->cells[state_of(lane)].pos = length - 1;
}

}  // namespace pydflash
