#include "kernels/cpu/indexer.h"

#include <algorithm>

#include "kernels/scoring.h"

namespace pydflash {

void choose_cells(const Batch& batch, const IndexerLaunch& indexer, int row, int choice) {
    const RowText& text = batch[batch.texts][row];
    const int last = batch.row(row).position, blocks = indexer.blocks(last);
    int32_t* const out = indexer.chosen(row, choice);
    int count = 0;
    const auto keep = [&](int begin, int end) {
        for (int position = begin; position < end; position++)
            out[++count] = batch.cell(indexer, text, position);
    };

    if (blocks <= indexer.top) {
        keep(0, blocks * indexer.block);
    } else if (indexer.top > 0) {
        // No two keys are equal, so exactly `top` reach the threshold.
        const float* scores = indexer.scores_of(row, choice);
        std::vector<Key> keys(blocks);
        for (int block = 0; block < blocks; block++) keys[block] = make_key(scores[block], block);
        const auto threshold = keys.end() - indexer.top;
        std::ranges::nth_element(keys, threshold);
        for (int block = 0; block < blocks; block++) {
            if (make_key(scores[block], block) >= *threshold)
                keep(block * indexer.block, (block + 1) * indexer.block);
        }
    }
    keep(blocks * indexer.block, last + 1);
    out[0] = count;
}

}  // namespace pydflash
