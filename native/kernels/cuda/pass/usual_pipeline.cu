// The pipelines that come in every layer, as straight-line code. They take microseconds, most of them
// latency. So addresses and weights are made ready before the PDL wait, and all inputs are asked for at once
// after it. A usual pipeline has some of the steps of `Form`, in that order; pipeline.cu interprets all
// others.
#include <optional>

#include "kernels/cuda/pass/activations.cuh"
#include "kernels/cuda/pass/cache_rows.cuh"
#include "kernels/cuda/pass/row_sum.cuh"
#include "kernels/cuda/pass/row_values.cuh"
#include "kernels/cuda/pass/span_merger.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kMaxForms = 4, kUsualThreads = 128, kMaxThreads = 512;
constexpr int kMaxPlainThreads = kMaxVectorWidth / 8;
constexpr int kAtOnce = 8;  // partial sums or experts
constexpr int kSpansAtOnce = 24;

// Each is a kernel of its own. Merging spans needs many registers to have them all in flight. A prompt's
// pipelines, which only load whole sums, are bound by memory, and need few registers so that many warps run.
enum class Kind { kAny, kMerges, kPlain };

struct Norm {
    int width = 0;
    float epsilon = 0;
};

struct Form {
    int size = 0, first_block = 0;
    Step source;
    Norm first_norm;
    View first_weight, addend, first_stores[2];
    Norm norm;
    int function = -1;
    View weight;
    View factor;  // or RoPE's angles
    Gating gating = Gating::kPlain;
    float limit = 0;
    int rope_width = 0, rope_pairs = 0, rope_neighbours = 0;
    View stores[2];
    Matrix cells;
    int cache = 0;
    bool keep_nan = false;

    struct Operand {
        uint8_t* data = nullptr;
        int format, width, count;
    } operands[kMaxSegments];
};

struct Args {
    const Batch* batch;
    int first_row, count, cluster;
    Form forms[kMaxForms];
};

// Null for a step that the pipeline lacks.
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
    for (int first = 0; first < step.count; first += kAtOnce) {
        Eight runs[kAtOnce] = {};
        float factors[kAtOnce];
#pragma unroll
        for (int j = 0; j < kAtOnce; j++) {
            factors[j] = weights && first + j < step.count ? weights[(first + j) * apart] : 1;
            if (first + j < step.count) runs[j] = load_eight(at + (first + j) * step.x.stride);
        }
#pragma unroll 1
        for (int part = 1; part < step.x.parts; part++) {
#pragma unroll
            for (int j = 0; j < kAtOnce; j++) {
                const int vector = min(first + j, step.count - 1);
                add_to(runs[j], load_eight(at + part * step.x.part_stride + vector * step.x.stride));
            }
        }
#pragma unroll
        for (int j = 0; j < kAtOnce; j++) {
            if (first + j < step.count) add_weighted(sum, factors[j], runs[j]);
        }
    }
    return sum;
}

__device__ __forceinline__ Eight block_conv(const Step& step, const float* at, const float* by_group, int col,
                                            int depth) {
    Eight sum{};
#pragma unroll 1
    for (int tap = 0; tap < step.count && tap <= depth; tap++) {
        float parts[kAtOnce], varying = 0;
#pragma unroll
        for (int j = 0; j < kAtOnce; j++)
            parts[j] = j < step.y.parts ? by_group[tap * step.y.stride + j * step.y.part_stride] : 0;
        const Eight fixed = load_eight(reinterpret_cast<const float*>(step.table.row(tap)) + col);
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

__device__ __forceinline__ void rope(const Form& form, int column, const Eight& cos, const Eight& sin,
                                     Eight& own) {
    const bool second = column >= form.rope_pairs, turned = column < 2 * form.rope_pairs;
    const int partner = lane_id() + (second ? -1 : 1) * form.rope_pairs / 8;
    const Eight before = own;
    PYDFLASH_EACH(i) {
        const float other = __shfl_sync(kAllLanes, before.v[i], partner);
        if (turned && form.rope_neighbours) {
            const auto half = [&](const Eight& all) { return column % 16 ? all.v[4 + i / 2] : all.v[i / 2]; };
            own.v[i] = rotated(before.v[i], before.v[i ^ 1], i % 2, half(cos), half(sin));
        } else if (turned) {
            own.v[i] = rotated(before.v[i], other, second, cos.v[i], sin.v[i]);
        }
    }
}

constexpr int most_threads(Kind kind) {
    return kind == Kind::kMerges ? kUsualThreads : kind == Kind::kPlain ? kMaxPlainThreads : kMaxThreads;
}

template <Kind kKind>
__global__ void __launch_bounds__(most_threads(kKind)) usual_pipelines(const __grid_constant__ Args args) {
    constexpr bool kMerges = kKind == Kind::kMerges, kPlain = kKind == Kind::kPlain;
    pdl_trigger();
    int index = 0;
    while (index + 1 < args.count && blockIdx.x >= args.forms[index + 1].first_block) index++;
    const Form& form = args.forms[index];
    const Step& source = form.source;
    const int row = args.first_row + blockIdx.y;
    const int first = 8 * ((blockIdx.x - form.first_block) * blockDim.x + threadIdx.x);
    const bool real = first < form.size;
    const int col = real ? first : 0;

    const auto address = [](const View& view, int row, int col) {
        return address_in<!kPlain>(view, row, col);
    };
    Eight weight;
    if (!kPlain) weight = load_if(address(form.weight, row, col));
    const float* first_weight = address(form.first_weight, row, col);
    if (first_weight && !kPlain) prefetch_l2(first_weight);
    for (int tap = 0; !kPlain && source.op == Op::kBlockConv && tap < source.count; tap++)
        prefetch_l2(source.table.row(tap) + sizeof(float) * col);
    if (row >= args.batch->rows.size) return;
    const BatchRow& own_row = args.batch->row(row);
    const int depth = own_row.depth;
    uint8_t* cell =
        form.cells.data ? const_cast<uint8_t*>(form.cells.row(own_row.cells[form.cache])) : nullptr;
    SpanMerger spans;
    if constexpr (kMerges) spans = {source.x, source.y, source.width, own_row.visible[source.kind], row, col};
    RowSum row_sum(kPlain ? 1 : args.cluster);

    const float* x = address(source.x, row, col);
    const float* y =
        kPlain ? nullptr : address(source.y, row, source.op == Op::kBlockConv ? col / source.kind : 0);
    const float* addend_at = address(form.addend, row, col);
    float *first_store = address(form.first_stores[0], row, col), *store = address(form.stores[0], row, col);

    // These are RoPE's cosines and sines, or the factor's first two parts.
    const int column = form.rope_width ? col % form.rope_width : 0;
    const int pair = column >= 2 * form.rope_pairs ? 0
                     : form.rope_neighbours        ? column / 16 * 8
                                                   : column % max(1, form.rope_pairs);
    const float* factor_at = address(form.factor, row, form.rope_width ? pair : col);
    const float* second_at = form.rope_width         ? factor_at + form.rope_pairs
                             : form.factor.parts > 1 ? factor_at + form.factor.part_stride
                                                     : nullptr;
    int vector = 0, chunk = 0;
    if (const Form::Operand& operand = form.operands[0]; operand.data) {
        const int start = first - 8 * lane_id();
        vector = row * operand.count + start / operand.width, chunk = start % operand.width / kChunk;
    }
    asm volatile("" : "+r"(vector), "+r"(chunk));
    pdl_wait();

    Eight addend = load_if(addend_at), factor = load_if(factor_at), second, own;
    if (!kPlain) second = load_if(second_at);
    if constexpr (kMerges) {
        own = spans.merge<kSpansAtOnce>();
    } else if constexpr (kPlain) {
        own = load_eight(x);
    } else if (source.op == Op::kLoad) {
        own = sum_of_parts(x, source.x.parts, source.x.part_stride);
    } else {
        own = source.op == Op::kSumVectors ? sum_vectors(source, x, y) : block_conv(source, x, y, col, depth);
    }

    rms_norm(form.first_norm, row_sum, real, own);
    if (first_weight) {
        const Eight loaded = load_eight(first_weight);
        PYDFLASH_EACH(i) own.v[i] *= loaded.v[i];
    }
    if (addend_at) {
        if (!kPlain) add_parts(addend, addend_at, 1, form.addend.parts, form.addend.part_stride);
        PYDFLASH_EACH(i) own.v[i] += addend.v[i];
    }
    if (first_store && real) store_twice(first_store, form.first_stores[1], row, col, own);
    rms_norm(form.norm, row_sum, real, own);

    const bool multiplies = factor_at && !form.rope_width;
    if (multiplies) {
        if (!kPlain) PYDFLASH_EACH(i) factor.v[i] += second.v[i];
        if (!kPlain) add_parts(factor, factor_at, 2, form.factor.parts, form.factor.part_stride);
        clamp_gate({.count = static_cast<int>(form.gating), .b = form.limit}, own.v, factor.v, 8);
    }
    if (form.function >= 0) activate(static_cast<Function>(form.function), own.v, 8);
    if (kPlain) weight = load_if(address(form.weight, row, col));
    if (form.weight.data) PYDFLASH_EACH(i) own.v[i] *= weight.v[i];
    if (multiplies) PYDFLASH_EACH(i) own.v[i] *= factor.v[i];
    if (kPlain) second = load_if(second_at);
    if (form.rope_width) rope(form, column, factor, second, own);

    if (store && real) store_twice(store, form.stores[1], row, col, own);
    if (cell) store_cache_run(form.cells.type, cell, col, own.v, real, form.keep_nan);
    PYDFLASH_EACH(i) own.v[i] = real ? own.v[i] : 0;
#pragma unroll 1
    for (int i = 0; i < kMaxSegments && form.operands[i].data && first - 8 * lane_id() < form.size; i++) {
        const Form::Operand& operand = form.operands[i];
        store_activations({operand.format}, operand.data, operand.width, vector, chunk, own.v);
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

bool is_usual_source(const Step& step) {
    if (!has_whole_runs(step.x)) return false;
    if (step.op == Op::kSumVectors)
        return step.x.width == step.width && step.y.parts == 1 &&
               (step.y.width == 1 || step.y.width == step.count);
    if (step.op == Op::kBlockConv)
        return step.kind % 8 == 0 && step.y.parts <= kAtOnce &&
               reinterpret_cast<uintptr_t>(step.table.data) % 16 == 0;
    return step.op == Op::kLoad || step.op == Op::kMergePartitions;
}

// Matches the steps to the form from the last one backwards.
std::optional<Form> usual_form(const FusedKernel& pipeline) {
    if (pipeline.size % 8 || (pipeline.tile && pipeline.tile != pipeline.size) ||
        !is_usual_source(pipeline.steps[0]))
        return {};
    Form form{.size = pipeline.size, .source = pipeline.steps[0]};
    const Step* next = &pipeline.steps.back();
    const auto take = [&](Op op, bool fits = true) { return next->op == op && fits ? next-- : nullptr; };
    const auto take_view = [&](Op op, bool fits = true) {
        const Step* step = take(op, fits && has_whole_runs(next->x));
        return step ? step->x : View{};
    };
    const auto take_norm = [&] {
        const Step* step = take(Op::kRmsNorm);
        return step ? Norm{step->width, step->a} : Norm{};
    };

    for (int operands = 0, stores = 0; next->op >= Op::kStore; next--) {
        const Step& sink = *next;
        if (sink.op == Op::kStoreActivations && operands < kMaxSegments &&
            (!operands || sink.width == form.operands[0].width)) {
            form.operands[operands++] = {static_cast<uint8_t*>(const_cast<void*>(sink.table.data)), sink.kind,
                                         sink.width, sink.count};
        } else if (sink.op == Op::kStore && stores < 2 && has_whole_runs(sink.x)) {
            form.stores[stores++] = sink.x;
        } else if (sink.op == Op::kStoreCache && !form.cells.data) {
            form.cells = sink.table, form.cache = sink.kind, form.keep_nan = sink.count;
        } else {
            return {};
        }
    }
    if (const Step* step =
            take(Op::kRope, !pipeline.tile && next->count % 8 == 0 && has_whole_runs(next->x))) {
        form.factor = step->x;
        form.rope_width = step->width, form.rope_pairs = step->count, form.rope_neighbours = step->kind;
    } else if (const Step* gate = take(Op::kGate, has_whole_runs(next->x))) {
        form.factor = gate->x, form.function = gate->kind;
        form.gating = static_cast<Gating>(gate->count), form.limit = gate->b;
    } else {
        form.factor = take_view(Op::kMultiply, next->x.row_stride != 0);
    }
    if (form.function < 0) {
        form.weight = take_view(Op::kMultiply, next->x.row_stride == 0);
        if (const Step* step = take(Op::kActivate)) form.function = step->kind;
    }
    form.norm = take_norm();
    for (View& store : form.first_stores) store = take_view(Op::kStore);
    form.addend = take_view(Op::kAdd);
    form.first_weight = take_view(Op::kMultiply, next->x.row_stride == 0);
    form.first_norm = take_norm();
    return next == pipeline.steps.data() ? std::optional(form) : std::nullopt;
}

Kind kind_of(const Target& target, const ElementwiseLaunch& launch) {
    const auto loads_whole_sums = [](const FusedKernel& pipeline) {
        return pipeline.steps[0].op == Op::kLoad &&
               std::ranges::all_of(pipeline.steps, [](const Step& step) { return step.x.parts == 1; });
    };
    if (launch.kernels[0].steps[0].op == Op::kMergePartitions) return Kind::kMerges;
    return target.prompts && std::ranges::all_of(launch.kernels, loads_whole_sums) ? Kind::kPlain
                                                                                   : Kind::kAny;
}

}  // namespace

bool launch_usual_pipelines(const Target& target, const ElementwiseLaunch& launch) {
    const Kind kind = kind_of(target, launch);
    std::vector<Form> forms;
    int threads = kUsualThreads, cluster = 1, values = 0;
    bool in_pieces = true;
    for (const FusedKernel& pipeline : launch.kernels) {
        const std::optional<Form> form = usual_form(pipeline);
        if (!form || (kind == Kind::kMerges) != (form->source.op == Op::kMergePartitions)) return false;
        forms.push_back(*form);
        values += pipeline.size * target.rows, in_pieces &= !pipeline.tile;
        if (pipeline.tile <= 8 * kUsualThreads) continue;

        // One SM would take too long to read a wide row's partial sums, so a cluster shares them out.
        const int warps = ceil_div(pipeline.tile, kChunk);
        threads = 32 * ceil_div(warps, kind == Kind::kPlain || (target.prompts && 32 * warps <= kMaxThreads)
                                           ? 1
                                           : RowSum::most_blocks(target.queue));
        cluster = ceil_div(32 * warps, threads);
        if (launch.kernels.size() > 1 || threads > most_threads(kind)) return false;
    }
    while (in_pieces && threads > 32 && values <= 4 * threads * target.queue.sms) threads /= 2;
    for (size_t first = 0; first < forms.size(); first += kMaxForms) {
        Args args{.batch = target.batch, .first_row = target.first_row, .cluster = cluster};
        int blocks = 0;
        for (; args.count < kMaxForms && first + args.count < forms.size(); args.count++) {
            Form& form = args.forms[args.count] = forms[first + args.count];
            form.first_block = std::exchange(blocks, blocks + ceil_div(form.size, 8 * threads));
        }
        const auto kernel = kind == Kind::kMerges  ? usual_pipelines<Kind::kMerges>
                            : kind == Kind::kPlain ? usual_pipelines<Kind::kPlain>
                                                   : usual_pipelines<Kind::kAny>;
        target.queue.launch_clusters(kernel, dim3(blocks, target.rows), cluster, threads, 0, args);
    }
    return true;
}

}  // namespace pydflash::cuda
