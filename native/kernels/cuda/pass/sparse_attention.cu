// Attention over the cells that an indexer has chosen, in float32 and without tensor cores. A thread block
// takes a few heads of one row. Warp w runs an online softmax over the chosen cells w, w + kWarps and so on,
// and then the warps' results are added up in order. That order depends on the row's choice alone.
#include "kernels/cuda/pass/row_values.cuh"
#include "kernels/cuda/pass/sparse_attention.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kWarps = 16, kThreads = 32 * kWarps;
constexpr int kRunWidth = 8 * 32;  // the columns of which each lane holds 8
constexpr float kNoScore = -1e30f;

// One head's softmax over a warp's cells. Scores are in log2 units.
template <int kRuns>
struct RunningSoftmax {
    float top = kNoScore, weights = 0;
    Eight sums[kRuns] = {};

    __device__ __forceinline__ void add(float score, const Eight (&values)[kRuns]) {
        const float new_top = fmaxf(top, score);
        const float fade = power_of_two(top - new_top), weight = power_of_two(score - new_top);
        top = new_top;
        weights = fmaf(weights, fade, weight);
#pragma unroll
        for (int run = 0; run < kRuns; run++)
            PYDFLASH_EACH(i) sums[run].v[i] = fmaf(weight, values[run].v[i], sums[run].v[i] * fade);
    }
};

__device__ __forceinline__ int first_column(int run) {
    return run * kRunWidth + 8 * lane_id();
}

// A lane's columns of one head of a cell, with zeros past the head's end.
template <int kRuns>
__device__ __forceinline__ void read_head(const Matrix& cache, int cell, int head, Eight (&out)[kRuns]) {
#pragma unroll
    for (int run = 0; run < kRuns; run++) {
        const int col = first_column(run);
        out[run] = col < cache.cols ? read_cell(cache, cell, head * cache.cols + col) : Eight{};
    }
}

// Merges the warps' results for one head, and its sink, which is a key whose value is zero.
template <int kRuns>
__device__ __forceinline__ void write_head(const SparseAttentionLaunch& attention, int row, int head,
                                           const RunningSoftmax<kRuns>& own) {
    constexpr int kWidth = kRuns * kRunWidth < kMaxGpuHeadWidth ? kRuns * kRunWidth : kMaxGpuHeadWidth;
    __shared__ float tops[kWarps], weights[kWarps], sums[kWarps][kWidth];
    const int width = attention.values.cols;
    __syncthreads();
    if (lane_id() == 0) {
        tops[warp_id()] = own.top;
        weights[warp_id()] = own.weights;
    }
#pragma unroll
    for (int run = 0; run < kRuns; run++) {
        if (first_column(run) < width)
            PYDFLASH_EACH(i) sums[warp_id()][first_column(run) + i] = own.sums[run].v[i];
    }
    __syncthreads();

    const float sink = attention.sinks.data ? kLog2E * *attention.sinks.at(0, head) : -INFINITY;
    float top = sink;
    for (int warp = 0; warp < kWarps; warp++) top = fmaxf(top, tops[warp]);
    for (int col = threadIdx.x; col < width; col += kThreads) {
        float sum = 0, weight = power_of_two(sink - top);
        for (int warp = 0; warp < kWarps; warp++) {
            const float fade = power_of_two(tops[warp] - top);
            sum = fmaf(fade, sums[warp][col], sum);
            weight = fmaf(fade, weights[warp], weight);
        }
        *attention.out.at(row, head * width + col) = sum / weight;
    }
}

// The grid's axes are the parts of a group of heads, the key heads and the rows.
template <int kRuns, int kHeads>
__global__ void __launch_bounds__(kThreads)
    sparse_attention(const __grid_constant__ SparseAttentionLaunch attention, const Batch* batch) {
    pdl_wait_and_trigger();
    const int row = blockIdx.z, key_head = blockIdx.y;
    if (row >= batch->rows.size) return;
    const int first_head = key_head * attention.group + blockIdx.x * kHeads;
    const int end_head = (key_head + 1) * attention.group;

    Eight queries[kHeads][kRuns] = {};
#pragma unroll
    for (int h = 0; h < kHeads; h++) {
#pragma unroll
        for (int run = 0; run < kRuns; run++) {
            if (first_head + h < end_head && first_column(run) < attention.keys.cols)
                queries[h][run] = load_eight(
                    attention.q.at(row, (first_head + h) * attention.keys.cols + first_column(run)));
        }
    }

    RunningSoftmax<kRuns> softmaxes[kHeads];
    const int32_t* chosen = attention.chosen(row, key_head);
    const int count = chosen[0];
    for (int place = warp_id(); place < count; place += kWarps) {
        const int cell = chosen[1 + place];
        Eight keys[kRuns], values[kRuns];
        read_head(attention.keys, cell, key_head, keys);
        read_head(attention.values, cell, key_head, values);
#pragma unroll
        for (int h = 0; h < kHeads; h++) {
            float product = 0;
#pragma unroll
            for (int run = 0; run < kRuns; run++) product = add_products(product, queries[h][run], keys[run]);
            softmaxes[h].add(warp_sum(product) * (attention.scale * kLog2E), values);
        }
    }
#pragma unroll
    for (int h = 0; h < kHeads; h++) {
        if (first_head + h < end_head) write_head(attention, row, first_head + h, softmaxes[h]);
    }
}

template <int kRuns, int kHeads>
void launch_with(const Target& target, const SparseAttentionLaunch& attention) {
    const dim3 grid(ceil_div(attention.group, kHeads), attention.key_heads, target.rows);
    target.queue.launch(sparse_attention<kRuns, kHeads>, grid, kThreads, 0, attention, target.batch);
}

}  // namespace

// Wider heads leave a lane registers for fewer of them.
void launch_sparse_attention(const Target& target, const SparseAttentionLaunch& attention) {
    if (std::max(attention.keys.cols, attention.values.cols) <= kRunWidth)
        return launch_with<1, 4>(target, attention);
    launch_with<ceil_div(kMaxGpuHeadWidth, kRunWidth), 1>(target, attention);
}

}  // namespace pydflash::cuda
