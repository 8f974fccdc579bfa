// A program's IndexerLaunches and SparseAttentionLaunches on a GPU. Rounds and prompts run the same kernels.
#pragma once

#include "kernels/cuda/pass/any_row.cuh"

namespace pydflash::cuda {

void launch_indexer(const Target& target, const IndexerLaunch& indexer);
void launch_sparse_attention(const Target& target, const SparseAttentionLaunch& attention);

// Values first..first + 8 of a cell of a cache. `first` is a multiple of 8.
__device__ __forceinline__ Eight read_cell(const Matrix& cache, int cell, int first) {
    if (cache.type != GGML_TYPE_F16) return read_eight(cache.type, cache.row(cell), first, first + 8);
    Eight out;
    load_whole_run<8>(cache.row(cell), GGML_TYPE_F16, first, out.v);
    return out;
}

// sum + a . b, added up from the first product on.
__device__ __forceinline__ float add_products(float sum, const Eight& a, const Eight& b) {
#pragma unroll
    for (int i = 0; i < 8; i++) sum = fmaf(a.v[i], b.v[i], sum);
    return sum;
}

}  // namespace pydflash::cuda
