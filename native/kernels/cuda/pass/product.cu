// The few-row product on tensor cores.
//
// A block takes some tiles of 16 rows, over one part of split-K, and there are about as many blocks as SMs.
// Each warp streams its tile's weights through a ring of its own, which it starts to fill while the kernel
// before it still runs (PDL). The operand goes through a ring that the block shares. How K is split depends
// on the matrices and the GPU alone, and a vector is a column of its own in every fragment. So its sums are
// the same bits in any pass.
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/pass/experts.cuh"
#include "kernels/cuda/pass/operand.cuh"
#include "kernels/cuda/pass/product_plan.cuh"

namespace pydflash::cuda {
namespace {

struct SegmentArgs {
    Source source;
    const uint8_t* operand;
    float* out;
    int64_t part_stride;
    int rows;  // of one expert
    int first_block;
    int stages;  // of weights
};

struct Args {
    SegmentArgs segments[kMaxSegments];
    ProductPlan plan;
    const Batch* batch;
    Choices choices;
    int count, split;
};

// What one warp multiplies.
struct Work {
    const SegmentArgs& segment;
    const ProductPlan& plan;
    int row, end_row;      // its first tile, and the end of its block's last one
    int expert_row;        // where the expert starts among all experts' rows
    int part, begin, end;  // of split-K, and its chunks
    int first_vector, vectors;
    int member;  // with experts, lane i holds the group's vector i % 8,
    int input;   // and the input of its vector i / 4
};

// One warp's stages of weights, which run ahead through the chunks of its tiles.
template <class C>
class WeightRing {
public:
    __device__ __forceinline__ WeightRing(const Work& work, uint8_t* memory)
        : work_(work),
          barriers_(reinterpret_cast<Mbarrier*>(memory)),
          memory_(memory + ProductPlan::kBarrierBytes),
          row_(work.row),
          chunk_(work.begin) {
        if (lane_id() < work.segment.stages) barriers_[lane_id()].init(32);
#pragma unroll 1
        for (int i = 0; i < work.segment.stages; i++) refill();
        state_.parity = 0;
    }

    __device__ __forceinline__ typename C::Mine wait(int chunk) const {
        barriers_[state_.stage].wait(state_.parity);
        return C::mine(memory_ + state_.stage * C::kWarpBytes, work_.segment.source, chunk);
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
        state_.advance(work_.segment.stages);
    }

private:
    const Work& work_;
    Mbarrier* barriers_;
    uint8_t* memory_;
    int row_, chunk_;
    RingState state_;
};

// The block's stages of the operand. They also carry the cp.async groups of the weights, on GPUs without TMA.
template <class D, int kFragments, bool kExperts>
class OperandRing {
public:
    static constexpr int kChunkBytes = OperandFormat::of<D>().chunk_bytes();

    __device__ __forceinline__ OperandRing(const Work& work, uint8_t* memory)
        : work_(work),
          group_bytes_(OperandFormat::of<D>().group_bytes(work.segment.source.matrix.cols)),
          memory_(memory),
          chunk_(work.begin),
          left_((work.end - work.begin) * work.plan.rounds) {
#pragma unroll 1
        for (int i = 1; i < work.plan.operand_stages; i++) fill();
    }

    // Waits for the next chunk, and refills the stage of the one before it.
    __device__ __forceinline__ const uint8_t* next() {
        wait_for_copies<1>(work_.plan.operand_stages - 2);
        __syncthreads();
        fill();
        return memory_ + stage_ * (kFragments * kChunkBytes);
    }

private:
    __device__ __forceinline__ void fill() {
        if (left_-- > 0) {
            uint8_t* to = memory_ + stage_ * (kFragments * kChunkBytes);
            const uint8_t* from = work_.segment.operand + chunk_ * kChunkBytes;
            kExperts ? gather(to, from) : copy(to, from + work_.first_vector / 8 * group_bytes_);
            if (++chunk_ == work_.end) chunk_ = work_.begin;
        }
        commit_copies();
        if (++stage_ == work_.plan.operand_stages) stage_ = 0;
    }

    __device__ __forceinline__ void copy(uint8_t* to, const uint8_t* from) const {
#pragma unroll 1
        for (int at = 16 * threadIdx.x; at < kChunkBytes; at += 16 * blockDim.x) {
#pragma unroll
            for (int i = 0; i < kFragments; i++)
                copy_async(to + i * kChunkBytes + at, from + i * group_bytes_ + at, 16);
        }
    }

    // An expert's vectors lie anywhere. Four lanes copy each.
    __device__ __forceinline__ void gather(uint8_t* to, const uint8_t* from) const {
        constexpr int kScales = OperandFormat::of<D>().scales_offset();
        const int place = lane_id() / 4, vector = work_.input;
        from += vector / 8 * group_bytes_;
#pragma unroll 1
        for (int at = 16 * threadIdx.x; at < kScales; at += 16 * blockDim.x)
            copy_async(to + at, from + at + 64 * (vector % 8 - place), 16);
        if (threadIdx.x < 32 && lane_id() % 4 == 0)
            copy_async(to + kScales + 16 * place, from + kScales + 16 * (vector % 8), 16);
    }

    const Work& work_;
    const int group_bytes_;
    uint8_t* memory_;
    int chunk_, left_, stage_ = 0;
};

// Adds one chunk of a tile to `totals`.
template <class C, int kFragments>
__device__ __forceinline__ void add_chunk(typename C::Mine rows, const uint8_t* operand,
                                          float (&totals)[kFragments][4]) {
    using D = typename C::Decoder;
    constexpr OperandFormat kFormat = OperandFormat::of<D>();
    float sums[kFragments][4] = {};
#pragma unroll
    for (int slab = 0; slab < C::kSlabs; slab++) {
        uint32_t a[4][4];
        C::decode(rows, slab, a);
#pragma unroll
        for (int i = 0; i < 2 * kFormat.terms * kFragments; i++) {
            const int fragment = i % kFragments, r = i / kFragments % 2, term = i / kFragments / 2;
            const uint4 b = load<uint4>(
                operand + fragment * kFormat.chunk_bytes() + term * OperandFormat::kTermBytes +
                OperandFormat::piece_of<D>(slab, r) * OperandFormat::kPieceBytes + 16 * lane_id());
            mma<kFormat.terms == 3>(sums[fragment], a[2 * r], b.x, b.y);
            mma<kFormat.terms == 3>(sums[fragment], a[2 * r + 1], b.z, b.w);
        }
    }
    float units[2] = {1, 1};
    if constexpr (requires { D::unit(rows.upper); })
        units[0] = D::unit(rows.upper), units[1] = D::unit(rows.lower);
#pragma unroll
    for (int i = 0; i < 4 * kFragments; i++) {
        const float scale = load<float>(operand + i / 4 * kFormat.chunk_bytes() + kFormat.scales_offset() +
                                        16 * (2 * (lane_id() % 4) + i % 2));
        totals[i / 4][i % 4] = fmaf(sums[i / 4][i % 4] * units[i % 4 / 2], scale, totals[i / 4][i % 4]);
    }
}

// Lane (g, t) gets the results of rows g and g + 8, for vectors 2t and 2t + 1 of each fragment.
template <class D, int kFragments, bool kExperts>
__device__ __forceinline__ void multiply(const Work& work, uint8_t* own_memory, uint8_t* block_memory) {
    using C = ChunksOf<D>;
    const SegmentArgs& segment = work.segment;
    const int g = lane_id() / 4, t = lane_id() % 4;
    WeightRing<C> weights(work, own_memory);
    if (!kExperts) pdl_wait();
    OperandRing<D, kFragments, kExperts> operands(work, block_memory);
#pragma unroll 1
    for (int round = 0, row = work.row; round < work.plan.rounds; round++, row += 16 * work.plan.warps) {
        float totals[kFragments][4] = {};
#pragma unroll 1
        for (int chunk = work.begin; chunk < work.end; chunk++) {
            const uint8_t* operand = operands.next();
            if (row >= work.end_row) continue;
            add_chunk<C>(weights.wait(chunk), operand, totals);
            weights.refill();
        }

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

// Blocks that read the same weights run side by side, so that all but the first find them in L2. The cap on
// registers leaves room on the SM for the kernels before and after this one.
template <int kFragments, bool kExperts>
__global__ void __maxnreg__(kFragments <= 2   ? 80
                            : kFragments == 4 ? 96
                                              : 128) product(const __grid_constant__ Args args) {
    extern __shared__ __align__(128) uint8_t shared[];
    pdl_trigger();
    const ProductPlan& plan = args.plan;
    const int warp = __shfl_sync(kAllLanes, warp_id(), 0);  // tells the compiler that all lanes agree
    const int block = blockIdx.x, part = blockIdx.y, sweep = blockIdx.z;
    int index = 0;
    while (index + 1 < args.count && block >= args.segments[index + 1].first_block) index++;
    const SegmentArgs& segment = args.segments[index];

    const int first_row = 16 * plan.tiles * (block - segment.first_block);
    const int chunks = ceil_div(segment.source.matrix.cols, kChunk);
    const int vectors = args.batch->rows.size * args.choices.used;
    const int first_vector = sweep * (kExperts ? 1 : 8 * kFragments);
    if (sweep && first_vector >= vectors) return;
    Work work{segment,
              plan,
              first_row + 16 * warp,
              min(segment.rows, first_row + 16 * plan.tiles),
              0,
              part,
              first_chunk(chunks, part, args.split),
              first_chunk(chunks, part + 1, args.split),
              first_vector,
              vectors - first_vector};
    if constexpr (kExperts) {
        pdl_wait();
        const ExpertGroup group = find_group(args.choices, vectors, first_vector);
        if (!group.size) return;
        work.expert_row = __shfl_sync(kAllLanes, group.expert, 0) * segment.rows;
        work.vectors = group.size, work.member = group.member,
        work.input = args.choices.input(__shfl_sync(kAllLanes, group.member, lane_id() / 4));
    }
    with_matmul_decoder(segment.source.matrix.type, [&](auto decoder) {
        using D = decltype(decoder);
        if constexpr (kFragments * OperandFormat::of<D>().terms <= ProductPlan::kMaxFragments)
            multiply<D, kFragments, kExperts>(work, shared + warp * plan.warp_bytes,
                                              shared + plan.warps * plan.warp_bytes);
    });
}

}  // namespace

void launch_product(const Target& target, const ProductLaunch& launch) {
    const ProductPlan plan = plan_product(target.queue, launch, launch.split, target.rows);
    Args args{.plan = plan, .batch = target.batch, .choices = Choices::of(launch), .split = launch.split};
    int blocks = 0;
    for (const Segment& segment : launch.segments) {
        SegmentArgs& own = args.segments[args.count++];
        own = {.operand = static_cast<const uint8_t*>(segment.operand),
               .out = segment.out.data,
               .part_stride = segment.out.part_stride,
               .rows = segment.out.width,
               .first_block = blocks};
        with_matmul_decoder(segment.matrix.type, [&](auto decoder) {
            using C = ChunksOf<decltype(decoder)>;
            own.source = C::source(target.queue, segment.matrix);
            own.stages = plan.stages(C::kWarpBytes);
        });
        blocks += ceil_div(own.rows, 16 * plan.tiles);
    }
    const auto kernel = launch.experts        ? product<1, true>
                        : plan.fragments == 1 ? product<1, false>
                        : plan.fragments == 2 ? product<2, false>
                        : plan.fragments == 4 ? product<4, false>
                                              : product<8, false>;
    target.queue.launch(kernel, dim3(blocks, launch.split, plan.sweeps), 32 * plan.warps, plan.shared_bytes,
                        args);
}

}  // namespace pydflash::cuda
