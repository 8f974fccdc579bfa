// Trees in llama.cpp's attention cache.
//
// Each leaf of a tree gets a sequence id. A node carries the ids of the leaves below it, so it sees its
// ancestors and no other node, and every committed cell carries all of its lane's ids. llama.cpp's own seq_cp
// and seq_rm scan the whole cache for each id; here one scan serves them all.
#pragma once

#include <span>

#include "pydflash/tree.h"

struct llama_memory_i;
class llama_kv_cells;

namespace pydflash {

class Branches {
public:
    // Lane l is sequence l. The other ids are shared out among the lanes.
    Branches(llama_memory_i* memory, int lanes);

    // False where the memory is of a kind that cannot hold a tree.
    bool possible() const { return !caches_.empty(); }
    int max_leaves() const { return max_leaves_; }

    // The ids of each node, for a tree with at most `leaves` leaves; the anchor takes those that are spare.
    std::vector<std::vector<int32_t>> label(int lane, const Tree& tree, int leaves);

    // Gives `path` to the lane, and marks the other nodes for sweep(). The anchor stands at `position`.
    void keep(int lane, int position, const Tree& tree, const std::vector<std::vector<int32_t>>& ids,
              std::span<const int> path);
    void sweep();

    // Takes the lane's leaf ids off every cell.
    void release(int lane) { share(lane, 0); }

    // Takes them off the cells that the lane has left.
    void refresh(int lane) { share(lane, shared_[lane]); }

private:
    int leaf(int lane, int i) const { return (i + 1) * lanes_ + lane; }
    void share(int lane, int leaves);

    llama_memory_i* memory_;
    std::vector<llama_kv_cells*> caches_;
    int lanes_, max_leaves_;
    std::vector<int> shared_;  // how many of each lane's leaf ids its cells carry
    bool marked_ = false;
};

}  // namespace pydflash
