// The end of every scan on the host: logits become entries of a short sorted list.
#pragma once

#include <vector>

#include "kernels/cpu/isa_kernels.h"
#include "kernels/kernels.h"

namespace pydflash {

// One row's best keys so far, in order, and its sum of exponentials.
struct Best {
    std::vector<Key> keys;
    ExpSum sum;

    explicit Best(int k) : keys(k) {}

    void offer(Key key);
    void merge(const Best& other);

    // Takes in the products for the tokens first..first + count, from a tile that it overwrites.
    void reduce(const TopK& args, int row, float* products, int first, int count);

    void write(const TopK& args, int row) const;
};

// What `reduce` makes of one product.
struct Scored {
    float logit;
    Key key;
};

Scored score_token(const TopK& args, int row, int token, float product);

// Follows the best candidate from a sequence's anchor. `fill(row, p)` may compute the pairs that are read
// next.
template <class Fill>
void walk(const Lattice& args, int sequence, Fill fill) {
    for (int row = sequence * args.positions, p = 0; row < (sequence + 1) * args.positions; row++) {
        fill(row, p);
        const Draw draw = args.sampling.draw(row);
        const float* pairs = args.pairs + (static_cast<size_t>(row) * args.k + p) * args.k;
        Key best = 0;
        for (int c = 0; c < args.k; c++) {
            const float rank =
                draw.rank(args.score(row, c, pairs[c]), args.id_map(args.ids[row * args.k + c]));
            best = std::max(best, make_key(rank, c));
        }
        args.write_pick(row, p, key_id(best));
        p = key_id(best);
    }
}

}  // namespace pydflash
