// What the two bodies of the GEMM share: how a launch is cut into tiles, and how a tile's results are stored.
#pragma once

#include "kernels/cuda/pass/matmul.cuh"
#include "kernels/cuda/quants/all.cuh"

namespace pydflash::cuda {

constexpr int kGemmRows = 128;  // of weights in a tile
constexpr int kGemmWarps = kGemmRows / 16;
constexpr int kGemmSlabBytes = kGemmVectors * Activations::kVectorBytes;

// A stage of weights holds a whole chunk of most types, and a half or a quarter of one for the widest.
template <class D>
using GemmChunks = Chunks<D, std::min(kChunkWeightBytes<D>, 210)>;

struct GemmArgs {
    MatmulSegment segments[kMaxSegments];
    const Batch* batch;
    Choices choices;
    SortedChoices sorted;
    int most_rows;
    int count, cols;
    int blocks;   // of rows, in all segments. A block has a tile for each member of a cluster
    int cluster;  // thread blocks, which share their activations
    int split;
    bool adds_parts;

    // Shared memory starts with the stages of activations.
    int activation_stages, weight_stages, weight_stage_bytes;
    int weights_offset, scales_offset, barriers_offset, table_offset, sums_offset;
};

struct GemmTile {
    int segment;
    int row;                    // in its expert's matrix
    int expert_row;             // where that starts among all experts' rows
    int first_vector, vectors;  // with experts, a range of SortedChoices::vectors
    int first_part, end_part;
};

// A launch's tiles, in an order in which those that run at one time share most of what they read.
class GemmTiles {
public:
    // With experts, only after the PDL wait.
    __device__ __forceinline__ explicit GemmTiles(const GemmArgs& args)
        : args_(args), vectors_(min(args.batch->rows.size, args.most_rows)) {}

    __device__ __forceinline__ int count() const {
        return args_.blocks *
               (args_.choices.experts ? *args_.sorted.tile_count : vector_tiles() * parts_apart());
    }

    // `member` is a thread block's rank in its cluster.
    __device__ __forceinline__ GemmTile at(unsigned index, int member) const {
        GemmTile tile{.first_part = 0, .end_part = args_.split};
        int block, expert = 0;
        if (args_.choices.experts) {
            const SortedChoices::Tile chosen = args_.sorted.tiles[index / args_.blocks];
            block = index % args_.blocks;
            expert = chosen.expert;
            tile.first_vector = chosen.first;
            tile.vectors = chosen.count;
        } else {
            tile.first_vector = index % vector_tiles() * kGemmVectors;
            tile.vectors = min(kGemmVectors, vectors_ - tile.first_vector);
            index /= vector_tiles();
            block = index / parts_apart();
            if (!args_.adds_parts) {
                tile.first_part = index % parts_apart();
                tile.end_part = tile.first_part + 1;
            }
        }
        while (tile.segment + 1 < args_.count && block >= args_.segments[tile.segment + 1].first_block)
            tile.segment++;
        const MatmulSegment& segment = args_.segments[tile.segment];
        tile.row = ((block - segment.first_block) * args_.cluster + member) * kGemmRows;
        tile.expert_row = expert * segment.rows;
        return tile;
    }

private:
    __device__ __forceinline__ unsigned vector_tiles() const { return ceil_div(vectors_, kGemmVectors); }
    __device__ __forceinline__ unsigned parts_apart() const { return args_.adds_parts ? 1 : args_.split; }

    const GemmArgs& args_;
    const int vectors_;
};

__device__ __forceinline__ int part_start(const GemmArgs& args, int part) {
    return first_chunk(ceil_div(args.cols, kChunk), part, args.split);
}

// A tile's vector among all results, and among the activations.
__device__ __forceinline__ int output_vector(const GemmArgs& args, const GemmTile& tile, int place) {
    return args.choices.experts ? args.sorted.vectors[tile.first_vector + place] : tile.first_vector + place;
}

__device__ __forceinline__ int input_vector(const GemmArgs& args, const GemmTile& tile, int place) {
    const int vector = output_vector(args, tile, place);
    return args.choices.experts ? args.choices.input(vector) : vector;
}

// Calls f(i, address) for each of a thread's results, in 16 rows of a tile from `row` on and in kFragments
// times 8 vectors from `first_place` on.
template <int kFragments, class F>
__device__ __forceinline__ void for_each_result(const GemmArgs& args, const GemmTile& tile, int part, int row,
                                                int first_place, F f) {
    const MatmulSegment& segment = args.segments[tile.segment];
    const int rows = segment.rows;
    const unsigned lane = lane_anew();
    row += tile.row + lane / 4;
    first_place += 2 * (lane % 4);
    float* const out = segment.out + (args.adds_parts ? 0 : part * segment.part_stride) + row;
    if (!args.choices.experts && tile.vectors == kGemmVectors && tile.row + kGemmRows <= rows) {
        float* const first = out + static_cast<int64_t>(tile.first_vector + first_place) * rows;
#pragma unroll
        for (int i = 0; i < 4 * kFragments; i++)
            f(i, first + static_cast<int64_t>(i / 4 * 8 + i % 2) * rows + i % 4 / 2 * 8);
        return;
    }
    int vectors[2 * kFragments];
#pragma unroll
    for (int i = 0; i < 2 * kFragments; i++)
        vectors[i] = output_vector(args, tile, min(first_place + i / 2 * 8 + i % 2, tile.vectors - 1));
#pragma unroll
    for (int i = 0; i < 2 * kFragments; i++) {
        const bool real = first_place + i / 2 * 8 + i % 2 < tile.vectors;
        float* const at = out + static_cast<int64_t>(vectors[i]) * rows;
        if (real && row < rows) f(i / 2 * 4 + i % 2, at);
        if (real && row + 8 < rows) f(i / 2 * 4 + i % 2 + 2, at + 8);
    }
}

}  // namespace pydflash::cuda
