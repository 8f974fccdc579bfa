// How a launch of the few-row matmul is shared out over a GPU.
#pragma once

#include "kernels/cuda/pass/matmul.cuh"
#include "kernels/cuda/quants/all.cuh"

namespace pydflash::cuda {

template <class D>
using FewRowChunks = Chunks<D, kChunkWeightBytes<D>, Caching::kStreamed>;

// Nothing in a plan changes a matmul's arithmetic.
struct FewRowPlan {
    static constexpr int kBarrierBytes = 128;

    // A chunk of 8 vectors in shared memory, and room for their scales.
    static constexpr int kFragmentValueBytes = 8 * 2 * kChunk, kFragmentBytes = kFragmentValueBytes + 128;

    int fragments;        // of 8 vectors, which a block multiplies at once
    int sweeps;           // over the weights, each for that many vectors or for one group of an expert's
    int blocks;           // for each sweep and part of split-K
    int tiles;            // of 16 rows, in a block. With experts, these two hold if no vectors share one
    int resident_blocks;  // that the GPU runs at once
    int warps, rounds;
    int window;  // chunks of activations that are fetched at once
    int table_bytes, warp_bytes, shared_bytes;

    int stages(int stage_bytes) const {
        return std::min(kMaxStages, (warp_bytes - kBarrierBytes) / stage_bytes);
    }
};

FewRowPlan plan_few_rows(const Queue& queue, const MatmulLaunch& product, int split, int rows);

}  // namespace pydflash::cuda
