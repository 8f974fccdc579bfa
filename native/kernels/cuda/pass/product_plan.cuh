// Which matrices the product on tensor cores takes, and how a launch of it is shared out over a GPU.
#pragma once

#include "kernels/cuda/chunks.cuh"
#include "kernels/cuda/pass/launches.cuh"
#include "kernels/cuda/quants/all.cuh"

namespace pydflash::cuda {

template <class D>
using ChunksOf = Chunks<D, kChunk / kSlab / D::kBlockSlabs * D::kBlockBytes>;

// Nothing in a plan changes a product's arithmetic.
struct ProductPlan {
    static constexpr int kMaxFragments = 8, kBarrierBytes = 128;

    int fragments;  // of 8 vectors, which a block multiplies at once
    int sweeps;     // over the weights, each for that many vectors or for one group of an expert's
    int blocks;     // for each sweep and part of split-K
    int tiles;      // of 16 rows, in a block
    int warps, rounds;
    int warp_bytes, operand_stages, shared_bytes;

    int stages(int stage_bytes) const {
        return std::min(kMaxStages, (warp_bytes - kBarrierBytes) / stage_bytes);
    }
};

ProductPlan plan_product(const Queue& queue, const ProductLaunch& product, int split, int rows);

}  // namespace pydflash::cuda
