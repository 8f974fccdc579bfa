// Interprets any fused kernel. A block takes one tile of one row, and each thread holds 8 of its values
// through all the steps.
#include "kernels/cuda/pass/activations.cuh"
#include "kernels/cuda/pass/any_row.cuh"
#include "kernels/cuda/pass/cache_rows.cuh"
#include "kernels/cuda/pass/row_values.cuh"
#include "kernels/cuda/pass/span_merger.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kMaxFused = 16, kUsualThreads = 128;

struct Args {
    struct Entry {
        const Step* steps;
        int count, size, tile, first_block;
    } kernels[kMaxFused];

    const Batch* batch;
    int first_row, count;
};

// A thread's values are first..first + count of a row.
struct Place {
    int row, first, count;
};

// Fills a thread's values one at a time, for the shapes that have no quicker way.
template <class F>
__device__ __forceinline__ Eight one_by_one(Place place, F value) {
    Eight out{};
#pragma unroll 1
    for (int element = 0; element < place.count; element++) {
        const float x = value(place.first + element);
        PYDFLASH_EACH(i) out.v[i] = i == element ? x : out.v[i];
    }
    return out;
}

__device__ __noinline__ Eight read_scattered(const View& view, Place place) {
    Eight out{};
    const float* at[8];
    PYDFLASH_EACH(i) at[i] = view.at(place.row, place.first + min(i, place.count - 1));
    for (int part = 0; part < view.parts; part++) PYDFLASH_EACH(i) out.v[i] += at[i][part * view.part_stride];
    return out;
}

// Where a thread's values lie, if they are 8 in a row that start on 16 bytes, in every row and part alike.
__device__ __forceinline__ float* whole_run(const View& view, Place place) {
    float* at = view.at(place.row, place.first);
    const bool whole = place.count == 8 && view.step == 1 && (view.width | place.first) % 8 == 0;
    return whole && (reinterpret_cast<uintptr_t>(at) / 4 | view.row_stride) % 4 == 0 ? at : nullptr;
}

// Partial sums are added in order, and fetched four at a time.
__device__ __forceinline__ Eight read(const View& view, Place place) {
    if (!place.count) return {};
    const float* at = whole_run(view, place);
    if (!at) return read_scattered(view, place);
    if (view.parts == 1) return load_eight(at);
    Eight sum{};
#pragma unroll 1
    for (int first = 0; first < view.parts; first += 4) {
        Eight parts[4] = {};
#pragma unroll
        for (int j = 0; j < 4; j++) {
            if (first + j < view.parts) parts[j] = load_eight(at + (first + j) * view.part_stride);
        }
#pragma unroll
        for (int j = 0; j < 4; j++) PYDFLASH_EACH(i) sum.v[i] += parts[j].v[i];
    }
    return sum;
}

__device__ __forceinline__ bool reads_x_in_place(const Step& step) {
    return step.op == Op::kLoad || op_traits(step.op).binary;
}

// Combines a value of each thread over vectors of `width`: a few lanes of a warp, or else the whole block.
template <class Combine>
__device__ __forceinline__ float reduce(float x, int width, float nothing, Combine combine) {
    if (lies_in_warp(width)) {
        for (int step = 1; step < width / 8; step *= 2) x = combine(x, __shfl_xor_sync(kAllLanes, x, step));
        return x;
    }
    for (int step = 16; step; step /= 2) x = combine(x, __shfl_xor_sync(kAllLanes, x, step));
    __shared__ float of_warps[32];
    __syncthreads();
    if (lane_id() == 0) of_warps[warp_id()] = x;
    __syncthreads();
    x = lane_id() < blockDim.x / 32 ? of_warps[lane_id()] : nothing;
    for (int step = 16; step; step /= 2) x = combine(x, __shfl_xor_sync(kAllLanes, x, step));
    return x;
}

__device__ __forceinline__ float vector_sum(float own, int width) {
    return reduce(own, width, 0, [](float a, float b) { return a + b; });
}

// Lets the block's threads read each other's values. Neighbouring threads use neighbouring banks.
struct Exchange {
    float* values;

    __device__ __forceinline__ explicit Exchange(const Eight& own) {
        extern __shared__ float exchanged[];
        values = exchanged;
        __syncthreads();
        PYDFLASH_EACH(i) values[i * blockDim.x + threadIdx.x] = own.v[i];
        __syncthreads();
    }

    // The value `distance` after this thread's first.
    __device__ __forceinline__ float operator[](int distance) const {
        const unsigned at = 8 * threadIdx.x + distance;
        return values[at % 8 * blockDim.x + at / 8];
    }
};

__device__ __forceinline__ void rope(const Step& step, Place place, Eight& own) {
    const Exchange others(own);
    const float* angles = step.x.at(place.row, 0);
    const int column = place.first % step.width, pairs = step.rope.pairs;
    float cos[8], sin[8];
    PYDFLASH_EACH(i) {
        const int at = column + i, pair = min(pairs - 1, step.rope.neighbours ? at / 2
                                                         : at < pairs         ? at
                                                                              : at - pairs);
        cos[i] = angles[pair], sin[i] = angles[pairs + pair];
    }
    PYDFLASH_EACH(i) {
        const bool second = step.rope.neighbours ? i % 2 : column + i >= pairs,
                   turned = i < place.count && column + i < 2 * pairs;
        const float other = others[turned ? i + (second ? -1 : 1) * (step.rope.neighbours ? 1 : pairs) : i];
        if (turned) own.v[i] = rotated(own.v[i], other, second, cos[i], sin[i]);
    }
}

// Each thread ranks values of its vector, and puts their indices in place. Small vectors share their warp's
// work.
__device__ __noinline__ Eight argsort(int width, Place place, Eight own) {
    extern __shared__ float exchanged[];
    __shared__ int tile_size;
    uint32_t* keys = reinterpret_cast<uint32_t*>(exchanged);
    float* order = exchanged + 8 * blockDim.x;
    __syncthreads();
    if (threadIdx.x == 0) tile_size = 0;
    PYDFLASH_EACH(i) keys[8 * threadIdx.x + i] = make_key(own.v[i], 0) >> 32;
    __syncthreads();
    if (place.count) atomicMax(&tile_size, 8 * threadIdx.x + place.count);
    __syncthreads();
    for (int at = threadIdx.x; at < tile_size; at += blockDim.x) {
        const int first = at / width * width;
        const uint32_t key = keys[at];
        int rank = 0;
#pragma unroll 8
        for (int other = first; other < first + width; other++)
            rank += keys[other] > key || (keys[other] == key && other < at);
        order[first + rank] = at - first;
    }
    __syncthreads();
    PYDFLASH_EACH(i) own.v[i] = i < place.count ? order[8 * threadIdx.x + i] : 0;
    return own;
}

__device__ __noinline__ Eight hadamard(int width, Eight own) {
    return hadamard_transform(width, own, [](const Eight& mine, int distance) {
        const Exchange others(mine);
        Eight theirs;
        PYDFLASH_EACH(i) theirs.v[i] = others[i + (threadIdx.x & distance ? -8 : 8) * distance];
        return theirs;
    });
}

__device__ __forceinline__ Eight merge_partitions(const Step& step, const BatchRow& row, Place place) {
    if (!place.count) return {};
    return SpanMerger(step.x, step.y, step.width, row.visible[step.merge.mask], place.row, place.first)
        .merge<4>();
}

__device__ __noinline__ Eight sum_vectors(const Step& step, Place place) {
    Eight sum{};
#pragma unroll 1
    for (int j = 0; j < step.sum.count; j++) {
        const float weight = step.y.data ? read_value(step.y, place.row, j) : 1;
        const Eight term = read(step.x, {place.row, place.first + j * step.width, place.count});
        add_weighted(sum, weight, term);
    }
    return sum;
}

__device__ __noinline__ Eight block_conv(const Step& step, int depth, Place place) {
    Eight sum{};
    for (int tap = 0; tap < step.conv.taps && tap <= depth && place.count; tap++) {
        const auto by_group = [&](int channel) {
            return read_value(step.y, place.row, tap * step.y.width + channel / step.conv.group);
        };
        const View base{const_cast<float*>(step.conv.base) + tap * step.width, 0, step.width};
        const Eight x = read(step.x, {place.row - tap, place.first, place.count}), fixed = read(base, place);
        Eight varying;
        if ((step.conv.group | place.first) % 8 == 0) {
            const float shared = by_group(place.first);
            PYDFLASH_EACH(i) varying.v[i] = shared;
        } else {
            varying = one_by_one(place, by_group);
        }
        PYDFLASH_EACH(i) sum.v[i] += (fixed.v[i] + varying.v[i]) * x.v[i];
    }
    return sum;
}

// The steps that come once in a pass or in few models are function calls, so that the common ones stay
// together in the instruction cache.
__device__ __noinline__ Eight embedding(const Step& step, const Batch& batch, Place place) {
    const uint8_t* row = batch.embedding(step, place.row);
    const Matrix& table = step.embedding.table;
    if (place.first % 8 == 0)
        return place.count ? read_eight(table.type, row, place.first, table.cols) : Eight{};
    return one_by_one(place,
                      [&](int at) { return read_eight(table.type, row, at / 8 * 8, table.cols).v[at % 8]; });
}

__device__ __noinline__ Eight angles(const Step& step, const BatchRow& row, Place place) {
    return one_by_one(place, [&](int at) { return rope_angle(step, row, at); });
}

__device__ __noinline__ Eight gather(const Step& step, Place place) {
    if (!place.count) return {};
    const Eight ids = read(step.y, place);
    Eight own;
    PYDFLASH_EACH(i) own.v[i] = read_value(step.x, place.row, as_index(ids.v[i], step.indexed.count));
    return own;
}

__device__ __noinline__ Eight expert_biases(const Step& step, Place place) {
    const auto in_table = [&](int at) {
        return as_index(*step.y.at(place.row, at / step.width), step.indexed.count) * step.width +
               at % step.width;
    };
    return (step.width | place.first) % 8 == 0 && place.count
               ? read(step.x, {0, in_table(place.first), place.count})
               : one_by_one(place, [&](int at) { return *step.x.at(0, in_table(at)); });
}

__device__ __noinline__ float sum_of(int width, Place place, Eight own) {
    float sum = 0;
    PYDFLASH_EACH(i) sum += i < place.count ? own.v[i] : 0;
    return vector_sum(sum, width);
}

__device__ __noinline__ Eight softmax(int width, Place place, Eight own) {
    float top = -INFINITY;
    PYDFLASH_EACH(i) top = i < place.count ? fmaxf(top, own.v[i]) : top;
    top = reduce(top, width, -INFINITY, [](float a, float b) { return fmaxf(a, b); });
    PYDFLASH_EACH(i) own.v[i] = power_of_two(kLog2E * (own.v[i] - top));
    const float inverse = 1 / sum_of(width, place, own);
    PYDFLASH_EACH(i) own.v[i] *= inverse;
    return own;
}

__device__ __noinline__ Eight normalize(const Step& step, Place place, Eight own) {
    const float inverse =
        1 / fmaxf(sum_of(step.width, place, own) + step.normalize.epsilon, step.normalize.floor);
    PYDFLASH_EACH(i) own.v[i] *= inverse;
    return own;
}

__device__ __noinline__ Eight without_mean(int width, Place place, Eight own) {
    const float mean = sum_of(width, place, own) / width;
    PYDFLASH_EACH(i) own.v[i] -= mean;
    return own;
}

__device__ __noinline__ Eight rare_function(Function function, Eight own) {
    activate(function, own.v, 8);
    return own;
}

__device__ __forceinline__ void run_step(const Step& step, const Batch& batch, const BatchRow& row,
                                         Place place, Eight& own) {
    Eight x;
    if (reads_x_in_place(step)) x = read(step.x, place);
    switch (step.op) {
        case Op::kLoad: own = x; return;
        case Op::kEmbedding: own = embedding(step, batch, place); return;
        case Op::kAngles: own = angles(step, row, place); return;
        case Op::kGather: own = gather(step, place); return;
        case Op::kAddExpertBias: x = expert_biases(step, place); [[fallthrough]];
        case Op::kAdd: PYDFLASH_EACH(i) own.v[i] += x.v[i]; return;
        case Op::kMultiply: PYDFLASH_EACH(i) own.v[i] *= x.v[i]; return;
        case Op::kDivide: PYDFLASH_EACH(i) own.v[i] = __fdividef(own.v[i], x.v[i]); return;
        case Op::kAffine:
            PYDFLASH_EACH(i) own.v[i] = step.affine.factor * own.v[i] + step.affine.addend;
            return;
        case Op::kClamp:
            PYDFLASH_EACH(i) own.v[i] = clamped(own.v[i], step.clamp.low, step.clamp.high);
            return;
        case Op::kGate: clamp_gate(step.gate, own.v, x.v, 8); [[fallthrough]];
        case Op::kActivate: {
            const Function function = step.op == Op::kGate ? step.gate.function : step.function;
            if (function == Function::kSilu) {
                activate(Function::kSilu, own.v, 8);
            } else {
                own = rare_function(function, own);
            }
            if (step.op == Op::kGate) PYDFLASH_EACH(i) own.v[i] *= x.v[i];
            return;
        }
        case Op::kLayerNorm: own = without_mean(step.width, place, own); [[fallthrough]];
        case Op::kRmsNorm:
            return divide_by_rms(own, vector_sum(sum_of_squares(own, place.count), step.width), step.width,
                                 step.norm.epsilon);
        case Op::kSoftmax: own = softmax(step.width, place, own); return;
        case Op::kNormalize: own = normalize(step, place, own); return;
        case Op::kRope: return rope(step, place, own);
        case Op::kMergePartitions: own = merge_partitions(step, row, place); return;
        case Op::kSumVectors: own = sum_vectors(step, place); return;
        case Op::kBlockConv: own = block_conv(step, row.depth, place); return;
        case Op::kArgsort: own = argsort(step.width, place, own); return;
        case Op::kHadamard: own = hadamard(step.width, own); return;
        case Op::kStore: {
            float* to = step.x.data + place.row * step.x.row_stride + place.first;
            if (place.count == 8 && reinterpret_cast<uintptr_t>(to) % 16 == 0) {
                store_eight(to, own);
            } else {
                PYDFLASH_EACH(i) if (i < place.count) to[i] = own.v[i];
            }
            return;
        }
        case Op::kStoreCache: {
            const params::StoreCache& to = step.store_cache;
            return store_cache_run(to.cells.type, const_cast<uint8_t*>(to.cells.row(row.cells[to.cache])),
                                   place.first, own.v, place.count,
                                   /*keep_nan=*/place.first >= to.value_columns);
        }
        case Op::kStoreActivations: {
            if (!__shfl_sync(kAllLanes, place.count, 0)) return;
            const int first = place.first - 8 * lane_id(), vector = first / step.width;
            PYDFLASH_EACH(i) x.v[i] = i < place.count ? own.v[i] : 0;
            return store_activations({step.activations.format}, step.activations.data, step.width,
                                     place.row * step.activations.vectors + vector,
                                     (first - vector * step.width) / kChunk, x.v);
        }
    }
}

// Weights come from device memory, so they are asked for before the PDL wait.
__device__ __forceinline__ void prefetch_weights(const Step* steps, int count, Place place) {
#pragma unroll 1
    for (int i = 0; i < count && place.count; i++) {
        if (reads_x_in_place(steps[i]) && !steps[i].x.row_stride) prefetch_l2(steps[i].x.at(0, place.first));
    }
}

__global__ void __launch_bounds__(kMaxVectorWidth / 8)
    interpret_elementwise(const __grid_constant__ Args args) {
    __shared__ __align__(16) uint8_t step_bytes[kMaxSteps * sizeof(Step)];
    __shared__ BatchRow row;
    pdl_trigger();
    const Batch& batch = *args.batch;
    int index = 0;
    while (index + 1 < args.count && blockIdx.x >= args.kernels[index + 1].first_block) index++;
    const Args::Entry& fused = args.kernels[index];
    for (int i = threadIdx.x; i < fused.count * sizeof(Step) / 8; i += blockDim.x)
        reinterpret_cast<uint64_t*>(step_bytes)[i] = reinterpret_cast<const uint64_t*>(fused.steps)[i];
    const int own_row = args.first_row + blockIdx.y;
    if (own_row >= batch.rows.size) return;
    if (threadIdx.x < sizeof(BatchRow) / 4)
        reinterpret_cast<int*>(&row)[threadIdx.x] =
            reinterpret_cast<const int*>(&batch.row(own_row))[threadIdx.x];
    __syncthreads();

    const Step* steps = reinterpret_cast<const Step*>(step_bytes);
    const int start = (blockIdx.x - fused.first_block) * fused.tile, first = start + 8 * threadIdx.x;
    const Place place{own_row, first, min(8, max(0, min(fused.size, start + fused.tile) - first))};
    prefetch_weights(steps, fused.count, place);
    pdl_wait();

    Eight own{};
#pragma unroll 1
    for (int i = 0; i < fused.count; i++) run_step(steps[i], batch, row, place, own);
}

}  // namespace

void launch_elementwise(const Target& target, const ElementwiseLaunch& launch, const Step* steps) {
    for (size_t first = 0; first < launch.kernels.size(); first += kMaxFused) {
        const auto kernels = std::span(launch.kernels)
                                 .subspan(first, std::min<size_t>(kMaxFused, launch.kernels.size() - first));
        int threads = kUsualThreads, exchanged = 0, blocks = 0;
        for (const FusedKernel& fused : kernels) {
            threads = std::max(threads, 32 * ceil_div(fused.tile, kChunk));
            for (const Step& step : fused.steps)
                exchanged = std::max(exchanged, step.op == Op::kArgsort                            ? 2
                                                : step.op == Op::kRope || step.op == Op::kHadamard ? 1
                                                                                                   : 0);
        }
        Args args{.batch = target.batch, .first_row = target.first_row};
        for (const FusedKernel& fused : kernels) {
            const int tile = fused.tile ? fused.tile : 8 * threads, count = fused.steps.size();
            args.kernels[args.count++] = {steps, count, fused.size, tile, blocks};
            steps += count, blocks += ceil_div(fused.size, tile);
        }
        target.queue.launch(interpret_elementwise, dim3(blocks, target.rows), threads,
                            exchanged * threads * sizeof(Eight), args);
    }
}

}  // namespace pydflash::cuda
