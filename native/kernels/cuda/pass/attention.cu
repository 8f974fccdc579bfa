// Attention over one span, on tensor cores. A warp takes one task and key head: up to 16 queries, which are
// the rows of its fragments. Keys and values go from the cache straight to registers, in tiles at fixed
// positions. A key that a query does not see gets a weight of exactly 0, so the query's sums are the same
// bits in any task.
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/pass/cache_rows.cuh"
#include "kernels/cuda/pass/launches.cuh"
#include "kernels/functions.h"

namespace pydflash::cuda {
namespace {

constexpr int kWarps = 4, kBlocksPerSm = 2;
constexpr int kTilesAhead = 2;  // that are prefetched to L2

struct Args {
    AttentionLaunch launch;
    const Batch* batch;
    int key_bytes, value_bytes;  // of a head
    int value_parts;             // wide values are shared out among warps, for want of registers
};

__device__ __forceinline__ uint32_t word(const uint4& run, int i) {
    return i == 0 ? run.x : i == 1 ? run.y : i == 2 ? run.z : run.w;
}

// Runs of 8 columns from kCells cells, kStep columns apart. Past a head's end they are zeros.
template <bool kHalfCache, int kStep, int kCells, int kRuns>
__device__ __forceinline__ void load_runs(const Matrix& cache, const uint8_t* const (&cells)[kCells],
                                          int first, uint4 (&runs)[kCells][kRuns]) {
    with_cache_type(kHalfCache ? GGML_TYPE_F16 : cache.type, [&](auto type) {
#pragma unroll
        for (int i = 0; i < kCells * kRuns; i++) {
            const int col = first + i % kRuns * kStep;
            runs[i / kRuns][i % kRuns] =
                col < cache.cols ? load_cache_run<type.value>(cells[i / kRuns], col) : uint4{};
        }
    });
}

// Lane (g, t) holds queries g and g + 8. A dot product may go over the columns in any order, so it takes
// every fourth run of 8 of a query and a key. Of the values, it takes every eighth run of keys 2t, 2t + 1, 2t
// + 8 and 2t + 9, which leaves it with 16 neighbouring columns of the results.
template <int kKeyWidth, bool kHalfCache>
__device__ __forceinline__ void attend(const Args& args, const AttentionTask& task, int key_head,
                                       int value_part, bool first_task) {
    constexpr int kValueWidth = kKeyWidth < 128 ? kKeyWidth : 128, kKeyRuns = kValueWidth / 32,
                  kValueRuns = kValueWidth / 64;
    const AttentionLaunch& launch = args.launch;
    const Batch& batch = *args.batch;
    const int g = lane_id() / 4, t = lane_id() % 4;
    const auto key_row = [&](int cell) { return launch.keys.row(cell) + key_head * args.key_bytes; };
    const auto value_row = [&](int cell) { return launch.values.row(cell) + key_head * args.value_bytes; };

    // Lanes i and i + 16 find the cell of a tile's key i. Keys outside the task stand in for those at its
    // ends.
    const auto find_cell = [&](int tile) {
        return batch.cell(launch, task, min(max(tile + lane_id() % kKeyTile, task.begin), task.end - 1));
    };
    const auto prefetch_cell = [&](int cell) {
        const bool keys = lane_id() < kKeyTile;
        const uint8_t* row = keys ? key_row(cell) : value_row(cell);
        for (int line = 0; line < (keys ? args.key_bytes : args.value_bytes); line += 128)
            prefetch_l2(row + line);
    };
    const int first_tile = task.begin / kKeyTile * kKeyTile;
    int cells[kTilesAhead + 1];
#pragma unroll
    for (int i = 0; i <= kTilesAhead; i++) cells[i] = find_cell(first_tile + i * kKeyTile);
#pragma unroll
    for (int i = 0; i < kTilesAhead; i++) prefetch_cell(cells[i]);

    int rows[2], heads[2], begins[2], ends[2];
#pragma unroll
    for (int h = 0; h < 2; h++) {
        const int query = task.first_query + min(g + 8 * h, task.queries - 1);
        rows[h] = query / launch.group, heads[h] = key_head * launch.group + query % launch.group;
        const BatchRow::Visible& visible = batch.row(rows[h]).visible[launch.mask];
        begins[h] = visible.begin, ends[h] = visible.end;
    }
    if (first_task) pdl_wait_and_trigger();

    uint4 queries[2][kKeyWidth / 32];
#pragma unroll
    for (int h = 0; h < 2; h++) {
        const auto* query =
            reinterpret_cast<const uint8_t*>(launch.q.at(rows[h], heads[h] * launch.keys.cols));
#pragma unroll
        for (int i = 0; i < kKeyWidth / 32; i++) {
            const int col = 32 * i + 8 * t;
            queries[h][i] = col < launch.keys.cols ? load_cache_run<GGML_TYPE_F32>(query, col) : uint4{};
        }
    }

    const float scale = launch.scale * (launch.soft_cap ? 1 / launch.soft_cap : kLog2E);
    float tops[2] = {-kHuge, -kHuge}, weight_sums[2] = {}, sums[kValueRuns][8][4] = {};
#pragma unroll 1
    for (int tile = first_tile; tile < task.end; tile += kKeyTile) {
        const auto cell = [&](int key) { return __shfl_sync(kAllLanes, cells[0], key); };
        const uint8_t* const key_cells[2] = {key_row(cell(g)), key_row(cell(g + 8))};
        const uint8_t* const value_cells[4] = {value_row(cell(2 * t)), value_row(cell(2 * t + 1)),
                                               value_row(cell(2 * t + 8)), value_row(cell(2 * t + 9))};
        uint4 keys[2][kKeyRuns], values[4][kValueRuns];
        load_runs<kHalfCache, 32>(launch.keys, key_cells, 8 * t, keys);
        load_runs<kHalfCache, 64>(launch.values, value_cells, value_part * kValueWidth + 8 * g, values);
        if (tile + kTilesAhead * kKeyTile < task.end) prefetch_cell(cells[kTilesAhead]);
#pragma unroll
        for (int i = 0; i < kTilesAhead; i++) cells[i] = cells[i + 1];
        cells[kTilesAhead] = find_cell(tile + (kTilesAhead + 1) * kKeyTile);

        float scores[2][4] = {};
#pragma unroll
        for (int first = 0; first < kKeyWidth / 32; first += kKeyRuns) {
            if (first) load_runs<kHalfCache, 32>(launch.keys, key_cells, 32 * first + 8 * t, keys);
#pragma unroll
            for (int i = 0; i < 2 * kKeyRuns; i++) {
                const uint4 &upper = queries[0][first + i / 2], &lower = queries[1][first + i / 2];
                const int w = i % 2 * 2;
                const uint32_t a[4] = {word(upper, w), word(lower, w), word(upper, w + 1),
                                       word(lower, w + 1)};
#pragma unroll
                for (int half = 0; half < 2; half++)
                    mma(scores[half], a, word(keys[half][i / 2], w), word(keys[half][i / 2], w + 1));
            }
        }

        uint32_t weights[4];
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float own[4], top = tops[h];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const int position = tile + i / 2 * 8 + 2 * t + i % 2;
                float score = __fmul_rn(scores[i / 2][2 * h + i % 2], scale);
                if (launch.soft_cap)
                    score = __fmul_rn(kLog2E * launch.soft_cap, fmaf(2, logistic(2 * score), -1));
                own[i] = position >= begins[h] && position < ends[h] ? score : -INFINITY;
                top = fmaxf(top, own[i]);
            }
            for (int step = 1; step < 4; step *= 2) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, step));
            const float fade = power_of_two(tops[h] - top);
            tops[h] = top;
#pragma unroll
            for (int i = 0; i < 4; i++) own[i] = power_of_two(own[i] - top);
            weight_sums[h] = fmaf(weight_sums[h], fade, own[0] + own[1] + own[2] + own[3]);
            weights[h] = bits_as<uint32_t>(__floats2half2_rn(own[0], own[1]));
            weights[2 + h] = bits_as<uint32_t>(__floats2half2_rn(own[2], own[3]));
#pragma unroll
            for (int i = 0; i < 16 * kValueRuns; i++) sums[i / 16][i / 2 % 8][2 * h + i % 2] *= fade;
        }

#pragma unroll
        for (int i = 0; i < 8 * kValueRuns; i++) {
            const int run = i / 8, w = i % 8 / 2, halves = i % 2 ? 0x7632 : 0x5410;
            mma(sums[run][i % 8], weights,
                __byte_perm(word(values[0][run], w), word(values[1][run], w), halves),
                __byte_perm(word(values[2][run], w), word(values[3][run], w), halves));
        }
    }

#pragma unroll
    for (int h = 0; h < 2; h++) {
        for (int step = 1; step < 4; step *= 2)
            weight_sums[h] += __shfl_xor_sync(kAllLanes, weight_sums[h], step);
        if (g + 8 * h >= task.queries) continue;
        float* out = launch.out.at(rows[h], heads[h] * launch.out.width) + task.span * launch.out.part_stride;
        if (t == 0 && value_part == 0)
            *reinterpret_cast<float2*>(out + launch.values.cols) = {tops[h], weight_sums[h]};
#pragma unroll
        for (int i = 0; i < 4 * kValueRuns; i++) {
            const int col = value_part * kValueWidth + i / 4 * 64 + 16 * t + i % 4 * 4,
                      place = 2 * h + i % 4 / 2;
            const auto& own = sums[i / 4];
            const int j = i % 2 * 4;
            if (col < launch.values.cols)
                *reinterpret_cast<float4*>(out + col) = {own[j][place], own[j + 1][place], own[j + 2][place],
                                                         own[j + 3][place]};
        }
    }
}

// Neighbouring tasks mostly read the same keys, so they share a block and its L1 cache.
template <int kKeyWidth, bool kHalfCache>
__global__ void __launch_bounds__(32 * kWarps, kBlocksPerSm) attention(const __grid_constant__ Args args) {
    const Batch& batch = *args.batch;
    const auto tasks = batch.tasks[args.launch.mask];
    const int per_task = args.launch.key_heads * args.value_parts;
    for (int item = blockIdx.x; item / per_task * kWarps + warp_id() < tasks.size; item += gridDim.x) {
        const AttentionTask task = batch[tasks][item / per_task * kWarps + warp_id()];
        attend<kKeyWidth, kHalfCache>(args, task, item % per_task / args.value_parts, item % args.value_parts,
                                      item == blockIdx.x);
    }
}

template <bool kHalfCache>
auto kernel_for(int width) {
    return width <= 64    ? attention<64, kHalfCache>
           : width <= 128 ? attention<128, kHalfCache>
           : width <= 256 ? attention<256, kHalfCache>
                          : attention<512, kHalfCache>;
}

int head_bytes(const Matrix& cache) {
    if (cache.type == GGML_TYPE_Q8_0 || cache.type == GGML_TYPE_Q4_0)
        return cache.cols / 32 * (cache.type == GGML_TYPE_Q8_0 ? 34 : 18);
    return cache.cols * (cache.type == GGML_TYPE_F32 ? 4 : 2);
}

}  // namespace

void launch_attention(const Target& target, const AttentionLaunch& launch) {
    const int width = launch.keys.cols;
    const Args args{launch, target.batch, head_bytes(launch.keys), head_bytes(launch.values),
                    ceil_div(launch.values.cols, width <= 64 ? 64 : 128)};
    const bool half_cache = launch.keys.type == GGML_TYPE_F16 && launch.values.type == GGML_TYPE_F16;
    target.queue.launch(half_cache ? kernel_for<true>(width) : kernel_for<false>(width),
                        kBlocksPerSm * target.queue.sms, 32 * kWarps, 0, args);
}

}  // namespace pydflash::cuda
