// An indexer's scores, and attention over the cells that it has chosen. A score depends on its query and key
// alone. Attention takes a row's cells in tiles, from the first that was chosen on.
#include "kernels/cpu/isa/key_tiles.h"

namespace pydflash::PYDFLASH_ISA {
namespace {

// Copies `count` heads, each times `factor` and padded with zeros as the keys are.
void copy_queries(const float* from, int count, float factor, const Side& keys, float* to) {
    const int width = keys.cache.cols;
    for (int head = 0; head < count; head++) {
        for (int i = 0; i < keys.padded; i++)
            to[head * keys.padded + i] = i < width ? from[head * width + i] * factor : 0;
    }
}

// A row's queries, and a tile of its text's keys.
class BlockScorer {
public:
    BlockScorer(const Worker& worker, const IndexerLaunch& indexer, int row)
        : batch_(worker.batch),
          indexer_(indexer),
          row_(row),
          keys_(indexer.keys, 0, worker.scratch),
          queries_(keys_.floats + kLanes * keys_.padded) {
        copy_queries(indexer.q.at(row, 0), indexer.heads, 1, keys_, queries_);
    }

    void lightning(int first, int end) const {
        const float* weights = indexer_.weights.at(row_, 0);
        for (int block = first; block < end; block += kLanes) {
            const int count = min(kLanes, end - block);
            read_keys((block + 1) * indexer_.block - 1, indexer_.block, count);
            Floats sums{};
            for (int head = 0; head < indexer_.heads; head++)
                sums = fma(max(products(head), Floats{}), splat(weights[head]), sums);
            __builtin_memcpy(indexer_.scores_of(row_, 0) + block, &sums, count * sizeof(float));
        }
    }

    void block_maximum(int first, int end) const {
        for (int block = first; block < end; block++) {
            for (int member = 0; member < indexer_.block; member += kLanes) {
                const int count = min(kLanes, indexer_.block - member);
                read_keys(block * indexer_.block + member, 1, count);
                for (int head = 0; head < indexer_.heads; head++) {
                    const float best = largest(counting() < count ? products(head) : splat(-INFINITY));
                    float& score = indexer_.scores_of(row_, head)[block];
                    score = member ? max(score, best) : best;
                }
            }
        }
    }

private:
    void read_keys(int position, int step, int count) const {
        for (int i = 0; i < count; i++)
            keys_.read(i, batch_.cell(indexer_, batch_[batch_.texts][row_], position + i * step));
    }

    PYDFLASH_INLINE Floats products(int head) const {
        return scores_of(queries_ + head * keys_.padded, keys_.floats, keys_.padded);
    }

    const Batch& batch_;
    const IndexerLaunch& indexer_;
    const int row_;
    const Side keys_;
    float* const queries_;
};

}  // namespace

void score_blocks(const Worker& worker, const IndexerLaunch& indexer, int row, int first, int end) {
    const BlockScorer scorer(worker, indexer, row);
    switch (indexer.kind) {
        case IndexerLaunch::kLightning: return scorer.lightning(first, end);
        case IndexerLaunch::kBlockMaximum: return scorer.block_maximum(first, end);
    }
}

void sparse_attention(const Worker& worker, const SparseAttentionLaunch& launch, int row, int first_head,
                      int heads) {
    const int key_head = first_head / launch.group, width = launch.values.cols;
    const Side keys(launch.keys, key_head, worker.scratch);
    const Side values(launch.values, key_head, keys.floats + kKeyTile * keys.padded);
    float* queries = values.floats + kKeyTile * values.padded;
    float* sums = queries + heads * keys.padded;
    copy_queries(launch.q.at(row, first_head * launch.keys.cols), heads, launch.scale * kLog2E, keys,
                 queries);
    __builtin_memset(sums, 0, heads * values.padded * sizeof(float));

    // A sink is a key whose value is zero.
    Softmax softmaxes[kQueriesPerTask];
    for (int i = 0; i < heads && launch.sinks.data; i++)
        softmaxes[i] = {kLog2E * *launch.sinks.at(0, first_head + i), Floats{1}};

    const int32_t* chosen = launch.chosen(row, key_head);
    const int32_t count = chosen[0], *cells = chosen + 1;
    const size_t key_bytes = ggml_row_size(launch.keys.type, launch.keys.cols);
    const size_t value_bytes = ggml_row_size(launch.values.type, width);
    for (int tile = 0; tile < count; tile += kKeyTile) {
        const int end = min(count, tile + kKeyTile);
        for (int i = tile; i < end; i++) {
            if (i + kKeyTile < count) {
                keys.prefetch(cells[i + kKeyTile], key_bytes);
                values.prefetch(cells[i + kKeyTile], value_bytes);
            }
            keys.read(i - tile, cells[i]);
            values.read(i - tile, cells[i]);
        }
        for (int i = 0; i < heads; i++)
            softmaxes[i].add_tile(queries + i * keys.padded, keys, values, 0, end - tile, /*soft_cap=*/0,
                                  /*slope=*/0, /*distance=*/0, sums + i * values.padded);
    }

    for (int i = 0; i < heads; i++) {
        float* out = launch.out.at(row, (first_head + i) * width);
        const float inverse = 1 / total(softmaxes[i].weight_sums);
        for (int j = 0; j < width; j++) out[j] = sums[i * values.padded + j] * inverse;
    }
}

}  // namespace pydflash::PYDFLASH_ISA
