// An indexer in two kernels: one scores a row's blocks, and the other lists the cells of the best. A thread
// works a score out alone, column by column and then head by head, so no grid changes its bits.
#include "kernels/cuda/pass/row_values.cuh"
#include "kernels/cuda/pass/sparse_attention.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kScoreThreads = 128;
constexpr int kMostScoreBlocks = 128;  // thread blocks for one row. Each thread then takes several scores
constexpr int kHeadsAtOnce = 4;        // that share one reading of a key
constexpr int kChoiceThreads = 512;
constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;

__device__ __forceinline__ float lightning_score(const IndexerLaunch& indexer, int row, int cell) {
    const int width = indexer.keys.cols;
    const float *queries = indexer.q.at(row, 0), *weights = indexer.weights.at(row, 0);
    float score = 0;
    for (int first = 0; first < indexer.heads; first += kHeadsAtOnce) {
        float products[kHeadsAtOnce] = {};
        for (int col = 0; col < width; col += 8) {
            const Eight key = read_cell(indexer.keys, cell, col);
#pragma unroll
            for (int i = 0; i < kHeadsAtOnce; i++) {
                if (first + i < indexer.heads)
                    products[i] =
                        add_products(products[i], load_eight(queries + (first + i) * width + col), key);
            }
        }
#pragma unroll
        for (int i = 0; i < kHeadsAtOnce; i++) {
            if (first + i < indexer.heads) score = fmaf(fmaxf(products[i], 0), weights[first + i], score);
        }
    }
    return score;
}

__device__ __forceinline__ float block_maximum(const IndexerLaunch& indexer, const Batch& batch, int row,
                                               int head, int block) {
    const float* query = indexer.q.at(row, 0) + head * indexer.keys.cols;
    float best = -INFINITY;
    for (int position = block * indexer.block; position < (block + 1) * indexer.block; position++) {
        const int cell = batch.cell(indexer, batch[batch.texts][row], position);
        float product = 0;
        for (int col = 0; col < indexer.keys.cols; col += 8)
            product = add_products(product, load_eight(query + col), read_cell(indexer.keys, cell, col));
        best = fmaxf(best, product);
    }
    return best;
}

// The grid's axes are the blocks of positions, the choices and the rows.
__global__ void __launch_bounds__(kScoreThreads)
    score_blocks(const __grid_constant__ IndexerLaunch indexer, const Batch* batch, int first_row) {
    pdl_wait_and_trigger();
    const int row = first_row + blockIdx.z, choice = blockIdx.y;
    if (row >= batch->rows.size) return;
    const int blocks = indexer.blocks(batch->row(row).position);
    if (blocks <= indexer.top) return;
    float* scores = indexer.scores_of(row, choice);
    for (int block = blockIdx.x * kScoreThreads + threadIdx.x; block < blocks;
         block += gridDim.x * kScoreThreads) {
        if (indexer.kind == IndexerLaunch::kLightning) {
            const int last = (block + 1) * indexer.block - 1;
            scores[block] =
                lightning_score(indexer, row, batch->cell(indexer, (*batch)[batch->texts][row], last));
        } else {
            scores[block] = block_maximum(indexer, *batch, row, choice, block);
        }
    }
}

// A threshold that the keys of exactly `top` scores reach, by a radix select from the highest digit down.
// There is one because no two keys are equal. `top` is from 1 to `count`.
__device__ __forceinline__ Key threshold_of_best(const float* scores, int count, int top) {
    __shared__ int counts[kDigits];
    Key threshold = 0, known = 0;  // its digits so far, and their bits
    for (int shift = 64 - kDigitBits; shift >= 0; shift -= kDigitBits) {
        __syncthreads();
        if (threadIdx.x < kDigits) counts[threadIdx.x] = 0;
        __syncthreads();
        for (int i = threadIdx.x; i < count; i += kChoiceThreads) {
            const Key key = make_key(scores[i], i);
            if ((key & known) == threshold) atomicAdd(&counts[key >> shift & (kDigits - 1)], 1);
        }
        __syncthreads();
        int digit = kDigits - 1;
        for (; counts[digit] < top; digit--) top -= counts[digit];
        threshold |= static_cast<Key>(digit) << shift;
        known |= static_cast<Key>(kDigits - 1) << shift;
        if (counts[digit] == top) break;  // all keys that start so are among the best
    }
    return threshold;
}

struct Tally {
    int before, all;
};

// How many of the block's threads say yes.
__device__ __forceinline__ Tally tally(bool yes) {
    __shared__ int of_warps[kChoiceThreads / 32];
    const unsigned votes = __ballot_sync(kAllLanes, yes);
    __syncthreads();
    if (lane_id() == 0) of_warps[warp_id()] = __popc(votes);
    __syncthreads();
    Tally found{__popc(votes & ((1u << lane_id()) - 1)), 0};
    for (int warp = 0; warp < kChoiceThreads / 32; warp++) {
        if (warp < warp_id()) found.before += of_warps[warp];
        found.all += of_warps[warp];
    }
    return found;
}

// A thread block makes one choice of one row.
__global__ void __launch_bounds__(kChoiceThreads)
    choose_cells(const __grid_constant__ IndexerLaunch indexer, const Batch* batch, int first_row) {
    pdl_wait_and_trigger();
    const int row = first_row + blockIdx.y, choice = blockIdx.x;
    if (row >= batch->rows.size) return;
    const RowText text = (*batch)[batch->texts][row];
    const int last = batch->row(row).position, blocks = indexer.blocks(last);
    int32_t* const cells = indexer.chosen(row, choice) + 1;

    int count = 0;
    const bool drops = blocks > indexer.top;
    if (drops && indexer.top > 0) {
        const float* scores = indexer.scores_of(row, choice);
        const Key threshold = threshold_of_best(scores, blocks, indexer.top);
        for (int first = 0; first < blocks; first += kChoiceThreads) {
            const int block = first + threadIdx.x;
            const bool kept = block < blocks && make_key(scores[block], block) >= threshold;
            const Tally others = tally(kept);
            for (int i = 0; kept && i < indexer.block; i++)
                cells[count + others.before * indexer.block + i] =
                    batch->cell(indexer, text, block * indexer.block + i);
            count += others.all * indexer.block;
        }
    }
    const int rest = drops ? blocks * indexer.block : 0;  // all positions from here on are kept
    for (int position = rest + threadIdx.x; position <= last; position += kChoiceThreads)
        cells[count + position - rest] = batch->cell(indexer, text, position);
    if (threadIdx.x == 0) cells[-1] = count + last + 1 - rest;
}

}  // namespace

void launch_indexer(const Target& target, const IndexerLaunch& indexer) {
    const int score_blocks_of_row = std::min(ceil_div(indexer.max_blocks, kScoreThreads), kMostScoreBlocks);
    for (int first = 0; first < target.rows; first += IndexerLaunch::kRowsAtOnce) {
        const int rows = std::min(target.rows - first, IndexerLaunch::kRowsAtOnce);
        if (indexer.max_blocks > indexer.top)
            target.queue.launch(score_blocks, dim3(score_blocks_of_row, indexer.choices(), rows),
                                kScoreThreads, 0, indexer, target.batch, first);
        target.queue.launch(choose_cells, dim3(indexer.choices(), rows), kChoiceThreads, 0, indexer,
                            target.batch, first);
    }
}

}  // namespace pydflash::cuda
