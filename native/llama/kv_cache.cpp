#include "llama/kv_cache.h"

#include <llama-kv-cache-iswa.h>
#include <llama-kv-cache.h>
#include <llama-memory-hybrid-iswa.h>
#include <llama-memory-hybrid.h>
#include <llama-memory-recurrent.h>

#include <numeric>

#include "core/checks.h"

namespace pydflash {
namespace {

// Without checkpoints, only whole slots are copied. A GPU moves so many of their positions at a time.
constexpr int kStagedPositions = 256;

// So much of a whole slot can leave a GPU without waiting for the host to store it.
constexpr size_t kMostBufferedBytes = 512 << 20;

// A class that derives from one that we know has more in it.
template <class Memory>
Memory* exactly(llama_memory_i* memory) {
    return typeid(*memory) == typeid(Memory) ? static_cast<Memory*>(memory) : nullptr;
}

// llama.cpp keeps a cache's window private, and its model's settings do not say which cache has one. An
// explicit instantiation may name private members.
std::pair<int, llama_swa_type> window_of(const llama_kv_cache& cache);

template <auto kSize, auto kType>
struct WindowReader {
    friend std::pair<int, llama_swa_type> window_of(const llama_kv_cache& cache) {
        return {cache.*kSize, cache.*kType};
    }
};
template struct WindowReader<&llama_kv_cache::n_swa, &llama_kv_cache::swa_type>;

size_t total_bytes(std::span<const Region> regions) {
    size_t total = 0;
    for (const Region& region : regions) total += region.bytes();
    return total;
}

}  // namespace

CellTable::CellTable(const llama_kv_cache& cache, Executor& executor, int slots, int positions)
    : cache_(cache),
      executor_(executor),
      positions_(positions),
      table_(executor.allocate(sizeof(int32_t) * slots * positions)),
      slots_(slots) {}

int CellTable::size() const {
    return cache_.get_size();
}

Mask CellTable::mask() const {
    const auto [size, type] = window_of(cache_);
    if (type == LLAMA_SWA_TYPE_NONE) return {};
    require<Unsupported>(type == LLAMA_SWA_TYPE_STANDARD || type == LLAMA_SWA_TYPE_CHUNKED,
                         "its sliding window is of a kind that pydflash has no kernels for");
    return {.window = size, .chunked = type == LLAMA_SWA_TYPE_CHUNKED};
}

int32_t* CellTable::on_device(int slot) const {
    return static_cast<int32_t*>(table_.get()) + static_cast<size_t>(slot) * positions_;
}

void CellTable::upload(int slot, int from) {
    const std::vector<int32_t>& cells = slots_[slot].cells;
    executor_.upload(on_device(slot) + from, cells.data() + from, (cells.size() - from) * sizeof(int32_t));
}

std::vector<int32_t> CellTable::reserve(int index, int rows) {
    Slot& slot = slots_[index];
    const int cells = size(), first_cell = cache_.get_stream(index) * cells;
    while (std::ssize(slot.free) < rows)
        slot.free.push_back(slot.used < cells ? first_cell + slot.used++ : slot.cells.at(slot.oldest++));
    return {slot.free.begin(), slot.free.begin() + rows};
}

void CellTable::commit(int index, std::span<const int> path) {
    Slot& slot = slots_[index];
    const int length = slot.cells.size(), rows = path.empty() ? 0 : path.back() + 1;
    std::vector<int32_t> rejected;
    for (int row = 0, taken = 0; row < rows; row++) {
        const bool on_path = path[taken] == row;
        (on_path ? slot.cells : rejected).push_back(slot.free[row]);
        taken += on_path;
    }
    slot.free.erase(slot.free.begin(), slot.free.begin() + rows);
    slot.free.insert(slot.free.begin(), rejected.begin(), rejected.end());
    upload(index, length);
}

void CellTable::rewind(int index, int kept) {
    if (kept == 0) return refill(index, 0, 0);
    Slot& slot = slots_[index];
    in_range<std::logic_error>("the tokens that a cache keeps", kept, slot.oldest, length(index));
    slot.free.insert(slot.free.begin(), slot.cells.begin() + kept, slot.cells.end());
    slot.cells.resize(kept);
}

void CellTable::refill(int index, int oldest, int length) {
    Slot& slot = slots_[index] = {oldest, length - oldest, std::vector<int32_t>(length)};
    std::iota(slot.cells.begin() + oldest, slot.cells.end(), cache_.get_stream(index) * size());
    upload(index, oldest);
}

void CellTable::add_regions(int slot, int begin, int end, std::vector<Region>& regions) const {
    for (const Matrix& tensor : tensors)
        regions.push_back(
            {const_cast<void*>(tensor.data), tensor.stride, end - begin, on_device(slot) + begin});
}

MemoryParts::MemoryParts(llama_memory_i* memory, Executor& executor, int slots, int positions, int window)
    : executor_(executor), slots_(slots), window_(window) {
    if (auto* hybrid = exactly<llama_memory_hybrid>(memory)) {
        memory = hybrid->get_mem_attn();
    } else if (auto* sliding_hybrid = exactly<llama_memory_hybrid_iswa>(memory)) {
        memory = sliding_hybrid->get_mem_attn();
    }
    if (auto* cache = exactly<llama_kv_cache>(memory)) {
        tables.emplace_back(*cache, executor, slots, positions);
    } else if (auto* both = exactly<llama_kv_cache_iswa>(memory)) {
        for (llama_kv_cache* part : {both->get_base(), both->get_swa()})
            tables.emplace_back(*part, executor, slots, positions);
    }
    require<Unsupported>(!tables.empty() || exactly<llama_memory_recurrent>(memory),
                         "it has sparse attention, or another kind of cache that pydflash's kernels lack");
}

void MemoryParts::find_tensors(const RowGraph& graph) {
    for (const RowGraph::Node& node : graph.nodes) {
        if (const auto* layer = std::get_if<DeltaLaunch>(&node.work)) {
            const int size = layer->heads * layer->width * layer->width,
                      kept = layer->channels() * (layer->taps - 1);
            states_.push_back({layer->states, size, size});
            states_.push_back({layer->conv_states, kept, kept});
        } else if (const auto* layer = std::get_if<RecurrenceLaunch>(&node.work)) {
            states_.push_back({layer->states, layer->slot_stride, int64_t{layer->rows()} * layer->width});
        } else if (const auto* attention = std::get_if<AttentionLaunch>(&node.work)) {
            tables[attention->cache].last_keys = attention->keys;
            tables[attention->cache].last_values = attention->values;
        }
        for (const Step& store : node.stores) {
            if (store.op == Op::kStoreCache)
                tables[store.store_cache.cache].tensors.push_back(store.store_cache.cells);
        }
    }
}

int MemoryParts::room() const {
    if (tables.empty()) return INT32_MAX;
    const int cells = tables.back().size();
    return cells < tables.front().size() ? cells - window_ : cells;
}

void MemoryParts::rewind(int slot, int kept) {
    for (CellTable& table : tables) table.rewind(slot, kept);
}

std::vector<Region> MemoryParts::regions(int slot, SlotState::Extent extent, int oldest, int length) const {
    std::vector<Region> all;
    if (extent == SlotState::kWhole && !tables.empty()) tables[0].add_regions(slot, 0, length, all);
    if (tables.size() > 1) tables[1].add_regions(slot, oldest, length, all);
    for (const State& state : states_)
        all.push_back({state.first + slot * state.slot_stride, sizeof(float) * state.size});
    return all;
}

size_t MemoryParts::state_bytes(int slot) const {
    return total_bytes(
        regions(slot, SlotState::kWhole, oldest(slot), tables.empty() ? 0 : tables[0].length(slot)));
}

size_t MemoryParts::usual_snapshot_bytes() const {
    const int window = tables.empty() ? 0 : std::min(window_, tables.back().size());
    const size_t checkpoint = total_bytes(regions(0, SlotState::kCheckpoint, 0, window));
    return checkpoint ? checkpoint : total_bytes(regions(0, SlotState::kWhole, 0, kStagedPositions));
}

size_t MemoryParts::staging_bytes() const {
    return executor_.on_host() ? 0 : kStagedBlocks * snapshot_block_bytes(usual_snapshot_bytes());
}

// All slots may reach a checkpoint in one pass, and a lone prompt has up to four near its end.
void MemoryParts::expect_snapshots(int length) {
    if (snapshots_) return;
    const size_t usual = usual_snapshot_bytes();
    const size_t whole = std::min(total_bytes(regions(0, SlotState::kWhole, 0, length)), kMostBufferedBytes);
    snapshots_ =
        executor_.snapshots(usual, std::max<int>(slots_ + 3, whole / std::max<size_t>(usual, 1) + 1));
}

SlotState MemoryParts::save(int slot, int length, SlotState::Extent extent) {
    expect_snapshots(0);
    const int first = extent == SlotState::kWhole ? oldest(slot) : std::max(oldest(slot), length - window_);
    const std::vector<Region> parts = regions(slot, extent, first, length);
    return {extent, length, first, total_bytes(parts), snapshots_->save(parts)};
}

void MemoryParts::restore(int slot, const SlotState& state) {
    if (!tables.empty() && state.extent == SlotState::kWhole) tables[0].refill(slot, 0, state.length);
    if (!tables.empty() && state.extent == SlotState::kCheckpoint) tables[0].rewind(slot, state.length);
    if (tables.size() > 1) tables[1].refill(slot, state.oldest, state.length);
    snapshots_->restore(state.data, regions(slot, state.extent, state.oldest, state.length));
}

}  // namespace pydflash
