#include "target/branches.h"

#include <llama-kv-cache-iswa.h>
#include <llama-kv-cache.h>

#include <algorithm>
#include <utility>

namespace pydflash {
namespace {

constexpr int kRejected = LLAMA_MAX_SEQ - 1;

}  // namespace

Branches::Branches(llama_memory_i* memory, int lanes)
    : memory_(memory), lanes_(lanes), max_leaves_((kRejected - lanes) / lanes), shared_(lanes) {
    const auto add = [&](const llama_kv_cache* cache) {
        caches_.push_back(const_cast<llama_kv_cells*>(&cache->get_cells(0)));
    };
    if (max_leaves_ < 2) return;
    if (const auto* cache = dynamic_cast<llama_kv_cache*>(memory)) add(cache);
    if (const auto* both = dynamic_cast<llama_kv_cache_iswa*>(memory))
        add(both->get_base()), add(both->get_swa());
}

// Makes the lane's first `leaves` ids, and no others, stand wherever its own does.
void Branches::share(int lane, int leaves) {
    const int most = std::max(leaves, shared_[lane]);
    for (llama_kv_cells* cells : caches_) {
        for (uint32_t i = 0, end = cells->used_max_p1(); i < end && most; i++) {
            const bool mine = cells->seq_has(i, lane);
            if (leaves == shared_[lane] && mine == cells->seq_has(i, leaf(lane, 0))) continue;
            for (int j = 0; j < most; j++) {
                const bool wanted = mine && j < leaves, held = cells->seq_has(i, leaf(lane, j));
                if (wanted && !held) cells->seq_add(i, leaf(lane, j));
                if (held && !wanted) cells->seq_rm(i, leaf(lane, j));
            }
        }
    }
    shared_[lane] = leaves;
}

std::vector<std::vector<int32_t>> Branches::label(int lane, const Tree& tree, int leaves) {
    share(lane, std::max(leaves, shared_[lane]));
    std::vector<std::vector<int32_t>> ids(tree.size());
    for (int node = tree.size() - 1, used = 0; node > 0; node--) {
        if (ids[node].empty()) ids[node] = {leaf(lane, used++)};
        std::vector<int32_t>& above = ids[tree.parents[node]];
        above.insert(above.end(), ids[node].begin(), ids[node].end());
    }
    ids[0] = {lane};
    for (int j = 0; j < leaves; j++) ids[0].push_back(leaf(lane, j));
    return ids;
}

void Branches::keep(int lane, int position, const Tree& tree, const std::vector<std::vector<int32_t>>& ids,
                    std::span<const int> path) {
    for (llama_kv_cells* cells : caches_) {
        for (uint32_t i = 0, end = cells->used_max_p1(); i < end; i++) {
            if (cells->is_empty(i) || cells->pos_get(i) < position) continue;
            for (int node = 0; node < tree.size(); node++) {
                if (position + tree.depths[node] != cells->pos_get(i) || !cells->seq_has(i, ids[node][0]))
                    continue;
                // With only the lane's id left, the next share() finds the cell.
                const int owner = std::ranges::count(path, node) ? lane : kRejected;
                if (!cells->seq_has(i, owner)) cells->seq_add(i, owner);
                for (int32_t id : ids[node]) {
                    if (id != owner) cells->seq_rm(i, id);
                }
                break;
            }
        }
    }
    marked_ = true;
}

// Through llama.cpp, which then knows where the free cells are.
void Branches::sweep() {
    if (std::exchange(marked_, false)) memory_->seq_rm(kRejected, -1, -1);
}

}  // namespace pydflash
