// The fused kernels that come in every layer, as straight-line code. They take microseconds, most of them
// latency. So addresses and weights are made ready before the PDL wait, and all inputs are asked for at once
// after it. Such a kernel has some of the steps of `FastPath`, in that order; pipeline.cu interprets all
// others.
#include <optional>

#include "kernels/cuda/pass/activations.cuh"
#include "kernels/cuda/pass/cache_rows.cuh"
#include "kernels/cuda/pass/row_sum.cuh"
#include "kernels/cuda/pass/row_values.cuh"
#include "kernels/cuda/pass/span_merger.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kMaxPaths = 4, kUsualThreads = 128, kMaxThreads = 512;
constexpr int kMaxPlainThreads = kMaxVectorWidth / 8;
constexpr int kAtOnce = 8;  // partial sums or experts
constexpr int kPartitionsAtOnce = 24;

// Each is a kernel of its own. Merging partitions needs many registers to have them all in flight. A prompt's
// fused kernels, which only load whole sums, are bound by memory, and need few registers so that many warps
// run.
enum class Kind { kAny, kMerges, kPlain };

struct Norm {
    int width = 0;
    float epsilon = 0;
};

struct FastPath {
    int size = 0, first_block = 0;
    Step source;
    int first_hadamard = 0;  // a width. A quantised cache has these transforms around attention
    Norm first_norm;
    View first_weight;
    bool has_affine = false;
    params::Affine affine{};
    View first_addend, addend;  // such as a shared expert's result, and the residual
    View first_stores[2];
    Norm norm;
    int function = -1;
    View weight;
    View factor;  // or RoPE's angles
    params::Gate gate{};
    int rope_width = 0, rope_pairs = 0, rope_neighbours = 0;
    int hadamard = 0;
    View stores[2];
    Matrix cells;
    int cache = 0;
    int value_columns = 0;

    struct Rounded {
        uint8_t* data = nullptr;
        int format, width, count;
    } rounded[kMaxSegments];
};

struct Args {
    const Batch* batch;
    int first_row, count, cluster;
    FastPath paths[kMaxPaths];
};

// Null for a step that the fused kernel lacks.
template <bool kEarly>
__device__ __forceinline__ float* address_in(const View& view, int row, int col) {
    float* at = view.data ? view.at(row, col) : nullptr;
    if constexpr (kEarly) asm volatile("" : "+l"(at));  // keeps the division before the PDL wait
    return at;
}

__device__ __forceinline__ Eight load_if(const float* at) {
    return at ? load_eight(at) : Eight{};
}

// A value is stored twice where a drafter wants it too.
__device__ __forceinline__ void store_twice(float* to, const View& also, int row, int col, const Eight& own) {
    store_eight(to, own);
    if (also.data) store_eight(also.at(row, col), own);
}

// Adds partial sums first..parts to `sum`, with all of them in flight at once.
__device__ __forceinline__ void add_parts(Eight& sum, const float* at, int first, int parts, int stride) {
    if (parts <= first) return;
    Eight runs[kAtOnce] = {};
#pragma unroll
    for (int j = first; j < kAtOnce; j++) {
        if (j < parts) runs[j] = load_eight(at + j * stride);
    }
#pragma unroll
    for (int j = first; j < kAtOnce; j++) add_to(sum, runs[j]);
}

__device__ __forceinline__ Eight sum_of_parts(const float* at, int parts, int stride) {
    Eight sum = load_eight(at);
    add_parts(sum, at, 1, parts, stride);
    return sum;
}

__device__ __forceinline__ Eight sum_vectors(const Step& step, const float* at, const float* weights) {
    const int apart = step.y.width == 1 ? step.y.stride : 1;
    Eight sum{};
#pragma unroll 1
    for (int first = 0; first < step.sum.count; first += kAtOnce) {
        Eight runs[kAtOnce] = {};
        float factors[kAtOnce];
#pragma unroll
        for (int j = 0; j < kAtOnce; j++) {
            factors[j] = weights && first + j < step.sum.count ? weights[(first + j) * apart] : 1;
            if (first + j < step.sum.count) runs[j] = load_eight(at + (first + j) * step.x.stride);
        }
#pragma unroll 1
        for (int part = 1; part < step.x.parts; part++) {
#pragma unroll
            for (int j = 0; j < kAtOnce; j++) {
                const int vector = min(first + j, step.sum.count - 1);
                add_to(runs[j], load_eight(at + part * step.x.part_stride + vector * step.x.stride));
            }
        }
#pragma unroll
        for (int j = 0; j < kAtOnce; j++) {
            if (first + j < step.sum.count) add_weighted(sum, factors[j], runs[j]);
        }
    }
    return sum;
}

__device__ __forceinline__ Eight block_conv(const Step& step, const float* at, const float* by_group, int col,
                                            int depth) {
    Eight sum{};
#pragma unroll 1
    for (int tap = 0; tap < step.conv.taps && tap <= depth; tap++) {
        float parts[kAtOnce], varying = 0;
#pragma unroll
        for (int j = 0; j < kAtOnce; j++)
            parts[j] = j < step.y.parts ? by_group[tap * step.y.stride + j * step.y.part_stride] : 0;
        const Eight fixed = load_eight(step.conv.base + tap * step.width + col);
        const Eight x = sum_of_parts(at - tap * step.x.row_stride, step.x.parts, step.x.part_stride);
#pragma unroll
        for (float part : parts) varying += part;
        PYDFLASH_EACH(i) sum.v[i] += (fixed.v[i] + varying) * x.v[i];
    }
    return sum;
}

__device__ __forceinline__ void rms_norm(Norm norm, RowSum& row_sum, bool real, Eight& own) {
    if (!norm.width) return;
    float sum = sum_of_squares(own, 8);
    if (lies_in_warp(norm.width)) {
        for (int step = 1; step < norm.width / 8; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
    } else {
        sum = row_sum(real ? sum : 0);
    }
    divide_by_rms(own, sum, norm.width, norm.epsilon);
}

__device__ __forceinline__ void rope(const FastPath& path, int column, const Eight& cos, const Eight& sin,
                                     Eight& own) {
    const bool second = column >= path.rope_pairs, turned = column < 2 * path.rope_pairs;
    const int partner = lane_id() + (second ? -1 : 1) * path.rope_pairs / 8;
    const Eight before = own;
    PYDFLASH_EACH(i) {
        const float other = __shfl_sync(kAllLanes, before.v[i], partner);
        if (turned && path.rope_neighbours) {
            const auto half = [&](const Eight& all) { return column % 16 ? all.v[4 + i / 2] : all.v[i / 2]; };
            own.v[i] = rotated(before.v[i], before.v[i ^ 1], i % 2, half(cos), half(sin));
        } else if (turned) {
            own.v[i] = rotated(before.v[i], other, second, cos.v[i], sin.v[i]);
        }
    }
}

__device__ __forceinline__ void hadamard(int width, Eight& own) {
    if (!width) [[likely]]
        return;
    own = hadamard_transform(width, own, [](Eight values, int distance) {
        PYDFLASH_EACH(i) values.v[i] = __shfl_xor_sync(kAllLanes, values.v[i], distance);
        return values;
    });
}

constexpr int most_threads(Kind kind) {
    return kind == Kind::kMerges ? kUsualThreads : kind == Kind::kPlain ? kMaxPlainThreads : kMaxThreads;
}

template <Kind kKind>
__global__ void __launch_bounds__(most_threads(kKind)) fast_elementwise(const __grid_constant__ Args args) {
    constexpr bool kMerges = kKind == Kind::kMerges, kPlain = kKind == Kind::kPlain;
    pdl_trigger();
    int index = 0;
    while (index + 1 < args.count && blockIdx.x >= args.paths[index + 1].first_block) index++;
    const FastPath& path = args.paths[index];
    const Step& source = path.source;
    const int row = args.first_row + blockIdx.y;
    const int first = 8 * ((blockIdx.x - path.first_block) * blockDim.x + threadIdx.x);
    const bool real = first < path.size;
    const int col = real ? first : 0;

    const auto address = [](const View& view, int row, int col) {
        return address_in<!kPlain>(view, row, col);
    };
    Eight weight;
    if (!kPlain) weight = load_if(address(path.weight, row, col));
    const float* first_weight = address(path.first_weight, row, col);
    if (first_weight && !kPlain) prefetch_l2(first_weight);
    for (int tap = 0; !kPlain && source.op == Op::kBlockConv && tap < source.conv.taps; tap++)
        prefetch_l2(source.conv.base + tap * source.width + col);
    if (row >= args.batch->rows.size) return;
    const BatchRow& own_row = args.batch->row(row);
    const int depth = own_row.depth;
    uint8_t* cell =
        path.cells.data ? const_cast<uint8_t*>(path.cells.row(own_row.cells[path.cache])) : nullptr;
    SpanMerger partitions;
    if constexpr (kMerges)
        partitions = {source.x, source.y, source.width, own_row.visible[source.merge.mask], row, col};
    RowSum row_sum(kPlain ? 1 : args.cluster);

    const float* x = address(source.x, row, col);
    const float* y =
        kPlain ? nullptr : address(source.y, row, source.op == Op::kBlockConv ? col / source.conv.group : 0);
    const float* addend_at = address(path.addend, row, col);
    float *first_store = address(path.first_stores[0], row, col), *store = address(path.stores[0], row, col);

    // These are RoPE's cosines and sines, or the factor's first two parts.
    const int column = path.rope_width ? col % path.rope_width : 0;
    const int pair = column >= 2 * path.rope_pairs ? 0
                     : path.rope_neighbours        ? column / 16 * 8
                                                   : column % max(1, path.rope_pairs);
    const float* factor_at = address(path.factor, row, path.rope_width ? pair : col);
    const float* second_at = path.rope_width         ? factor_at + path.rope_pairs
                             : path.factor.parts > 1 ? factor_at + path.factor.part_stride
                                                     : nullptr;
    int vector = 0, chunk = 0;
    if (const FastPath::Rounded& to = path.rounded[0]; to.data) {
        const int start = first - 8 * lane_id();
        vector = row * to.count + start / to.width, chunk = start % to.width / kChunk;
    }
    asm volatile("" : "+r"(vector), "+r"(chunk));
    pdl_wait();

    Eight addend = load_if(addend_at), factor = load_if(factor_at), second, own;
    if (!kPlain) second = load_if(second_at);
    if constexpr (kMerges) {
        own = partitions.merge<kPartitionsAtOnce>();
    } else if constexpr (kPlain) {
        own = load_eight(x);
    } else if (source.op == Op::kLoad) {
        own = sum_of_parts(x, source.x.parts, source.x.part_stride);
    } else {
        own = source.op == Op::kSumVectors ? sum_vectors(source, x, y) : block_conv(source, x, y, col, depth);
    }

    hadamard(path.first_hadamard, own);
    rms_norm(path.first_norm, row_sum, real, own);
    if (first_weight) {
        const Eight loaded = load_eight(first_weight);
        PYDFLASH_EACH(i) own.v[i] *= loaded.v[i];
    }
    if (path.has_affine) PYDFLASH_EACH(i) own.v[i] = path.affine.factor * own.v[i] + path.affine.addend;
    if (const View& first = path.first_addend; first.data)  // There are no registers to load it earlier.
        add_to(own, sum_of_parts(first.at(row, col), kPlain ? 1 : first.parts, first.part_stride));
    if (addend_at) {
        if (!kPlain) add_parts(addend, addend_at, 1, path.addend.parts, path.addend.part_stride);
        PYDFLASH_EACH(i) own.v[i] += addend.v[i];
    }
    if (first_store && real) store_twice(first_store, path.first_stores[1], row, col, own);
    rms_norm(path.norm, row_sum, real, own);

    const bool multiplies = factor_at && !path.rope_width;
    if (multiplies) {
        if (!kPlain) PYDFLASH_EACH(i) factor.v[i] += second.v[i];
        if (!kPlain) add_parts(factor, factor_at, 2, path.factor.parts, path.factor.part_stride);
        clamp_gate(path.gate, own.v, factor.v, 8);
    }
    if (path.function >= 0) activate(static_cast<Function>(path.function), own.v, 8);
    if (kPlain) weight = load_if(address(path.weight, row, col));
    if (path.weight.data) PYDFLASH_EACH(i) own.v[i] *= weight.v[i];
    if (multiplies) PYDFLASH_EACH(i) own.v[i] *= factor.v[i];
    if (kPlain) second = load_if(second_at);
    if (path.rope_width) rope(path, column, factor, second, own);
    hadamard(path.hadamard, own);

    if (store && real) store_twice(store, path.stores[1], row, col, own);
    if (cell)
        store_cache_run(path.cells.type, cell, col, own.v, real, /*keep_nan=*/col >= path.value_columns);
    PYDFLASH_EACH(i) own.v[i] = real ? own.v[i] : 0;
#pragma unroll 1
    for (int i = 0; i < kMaxSegments && path.rounded[i].data && first - 8 * lane_id() < path.size; i++) {
        const FastPath::Rounded& to = path.rounded[i];
        store_activations({to.format}, to.data, to.width, vector, chunk, own.v);
    }
}

// Whether each thread's 8 values lie in a row and start on 16 bytes.
bool has_whole_runs(const View& view) {
    const bool no_gaps = view.stride == view.width;
    const int64_t offsets =
        reinterpret_cast<uintptr_t>(view.data) / sizeof(float) | view.row_stride | view.part_stride;
    return view.step == 1 && view.parts <= kAtOnce && offsets % 4 == 0 &&
           (no_gaps || (view.width % 8 == 0 && view.stride % 4 == 0));
}

bool is_fast_source(const Step& step) {
    if (!has_whole_runs(step.x)) return false;
    if (step.op == Op::kSumVectors)
        return step.x.width == step.width && step.y.parts == 1 &&
               (step.y.width == 1 || step.y.width == step.sum.count);
    if (step.op == Op::kBlockConv)
        return step.conv.group % 8 == 0 && step.y.parts <= kAtOnce &&
               reinterpret_cast<uintptr_t>(step.conv.base) % 16 == 0;
    return step.op == Op::kLoad || step.op == Op::kMergePartitions;
}

// Matches the steps to the fast path from the last one backwards.
std::optional<FastPath> fast_path(const FusedKernel& fused) {
    if (fused.size % 8 || (fused.tile && fused.tile != fused.size) || !is_fast_source(fused.steps[0]))
        return {};
    FastPath path{.size = fused.size, .source = fused.steps[0]};
    const Step* next = &fused.steps.back();
    const auto take = [&](Op op, bool fits = true) { return next->op == op && fits ? next-- : nullptr; };
    const auto take_view = [&](Op op, bool fits = true) {
        const Step* step = take(op, fits && has_whole_runs(next->x));
        return step ? step->x : View{};
    };
    const auto take_norm = [&] {
        const Step* step = take(Op::kRmsNorm);
        return step ? Norm{step->width, step->norm.epsilon} : Norm{};
    };
    const auto take_hadamard = [&] {
        const Step* step = take(Op::kHadamard, !fused.tile);  // then each vector lies in one warp
        return step ? step->width : 0;
    };

    for (int rounded = 0, stores = 0; next->is(OpTraits::kStore); next--) {
        const Step& store = *next;
        if (store.op == Op::kStoreActivations && rounded < kMaxSegments &&
            (!rounded || store.width == path.rounded[0].width)) {
            path.rounded[rounded++] = {store.activations.data, store.activations.format, store.width,
                                       store.activations.vectors};
        } else if (store.op == Op::kStore && stores < 2 && has_whole_runs(store.x)) {
            path.stores[stores++] = store.x;
        } else if (store.op == Op::kStoreCache && !path.cells.data) {
            path.cells = store.store_cache.cells;
            path.cache = store.store_cache.cache;
            path.value_columns = store.store_cache.value_columns;
        } else {
            return {};
        }
    }
    path.hadamard = take_hadamard();
    if (next->op == Op::kRope && !fused.tile && next->rope.pairs % 8 == 0 && has_whole_runs(next->x)) {
        const Step* step = next--;
        path.factor = step->x;
        path.rope_width = step->width;
        path.rope_pairs = step->rope.pairs;
        path.rope_neighbours = step->rope.neighbours;
    } else if (const Step* gate = take(Op::kGate, has_whole_runs(next->x))) {
        path.factor = gate->x;
        path.function = static_cast<int>(gate->gate.function);
        path.gate = gate->gate;
    } else {
        path.factor = take_view(Op::kMultiply, next->x.row_stride != 0);
    }
    if (path.function < 0) {
        path.weight = take_view(Op::kMultiply, next->x.row_stride == 0);
        if (const Step* step = take(Op::kActivate)) path.function = static_cast<int>(step->function);
    }
    path.norm = take_norm();
    for (View& store : path.first_stores) store = take_view(Op::kStore);
    path.addend = take_view(Op::kAdd);
    path.first_addend = take_view(Op::kAdd);
    if (const Step* step = take(Op::kAffine)) path.has_affine = true, path.affine = step->affine;
    path.first_weight = take_view(Op::kMultiply, next->x.row_stride == 0);
    path.first_norm = take_norm();
    path.first_hadamard = take_hadamard();
    return next == fused.steps.data() ? std::optional(path) : std::nullopt;
}

Kind kind_of(const Target& target, const ElementwiseLaunch& launch) {
    const auto loads_whole_sums = [](const FusedKernel& fused) {
        return fused.steps[0].op == Op::kLoad &&
               std::ranges::all_of(fused.steps, [](const Step& step) { return step.x.parts == 1; });
    };
    if (launch.kernels[0].steps[0].op == Op::kMergePartitions) return Kind::kMerges;
    return target.prompts && std::ranges::all_of(launch.kernels, loads_whole_sums) ? Kind::kPlain
                                                                                   : Kind::kAny;
}

}  // namespace

bool launch_fast_elementwise(const Target& target, const ElementwiseLaunch& launch) {
    const Kind kind = kind_of(target, launch);
    std::vector<FastPath> paths;
    int threads = kUsualThreads, cluster = 1, values = 0;
    bool any_tile = true;
    for (const FusedKernel& fused : launch.kernels) {
        const std::optional<FastPath> path = fast_path(fused);
        if (!path || (kind == Kind::kMerges) != (path->source.op == Op::kMergePartitions)) return false;
        paths.push_back(*path);
        values += fused.size * target.rows, any_tile &= !fused.tile;
        if (fused.tile <= 8 * kUsualThreads) continue;

        // One SM would take too long to read a wide row's partial sums, so a cluster shares them out.
        const int warps = ceil_div(fused.tile, kChunk);
        threads = 32 * ceil_div(warps, kind == Kind::kPlain || (target.prompts && 32 * warps <= kMaxThreads)
                                           ? 1
                                           : RowSum::most_blocks(target.queue));
        cluster = ceil_div(32 * warps, threads);
        if (launch.kernels.size() > 1 || threads > most_threads(kind)) return false;
    }
    while (any_tile && threads > 32 && values <= 4 * threads * target.queue.sms) threads /= 2;
    for (size_t first = 0; first < paths.size(); first += kMaxPaths) {
        Args args{.batch = target.batch, .first_row = target.first_row, .cluster = cluster};
        int blocks = 0;
        for (; args.count < kMaxPaths && first + args.count < paths.size(); args.count++) {
            FastPath& path = args.paths[args.count] = paths[first + args.count];
            path.first_block = std::exchange(blocks, blocks + ceil_div(path.size, 8 * threads));
        }
        const auto kernel = kind == Kind::kMerges  ? fast_elementwise<Kind::kMerges>
                            : kind == Kind::kPlain ? fast_elementwise<Kind::kPlain>
                                                   : fast_elementwise<Kind::kAny>;
        target.queue.launch_clusters(kernel, dim3(blocks, target.rows), cluster, threads, 0, args);
    }
    return true;
}

}  // namespace pydflash::cuda
