// Attention over one span, on tensor cores. A block takes one task and key head, and each of its warps 16 of
// the queries. Keys and values go through a ring in shared memory, in tiles at fixed positions. A key that a
// query does not see gets a weight of exactly 0, so the query's sums are the same bits in any task.
#include "kernels/cuda/copy.cuh"
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/pass/attention.cuh"
#include "kernels/cuda/pass/cache_rows.cuh"
#include "kernels/functions.h"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = 2 * kQueriesPerTask;
constexpr int kTile = 32;  // keys
constexpr int kCellsAtOnce = 512;

struct Args {
    AttentionLaunch launch;
    const Batch* batch;
    int key_bytes, value_bytes;  // of a head
    int value_parts;             // wide values are shared out among blocks, for want of registers
    int stages;
};

// A stage holds each key as float16, followed by its value. The padding spreads 8 of them over all banks.
template <int kWidth>
struct Layout {
    static constexpr int kKeyWidth = kWidth, kValueWidth = kWidth < 128 ? kWidth : 128;
    static constexpr int kStride = 2 * (kKeyWidth + kValueWidth) + 16, kStageBytes = kTile * kStride;
};

// Four 8 x 8 matrices of float16. Each lane names one of their rows.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(const uint8_t* row, uint32_t (&out)[4]) {
#define PYDFLASH_LDMATRIX(mode)                                                             \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])                   \
                 : "r"(shared_address(row)))
    if constexpr (kTransposed) {
        PYDFLASH_LDMATRIX(".trans");
    } else {
        PYDFLASH_LDMATRIX("");
    }
}

// Eight lanes copy kWidth columns from `first` on, of each of two cells. Past a head's end they write zeros.
template <int kWidth, bool kHalfCache>
__device__ __forceinline__ void copy_cells(uint8_t* to, int distance, const Matrix& cache,
                                           const uint8_t* head, const uint32_t (&cells)[2], int first,
                                           bool keep_nan) {
    const uint64_t stride = static_cast<uint32_t>(cache.stride);
    const uint8_t* const from[2] = {head + cells[0] * stride, head + cells[1] * stride};
    with_cache_type(kHalfCache ? GGML_TYPE_F16 : cache.type, [&](auto type) {
        uint4 runs[kWidth / 32];
#pragma unroll
        for (int i = 0; i < 2 * kWidth / 64; i++) {
            const int col = first + 8 * (threadIdx.x % 8) + i / 2 * 64;
            runs[i] = {};
            if (col >= cache.cols) continue;
            if constexpr (kHalfCache) {
                copy_async(to + i % 2 * distance + i / 2 * 128, from[i % 2] + 2 * col, 16);
            } else {
                runs[i] = load_cache_run<type.value>(from[i % 2], col, keep_nan);
            }
        }
#pragma unroll
        for (int i = 0; i < 2 * kWidth / 64; i++) {
            if (!kHalfCache || first + 8 * (threadIdx.x % 8) + i / 2 * 64 >= cache.cols)
                *reinterpret_cast<uint4*>(to + i % 2 * distance + i / 2 * 128) = runs[i];
        }
    });
}

// By the whole block, for the positions from `first` on.
__device__ __forceinline__ void find_task_cells(const Args& args, const AttentionTask& task, int first,
                                                uint32_t* cells) {
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < kCellsAtOnce && first + i < task.end + kTile; i += 2 * kThreads) {
        const auto cell = [&](int at) {
            return args.batch->cell(args.launch, task, min(max(first + at, task.begin), task.end - 1));
        };
        const int both[2] = {cell(i), cell(i + kThreads)};
        cells[i] = both[0], cells[i + kThreads] = both[1];
    }
    __syncthreads();
}

// Runs ahead through a task's tiles. Keys outside the task are stood in for by those at its ends.
template <class L, bool kHalfCache>
class TileRing {
public:
    __device__ __forceinline__ TileRing(const Args& args, const AttentionTask& task, int key_head,
                                        int value_part, uint8_t* memory)
        : args_(args),
          task_(task),
          keys_(args.launch.keys.row(0) + key_head * args.key_bytes),
          values_(args.launch.values.row(0) + key_head * args.value_bytes),
          first_value_(value_part * L::kValueWidth),
          memory_(memory),
          tile_(task.begin / kTile * kTile) {
        find_cells();
    }

    // Committed keys are not written in this pass, so they can be fetched before the PDL wait.
    __device__ __forceinline__ bool next_is_committed() const {
        return min(tile_ + kTile, task_.end) <= task_.length;
    }

    __device__ __forceinline__ void fill() {
        if (tile_ < task_.end) {
            if (tile_ == first_found_ + kCellsAtOnce) find_cells();
            const uint32_t* own = found_cells() + tile_ - first_found_ + threadIdx.x / 8;
            const uint32_t cells[2] = {own[0], own[kTile / 2]};
            uint8_t* to =
                memory_ + stage_ * L::kStageBytes + threadIdx.x / 8 * L::kStride + threadIdx.x % 8 * 16;
            constexpr int kDistance = kTile / 2 * L::kStride;
            copy_cells<L::kKeyWidth, kHalfCache>(to, kDistance, args_.launch.keys, keys_, cells, 0,
                                                 /*keep_nan=*/true);
            copy_cells<L::kValueWidth, kHalfCache>(to + 2 * L::kKeyWidth, kDistance, args_.launch.values,
                                                   values_, cells, first_value_, /*keep_nan=*/false);
            tile_ += kTile;
        }
        commit_copies();
        if (++stage_ == args_.stages) stage_ = 0;
    }

    // Waits for the next tile, and refills the stage of the one before it.
    __device__ __forceinline__ const uint8_t* next() {
        constexpr bool kMayHaveOneStage = L::kStageBytes > 28 << 10;
        if (kMayHaveOneStage && args_.stages == 1) __syncthreads(), fill();
        wait_for_copies<2>(args_.stages - 2);
        __syncthreads();
        if (args_.stages > 1) fill();
        return memory_ + stage_ * L::kStageBytes;
    }

private:
    __device__ __forceinline__ static uint32_t* found_cells() {
        __shared__ uint32_t cells[kCellsAtOnce];
        return cells;
    }

    __device__ __forceinline__ void find_cells() {
        first_found_ = tile_;
        find_task_cells(args_, task_, tile_, found_cells());
    }

    const Args& args_;
    const AttentionTask& task_;
    const uint8_t *keys_, *values_;
    const int first_value_;
    uint8_t* memory_;
    int tile_, stage_ = 0, first_found_;
};

// A warp's running softmax. Lane (g, t) holds queries g and g + 8, and of each 8 keys or columns, 2t and 2t
// + 1.
template <class L>
struct Queries {
    uint32_t fragments[L::kKeyWidth / 16][4];
    int begins[2], ends[2];
    float tops[2] = {-kHuge, -kHuge}, weight_sums[2] = {}, sums[L::kValueWidth / 8][4] = {};

    __device__ __forceinline__ void read(const float* const (&queries)[2], int cols) {
#pragma unroll
        for (int i = 0; i < L::kKeyWidth / 4; i++) {
            const int col = i / 2 * 8;
            const float2 pair =
                col < cols ? *reinterpret_cast<const float2*>(queries[i % 2] + col) : float2{};
#if __CUDA_ARCH__ >= 800
            asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;"
                : "=r"(fragments[i / 4][i % 4])
                : "f"(pair.x), "f"(pair.y));
#else
            fragments[i / 4][i % 4] = pack_halves(pair.x, pair.y);
#endif
        }
    }

    __device__ __forceinline__ void add_tile(const uint8_t* stage, int tile, float scale, float soft_cap) {
        float scores[kTile / 8][4] = {};
        const uint8_t* keys = stage + lane_id() % 8 * L::kStride + lane_id() / 8 * 16;
#pragma unroll
        for (int i = 0; i < L::kKeyWidth / 32 * (kTile / 8); i++) {
            const int eight = i % (kTile / 8), run = i / (kTile / 8);
            uint32_t b[4];
            load_matrices<false>(keys + 8 * eight * L::kStride + 64 * run, b);
            mma(scores[eight], fragments[2 * run], b[0], b[1]);
            mma(scores[eight], fragments[2 * run + 1], b[2], b[3]);
        }

#define PYDFLASH_EACH_SCORE _Pragma("unroll") for (int i = 0; i < kTile / 2; i++)
        PYDFLASH_EACH_SCORE scores[i / 4][i % 4] = __fmul_rn(scores[i / 4][i % 4], scale);
        if (soft_cap)
            PYDFLASH_EACH_SCORE scores[i / 4][i % 4] =
                __fmul_rn(kLog2E * soft_cap, fmaf(2, logistic(2 * scores[i / 4][i % 4]), -1));
        if (tile < max(begins[0], begins[1]) || tile + kTile > min(ends[0], ends[1])) {
            PYDFLASH_EACH_SCORE {
                const int position = tile + i / 4 * 8 + 2 * (lane_id() % 4) + i % 2, h = i % 4 / 2;
                if (position < begins[h] || position >= ends[h]) scores[i / 4][i % 4] = -INFINITY;
            }
        }

        float fades[2], new_tops[2] = {tops[0], tops[1]}, tile_sums[2] = {};
        PYDFLASH_EACH_SCORE new_tops[i % 4 / 2] = fmaxf(new_tops[i % 4 / 2], scores[i / 4][i % 4]);
#pragma unroll
        for (int h = 0; h < 2; h++) {
            for (int step = 1; step < 4; step *= 2)
                new_tops[h] = fmaxf(new_tops[h], __shfl_xor_sync(kAllLanes, new_tops[h], step));
            fades[h] = power_of_two(tops[h] - new_tops[h]), tops[h] = new_tops[h];
        }
        uint32_t weights[kTile / 16][4];
#pragma unroll
        for (int i = 0; i < kTile / 4; i++) {
            const float* pair = scores[i / 2] + i % 2 * 2;
            const float first = power_of_two(pair[0] - tops[i % 2]),
                        second = power_of_two(pair[1] - tops[i % 2]);
            weights[i / 4][i % 4] = bits_as<uint32_t>(__floats2half2_rn(first, second));
            tile_sums[i % 2] += first + second;
        }
#pragma unroll
        for (int h = 0; h < 2; h++) weight_sums[h] = fmaf(weight_sums[h], fades[h], tile_sums[h]);
        if (__any_sync(kAllLanes, fades[0] != 1 || fades[1] != 1)) {
#pragma unroll
            for (int i = 0; i < L::kValueWidth / 2; i++) sums[i / 4][i % 4] *= fades[i % 4 / 2];
        }

        const uint8_t* values = stage + 2 * L::kKeyWidth + lane_id() * L::kStride;
#pragma unroll
        for (int i = 0; i < L::kValueWidth / 8; i++) {
            uint32_t b[4];
            load_matrices<true>(values + 16 * i, b);
            mma(sums[i], weights[0], b[0], b[1]);
            mma(sums[i], weights[1], b[2], b[3]);
        }
    }
};

template <class L, bool kHalfCache>
__device__ __forceinline__ void attend(const Args& args, const AttentionTask& task, int key_head,
                                       int value_part, bool first_task) {
    extern __shared__ __align__(128) uint8_t shared[];
    const AttentionLaunch& launch = args.launch;
    const int own_query = 16 * warp_id() + lane_id() / 4, t = lane_id() % 4;
    const bool works = 16 * warp_id() < task.queries;
    TileRing<L, kHalfCache> ring(args, task, key_head, value_part, shared);

    Queries<L> own;
    const float* queries[2];
    float* outs[2];
#pragma unroll
    for (int h = 0; h < 2; h++) {
        const int query = task.first_query + min(own_query + 8 * h, task.queries - 1);
        const int row = query / launch.group, head = key_head * launch.group + query % launch.group;
        const BatchRow::Visible& visible = args.batch->row(row).visible[launch.mask];
        own.begins[h] = visible.begin, own.ends[h] = visible.end;
        queries[h] = launch.q.at(row, head * launch.keys.cols) + 2 * t;
        outs[h] = launch.out.at(row, head * launch.out.width) + task.span * launch.out.part_stride;
    }

#pragma unroll 1
    for (int stage = 1; stage <= args.stages; stage++) {
        if (first_task && (stage == args.stages || !ring.next_is_committed())) pdl_wait();
        if (stage < args.stages) ring.fill();
    }
    if (works) own.read(queries, launch.keys.cols);

    const float scale = launch.scale * (launch.soft_cap ? 1 / launch.soft_cap : kLog2E);
#pragma unroll 1
    for (int tile = task.begin / kTile * kTile; tile < task.end; tile += kTile) {
        const uint8_t* stage = ring.next();
        if (works) own.add_tile(stage, tile, scale, launch.soft_cap);
    }

#pragma unroll
    for (int h = 0; h < 2; h++) {
        for (int step = 1; step < 4; step *= 2)
            own.weight_sums[h] += __shfl_xor_sync(kAllLanes, own.weight_sums[h], step);
        if (own_query + 8 * h >= task.queries) continue;
        if (t == 0 && value_part == 0)
            *reinterpret_cast<float2*>(outs[h] + launch.values.cols) = {own.tops[h], own.weight_sums[h]};
        const float inverse = own.weight_sums[h] ? __fdividef(1, own.weight_sums[h]) : 0;
#pragma unroll
        for (int i = 0; i < L::kValueWidth / 8; i++) {
            const int col = value_part * L::kValueWidth + 8 * i;
            if (col < launch.values.cols)
                reinterpret_cast<uint32_t*>(outs[h])[col / 2 + t] =
                    pack_halves(inverse * own.sums[i][2 * h], inverse * own.sums[i][2 * h + 1]);
        }
    }
}

constexpr int most_blocks_per_sm(int width) {
    return width <= 64 ? 4 : width <= 128 ? 3 : 2;
}

// A launch does not know the number of tasks, so blocks loop over them.
template <int kWidth, bool kHalfCache>
__global__ void __launch_bounds__(kThreads, most_blocks_per_sm(kWidth))
    attention(const __grid_constant__ Args args) {
    pdl_trigger();
    const Batch& batch = *args.batch;
    const auto tasks = batch.tasks[args.launch.mask];
    const int per_task = args.launch.key_heads * args.value_parts;
    for (int item = blockIdx.x; item < tasks.size * per_task; item += gridDim.x) {
        const AttentionTask task = batch[tasks][item / per_task];
        attend<Layout<kWidth>, kHalfCache>(args, task, item % per_task / args.value_parts,
                                           item % args.value_parts, item == blockIdx.x);
    }
}

int head_bytes(const Matrix& cache) {
    if (cache.type == GGML_TYPE_Q8_0 || cache.type == GGML_TYPE_Q4_0)
        return cache.cols / 32 * (cache.type == GGML_TYPE_Q8_0 ? 34 : 18);
    return cache.cols * (cache.type == GGML_TYPE_F32 ? 4 : 2);
}

template <int kWidth>
void launch_for(const Target& target, const AttentionLaunch& launch) {
    using L = Layout<kWidth>;
    const Queue& queue = target.queue;
    const int room =
        queue.shared_per_block - most_blocks_per_sm(kWidth) * (sizeof(int) * kCellsAtOnce + 1024);
    int blocks = std::clamp(room / (2 * L::kStageBytes), 1, most_blocks_per_sm(kWidth));
    const int stages = std::clamp(room / blocks / L::kStageBytes, 1, kMaxStages);
    const Args args{launch,
                    target.batch,
                    head_bytes(launch.keys),
                    head_bytes(launch.values),
                    ceil_div(launch.values.cols, L::kValueWidth),
                    stages};
    const bool half_cache = launch.keys.type == GGML_TYPE_F16 && launch.values.type == GGML_TYPE_F16;
    queue.launch(half_cache ? attention<kWidth, true> : attention<kWidth, false>, blocks * queue.sms,
                 kThreads, stages * L::kStageBytes, args);
}

}  // namespace

void launch_attention(const Target& target, const AttentionLaunch& launch) {
    const int width = launch.keys.cols;
    (width <= 64    ? launch_for<64>
     : width <= 128 ? launch_for<128>
     : width <= 256 ? launch_for<256>
                    : launch_for<512>)(target, launch);
}

}  // namespace pydflash::cuda
