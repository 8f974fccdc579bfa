// The matmul for a few rows, which is bound by the speed of memory.
//
// A block takes some tiles of 16 rows, over one part of split-K, and there are about as many blocks as SMs.
// Each warp streams its tile's weights through a ring of its own, which it starts to fill while the kernel
// before it still runs (PDL). The block shares the activations, which come a window of a few chunks at a
// time. With experts, the blocks are shared evenly among those that have been chosen.
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/pass/few_row_plan.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kFragmentSlabBytes = 8 * Activations::kVectorBytes;

struct Args {
    MatmulSegment segments[kMaxSegments];
    int stages[kMaxSegments];  // of weights
    FewRowPlan plan;
    const Batch* batch;
    Choices choices;
    int most_rows, count, split;
};

// What one warp multiplies.
struct Work {
    const MatmulSegment& segment;
    const FewRowPlan& plan;
    int stages;            // of weights
    int rounds;            // tiles of each warp
    int row, end_row;      // its first tile, and the end of its block's last one
    int expert_row;        // where the expert starts among all experts' rows
    int part, begin, end;  // of split-K, and its chunks
    int first_vector, vectors;
    int member;  // with experts, lane i holds the group's vector i % 8,
    int input;   // and the input of its vector i / 4
};

// One warp's stages of weights, which run ahead through the chunks of its tiles. Without TMA, each refill is
// a group of cp.async.
template <class C>
class WeightRing {
public:
    // While the kernel before this one still runs, its loads would queue behind all stages at once. So an
    // `early` ring asks for a stage only when the last one has come.
    __device__ __forceinline__ WeightRing(const Work& work, uint8_t* memory, bool early)
        : work_(work),
          barriers_(reinterpret_cast<Mbarrier*>(memory)),
          memory_(memory + FewRowPlan::kBarrierBytes),
          row_(work.row),
          chunk_(work.begin) {
        if (lane_id() < work.stages) barriers_[lane_id()].init(32);
#pragma unroll 1
        for (int i = 0; i < work.stages; i++) {
            if (early && i > 0 && row_ < work.end_row) barriers_[i - 1].wait(0);
            refill();
        }
        state_.parity = 0;
    }

    __device__ __forceinline__ const uint8_t* wait() const {
        if constexpr (!kHopper) {
            wait_for_copies(work_.stages - 1);
            __syncwarp();
        }
        barriers_[state_.stage].wait(state_.parity);
        return memory_ + state_.stage * C::kWarpBytes;
    }

    // Gives the stage that has been read to the next chunk, and moves on.
    __device__ __forceinline__ void refill() {
        __syncwarp();
        if (row_ < work_.end_row) {
            C::fetch(memory_ + state_.stage * C::kWarpBytes, barriers_[state_.stage], work_.segment.source,
                     work_.expert_row + row_, chunk_);
            __syncwarp();
            barriers_[state_.stage].arrive();
            if (++chunk_ == work_.end) chunk_ = work_.begin, row_ += 16 * work_.plan.warps;
        }
        if constexpr (!kHopper) commit_copies();
        state_.advance(work_.stages);
    }

private:
    const Work& work_;
    Mbarrier* barriers_;
    uint8_t* memory_;
    int row_, chunk_;
    RingState state_;
};

// The block's two windows of activations: one is read while the next comes. A chunk has its fragments and
// then their scales.
template <int kFragments, bool kExperts>
class ActivationWindows {
public:
    static constexpr int kScalesOffset = kFragments * FewRowPlan::kFragmentValueBytes;
    static constexpr int kChunkBytes = kFragments * FewRowPlan::kFragmentBytes;

    __device__ __forceinline__ ActivationWindows(const Work& work, uint8_t* memory)
        : work_(work), memory_(memory), chunk_(work.begin), rounds_left_(work.rounds) {
        fill();
    }

    // Waits for the next window, and refills the one before it. This thread has committed `later_groups` of
    // copies since it last called.
    __device__ __forceinline__ const uint8_t* next(int later_groups) {
        wait_for_copies<kHopper ? 0 : kMaxStages - 1>(later_groups);
        __syncthreads();
        const uint8_t* ready = window(filled_ ^ 1);
        fill();
        return ready;
    }

private:
    __device__ __forceinline__ uint8_t* window(int index) const {
        return memory_ + index * work_.plan.window * kChunkBytes;
    }

    __device__ __forceinline__ void fill() {
        if (rounds_left_ > 0) {
            const int count = min(work_.plan.window, work_.end - chunk_);
            const uint8_t* from = work_.segment.activations + chunk_ * Activations::kChunkBytes;
            kExperts ? gather(window(filled_), from, count) : copy(window(filled_), from, count);
            chunk_ += count;
            if (chunk_ == work_.end) {
                chunk_ = work_.begin;
                rounds_left_--;
            }
        }
        commit_copies();
        filled_ ^= 1;
    }

    // All vectors are in the first group. Rows past the last are not copied, since their results are dropped.
    __device__ __forceinline__ void copy(uint8_t* to, const uint8_t* from, int count) const {
        static_assert(kMaxFewRows <= Activations::kGroup);
        const uint8_t* values = from + work_.first_vector * Activations::kVectorBytes;
#pragma unroll 1
        for (unsigned at = 16 * threadIdx.x; at < count * FewRowPlan::kFragmentValueBytes;
             at += 16 * blockDim.x) {
            const unsigned chunk = at / FewRowPlan::kFragmentValueBytes,
                           inside = at % FewRowPlan::kFragmentValueBytes;
            const uint8_t* unit = values + (chunk * Activations::kChunkBytes +
                                            inside / kFragmentSlabBytes * Activations::kSlabBytes +
                                            inside % kFragmentSlabBytes);
            const int vector = inside % kFragmentSlabBytes / Activations::kVectorBytes;
#pragma unroll
            for (int i = 0; i < kFragments; i++) {
                copy_async_if(8 * i + vector < work_.vectors,
                              to + chunk * kChunkBytes + i * FewRowPlan::kFragmentValueBytes + inside,
                              unit + i * kFragmentSlabBytes);
            }
        }
        const unsigned chunk = threadIdx.x / (2 * kFragments), at = threadIdx.x % (2 * kFragments) * 16;
        copy_async_if(chunk < count, to + chunk * kChunkBytes + kScalesOffset + at,
                      from + chunk * Activations::kChunkBytes + Activations::kScalesOffset +
                          sizeof(float) * work_.first_vector + at);
    }

    // An expert's vectors lie anywhere. Four lanes copy each, and a warp takes a slab at a time.
    __device__ __forceinline__ void gather(uint8_t* to, const uint8_t* from, int count) const {
        const int place = lane_id() / 4, cols = work_.segment.source.matrix.cols;
        if (place >= work_.vectors) return;
#pragma unroll 1
        for (unsigned i = warp_id(); i < count * Activations::kSlabs; i += blockDim.x / 32) {
            const unsigned chunk = i / Activations::kSlabs, slab = i % Activations::kSlabs;
            uint8_t* chunk_to = to + chunk * kChunkBytes;
            const uint8_t* chunk_from = from + chunk * Activations::kChunkBytes;
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const int unit = 4 * half + lane_id() % 4;
                copy_async(chunk_to + slab * kFragmentSlabBytes + Activations::unit_offset(place, unit),
                           chunk_from + slab * Activations::kSlabBytes +
                               Activations::first_unit(cols, work_.input, unit),
                           16);
            }
            copy_word_async(reinterpret_cast<float*>(chunk_to + kScalesOffset) + place,
                            chunk_from + Activations::first_scale(cols, work_.input),
                            slab == 0 && lane_id() % 4 == 0);
        }
    }

    const Work& work_;
    uint8_t* memory_;
    int chunk_, rounds_left_;  // to be fetched
    int filled_ = 0;           // the window to fill next
};

// Adds one chunk of a tile to `totals`. The stage of weights does not change meanwhile, and saying so lets
// the compiler unpack a block's scales once.
template <class D, int kFragments>
__device__ __forceinline__ void add_chunk(const uint8_t* __restrict__ upper,
                                          const uint8_t* __restrict__ lower,
                                          const uint8_t* __restrict__ table, float bfloat_gain,
                                          const uint8_t* activations, float (&totals)[kFragments][4]) {
    float sums[kFragments][4] = {};
#pragma unroll
    for (int slab = 0; slab < Activations::kSlabs; slab++) {
        uint32_t a[4][4];
        decode_weights<D>(upper, lower, slab, lane_id(), table, bfloat_gain, a);
#pragma unroll
        for (int i = 0; i < 2 * kFragments; i++) {
            const int fragment = i % kFragments, r = i / kFragments;
            uint32_t b[4];
            load_fragments<false>(activations + fragment * FewRowPlan::kFragmentValueBytes +
                                      slab * kFragmentSlabBytes + fragment_offset(r),
                                  b);
            mma(sums[fragment], a[2 * r], b[0], b[1]);
            mma(sums[fragment], a[2 * r + 1], b[2], b[3]);
        }
    }
    const float2 units = weight_units<D>(upper, lower, bfloat_gain);
    const auto* scales =
        reinterpret_cast<const float*>(activations + kFragments * FewRowPlan::kFragmentValueBytes);
#pragma unroll
    for (int i = 0; i < kFragments; i++) add_chunk_sums(sums[i], units, scales + 8 * i, totals[i]);
}

// Lane (g, t) gets the results of rows g and g + 8, for vectors 2t and 2t + 1 of each fragment.
template <class D, int kFragments, bool kExperts>
__device__ __forceinline__ void multiply(const Work& work, uint8_t* table, uint8_t* own_memory,
                                         uint8_t* block_memory) {
    using C = FewRowChunks<D>;
    const MatmulSegment& segment = work.segment;
    WeightRing<C> weights(work, own_memory, /*early=*/!kExperts);
    fill_codebook<D>(table, threadIdx.x, blockDim.x);
    if (!kExperts) pdl_wait();
    ActivationWindows<kFragments, kExperts> windows(work, block_memory);
    int refills = 0;  // since the last window
#pragma unroll 1
    for (int round = 0, row = work.row; round < work.rounds; round++, row += 16 * work.plan.warps) {
        float totals[kFragments][4] = {};
#pragma unroll 1
        for (int first = work.begin; first < work.end; first += work.plan.window) {
            const uint8_t* activations = windows.next(refills);
            refills = row < work.end_row ? min(work.plan.window, work.end - first) : 0;
#pragma unroll 1
            for (int chunk = first; chunk < first + refills; chunk++, activations += windows.kChunkBytes) {
                const auto [upper, lower] = C::mine(weights.wait(), segment.source, chunk);
                add_chunk<D>(upper, lower, table, segment.bfloat_gain, activations, totals);
                weights.refill();
            }
        }

        const int lane = lane_anew(), g = lane / 4, t = lane % 4;
        float* out = segment.out + work.part * segment.part_stride + row + g;
#pragma unroll
        for (int i = 0; i < 4 * kFragments; i++) {
            const int place = i / 4 * 8 + 2 * t + i % 2, below = i % 4 / 2 * 8;
            const int vector =
                kExperts ? __shfl_sync(kAllLanes, work.member, place) : work.first_vector + place;
            if (place < work.vectors && row + g + below < work.end_row)
                out[static_cast<size_t>(vector) * segment.rows + below] = totals[i / 4][i % 4];
        }
    }
}

// A block's share of the launch.
struct Share {
    int segment, part;
    int first_tile, tiles;  // none if it has nothing to do
    int first_vector, vectors;
    ExpertGroup group;
};

// Blocks that read the same weights run side by side, so that all but the first find them in L2.
template <int kFragments>
__device__ __forceinline__ Share dense_share(const Args& args, int vectors) {
    const int block = blockIdx.x, first_vector = blockIdx.z * 8 * kFragments;
    int index = 0;
    while (index + 1 < args.count && block >= args.segments[index + 1].first_block) index++;
    return {.segment = index,
            .part = static_cast<int>(blockIdx.y),
            .first_tile = args.plan.tiles * (block - args.segments[index].first_block),
            .tiles = first_vector && first_vector >= vectors ? 0 : args.plan.tiles,
            .first_vector = first_vector,
            .vectors = vectors - first_vector};
}

// The fewer experts the rows have chosen, the more blocks each gets.
__device__ __forceinline__ Share expert_share(const Args& args, int vectors, int* scratch) {
    const ExpertGroups groups(args.choices, vectors, scratch);
    const unsigned matrices = groups.count() * args.count, block = blockIdx.x / args.split;
    const unsigned each = max(1u, args.plan.resident_blocks / (args.split * matrices)), matrix = block / each;
    if (matrix >= matrices) return {};
    const int index = matrix % args.count, tiles = ceil_div(args.segments[index].rows / 16, each);
    const ExpertGroup group = groups.at(matrix / args.count);
    __syncthreads();  // The scratch is free after this.
    return {.segment = index,
            .part = static_cast<int>(blockIdx.x % args.split),
            .first_tile = static_cast<int>(block % each) * tiles,
            .tiles = tiles,
            .vectors = group.size,
            .group = group};
}

// The cap on registers leaves room on the SM for the kernels before and after this one.
template <int kFragments, bool kExperts>
__global__ void __maxnreg__(kFragments <= 2 ? 80 : 96) few_row_matmul(const __grid_constant__ Args args) {
    extern __shared__ __align__(128) uint8_t shared[];
    pdl_trigger();
    const FewRowPlan& plan = args.plan;
    const auto agreed = [](int value) { return __shfl_sync(kAllLanes, value, 0); };  // tells the compiler so
    const int warp = agreed(warp_id());
    uint8_t* rings = shared + plan.table_bytes;
    uint8_t* windows = rings + plan.warps * plan.warp_bytes;

    static_assert(sizeof(int) * ExpertGroups::kMaxExperts <= 2 * FewRowPlan::kFragmentBytes);
    const int vectors = min(args.batch->rows.size, args.most_rows) * args.choices.used;
    Share share = kExperts ? expert_share(args, vectors, reinterpret_cast<int*>(windows))
                           : dense_share<kFragments>(args, vectors);
    for (int* value : {&share.segment, &share.part, &share.first_tile, &share.tiles})
        *value = kExperts ? agreed(*value) : *value;
    const MatmulSegment& segment = args.segments[share.segment];
    const int first_row = 16 * share.first_tile, chunks = ceil_div(segment.source.matrix.cols, kChunk);
    if (!share.tiles || first_row >= segment.rows) return;
    Work work{segment,
              plan,
              args.stages[share.segment],
              kExperts ? ceil_div(share.tiles, plan.warps) : plan.rounds,
              first_row + 16 * warp,
              min(segment.rows, first_row + 16 * share.tiles),
              0,
              share.part,
              first_chunk(chunks, share.part, args.split),
              first_chunk(chunks, share.part + 1, args.split),
              share.first_vector,
              share.vectors};
    if constexpr (kExperts) {
        work.expert_row = agreed(args.choices.place(share.group.expert)) * segment.rows;
        work.member = share.group.member;
        work.input = args.choices.input(__shfl_sync(kAllLanes, share.group.member, lane_id() / 4));
    }
    with_matmul_decoder(segment.source.matrix.type, [&](auto decoder) {
        multiply<decltype(decoder), kFragments, kExperts>(work, shared, rings + warp * plan.warp_bytes,
                                                          windows);
    });
}

}  // namespace

void launch_few_row_matmul(const Target& target, const MatmulLaunch& launch, MatmulSegments segments) {
    const FewRowPlan plan = plan_few_rows(target.queue, launch, launch.split, target.rows);
    Args args{.plan = plan,
              .batch = target.batch,
              .choices = Choices::of(launch),
              .most_rows = target.rows,
              .split = launch.split};
    int blocks = 0;
    for (const Segment& segment : launch.segments) {
        MatmulSegment& own = args.segments[args.count] = segments[args.count];
        own.first_block = blocks;
        with_matmul_decoder(segment.matrix.type, [&](auto decoder) {
            using C = FewRowChunks<decltype(decoder)>;
            own.source = C::source(target.queue, segment.resident());
            args.stages[args.count] = plan.stages(C::kWarpBytes);
        });
        blocks += ceil_div(own.rows, 16 * plan.tiles);
        args.count++;
    }
    const auto kernel = launch.experts        ? few_row_matmul<1, true>
                        : plan.fragments == 1 ? few_row_matmul<1, false>
                        : plan.fragments == 2 ? few_row_matmul<2, false>
                                              : few_row_matmul<4, false>;
    const dim3 grid = launch.experts
                          ? dim3(std::max(plan.resident_blocks, plan.sweeps * args.count * launch.split))
                          : dim3(blocks, launch.split, plan.sweeps);
    target.queue.launch(kernel, grid, 32 * plan.warps, plan.shared_bytes, args);
}

}  // namespace pydflash::cuda
