#include "llama/kv_cache.h"

#include <llama-kv-cache-dsa-iswa.h>
#include <llama-kv-cache-dsa.h>
#include <llama-kv-cache-iswa.h>
#include <llama-kv-cache-msa.h>
#include <llama-kv-cache.h>
#include <llama-memory-hybrid-idx.h>
#include <llama-memory-hybrid-iswa.h>
#include <llama-memory-hybrid.h>
#include <llama-memory-recurrent.h>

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

// A memory without its recurrent states and its indexer's keys, which find_tensors() learns of from the
// graph.
llama_memory_i* attention_part(llama_memory_i* memory) {
    if (auto* hybrid = exactly<llama_memory_hybrid>(memory)) return hybrid->get_mem_attn();
    if (auto* hybrid = exactly<llama_memory_hybrid_iswa>(memory)) return hybrid->get_mem_attn();
    if (auto* hybrid = exactly<llama_memory_hybrid_idx>(memory)) return hybrid->get_mem_attn();
    if (auto* sparse = exactly<llama_kv_cache_dsa>(memory)) return sparse->get_mla();
    if (auto* sparse = exactly<llama_kv_cache_msa>(memory)) return sparse->get_base();
    return memory;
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

}  // namespace

Mask AttentionCache::mask() const {
    const auto [size, type] = window_of(cache_);
    if (type == LLAMA_SWA_TYPE_NONE) return {};
    require<Unsupported>(type == LLAMA_SWA_TYPE_STANDARD || type == LLAMA_SWA_TYPE_CHUNKED,
                         "its sliding window is of a kind that pydflash has no kernels for");
    return {.window = size, .chunked = type == LLAMA_SWA_TYPE_CHUNKED};
}

MemoryParts::MemoryParts(const LlamaContext& context, Executor& executor)
    : executor_(executor), slots_(context.params.n_seq_max), window_(context.model().window()) {
    const auto add = [&](const llama_kv_cache& cache, int quota) {
        const int all = cache.get_size();  // which llama.cpp pads
        const int cells = quota == INT32_MAX ? std::min(all, context.n_ctx_pool + context.headroom) : all;
        const CellTable::Shape shape{slots_, context.n_ctx, cells, context.headroom, quota};
        tables.emplace_back(cache, executor, shape, context.model().dry_run());
    };
    llama_memory_i* memory = attention_part(context.memory());
    if (auto* cache = exactly<llama_kv_cache>(memory)) {
        add(*cache, INT32_MAX);
    } else if (auto* both = exactly<llama_kv_cache_iswa>(memory)) {
        add(*both->get_base(), INT32_MAX);
        add(*both->get_swa(), context.window_quota);
    } else if (auto* sparse_and_sliding = exactly<llama_kv_cache_dsa_iswa>(memory)) {
        add(*sparse_and_sliding->get_dsa()->get_mla(), INT32_MAX);
        add(*sparse_and_sliding->get_swa(), context.window_quota);
    }
    require<Unsupported>(!tables.empty() || exactly<llama_memory_recurrent>(memory),
                         "it has a kind of cache that pydflash's kernels lack");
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
    return tables.empty() ? INT32_MAX : tables.back().shape().quota - window_;
}

bool MemoryParts::has_room(const Demand& demand) const {
    return std::ranges::all_of(tables, [&](const CellTable& table) { return table.has_room(demand); });
}

void MemoryParts::rewind(int slot, int kept) {
    for (CellTable& table : tables) table.rewind(slot, kept);
}

std::vector<Region> MemoryParts::regions(int slot, SlotState::Extent extent, int oldest, int length) const {
    std::vector<Region> all;
    for (const CellTable& table : tables) {
        if (table.slides() || extent == SlotState::kWhole)
            table.add_regions(slot, table.slides() ? oldest : 0, length, all);
    }
    for (const State& state : states_)
        all.push_back({state.first + slot * state.slot_stride, sizeof(float) * state.size});
    return all;
}

size_t MemoryParts::state_bytes(int slot) const {
    return total_bytes(
        regions(slot, SlotState::kWhole, oldest(slot), tables.empty() ? 0 : tables[0].length(slot)));
}

size_t MemoryParts::usual_snapshot_bytes() const {
    const size_t checkpoint = total_bytes(regions(0, SlotState::kCheckpoint, 0, window_));
    return checkpoint ? checkpoint : total_bytes(regions(0, SlotState::kWhole, 0, kStagedPositions));
}

size_t MemoryParts::staging_bytes() const {
    return executor_.on_host() ? 0 : kStagedBlocks * snapshot_block_bytes(usual_snapshot_bytes());
}

size_t MemoryParts::table_bytes() const {
    return tables.empty() ? 0 : tables.size() * tables[0].shape().table_bytes();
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

void MemoryParts::restore(int slot, const SlotState& state, const RestoredPart& part) {
    std::vector<CellTable*> refilled;
    for (CellTable& table : tables) {
        if (table.slides() || state.extent == SlotState::kWhole) {
            refilled.push_back(&table);
            table.begin_refill(slot, table.slides() ? state.oldest : 0, state.length, part);
        } else {
            table.rewind(slot, state.length);
        }
    }
    snapshots_->restore(state.data, regions(slot, state.extent, state.oldest, state.length));
    for (CellTable* table : refilled) table->end_refill(slot);
}

Blob MemoryParts::to_blob(const SlotState& state) {
    return snapshots_->to_blob(state.data, regions(0, state.extent, state.oldest, state.length));
}

void MemoryParts::from_blob(StateReader& reader, SlotState& state) {
    StateReader::expect(!slides() || state.length - state.oldest <= tables.back().shape().quota);
    expect_snapshots(0);
    const std::vector<Region> parts = regions(0, state.extent, state.oldest, state.length);
    state.bytes = total_bytes(parts);
    state.data = snapshots_->from_blob(reader, parts);
}

// A GPU's next pass reads recurrent states before it waits for the kernel ahead of it, hence the wait here.
void MemoryParts::clone(int slot, int source) {
    for (CellTable& table : tables) table.share(slot, source);
    for (const State& state : states_) {
        const RowCopy whole{0, 0};
        executor_.copy_rows(state.first + slot * state.slot_stride, state.first + source * state.slot_stride,
                            state.size, {&whole, 1});
    }
    if (!states_.empty()) executor_.wait();
}

}  // namespace pydflash
