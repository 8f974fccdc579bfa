// The few-row product on tensor cores.
//
// A warp multiplies 16 rows of a matrix by all vectors, over its part of split-K. It streams the weights
// through a ring of its own, which it starts to fill while the kernel before it still runs (PDL). The operand
// is small and shared by a block's warps, so it comes through the L1 cache. How K is split depends on the
// matrices and the GPU alone, and a vector is a column of its own in every fragment. So its sums are the same
// bits in any pass.
#include "kernels/cuda/chunks.cuh"
#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/pass/experts.cuh"
#include "kernels/cuda/pass/operand.cuh"

namespace pydflash::cuda {
namespace {

// A block takes 81 KB of shared memory: two fit an SM of an A100 or H100, and one the 99 KB of other cards.
constexpr int kMaxWarps = 8, kBlocksPerSm = 2;
constexpr int kRingBytes = 10240, kWarpBytes = kRingBytes + 128;
constexpr int kMaxSplit = 8;
constexpr int kMaxFragments = 8;

template <class D>
using ChunksOf = Chunks<D, kChunk / kSlab / D::kBlockSlabs * D::kBlockBytes>;

#pragma nv_exec_check_disable
template <class F>
__host__ __device__ __forceinline__ void with_product_decoder(ggml_type type, F&& f) {
    switch (type) {
        case GGML_TYPE_Q4_K: return f(Q4_K{});
        case GGML_TYPE_Q5_K: return f(Q5_K{});
        case GGML_TYPE_Q6_K: return f(Q6_K{});
        case GGML_TYPE_Q8_0: return f(Q8_0{});
        case GGML_TYPE_Q4_0: return f(Q4_0{});
        case GGML_TYPE_Q4_1: return f(Q4_1{});
        case GGML_TYPE_Q5_0: return f(Q5_0{});
        case GGML_TYPE_Q5_1: return f(Q5_1{});
        case GGML_TYPE_IQ4_NL: return f(IQ4_NL{});
        case GGML_TYPE_IQ4_XS: return f(IQ4_XS{});
        case GGML_TYPE_MXFP4: return f(MXFP4{});
        case GGML_TYPE_F16: return f(Dense<GGML_TYPE_F16>{});
        case GGML_TYPE_BF16: return f(Dense<GGML_TYPE_BF16>{});
        default: return;
    }
}

struct SegmentArgs {
    Source source;
    const uint8_t* operand;
    float* out;
    int64_t part_stride;
    int rows;  // of one expert
    int first_tile;
};

struct Args {
    SegmentArgs segments[kMaxSegments];
    const Batch* batch;
    Choices choices;
    int count, split;
    int sweeps;  // over the weights, each for 64 vectors or for one group of an expert's
};

// What one warp multiplies.
struct Work {
    const SegmentArgs& segment;
    int row, matrix_row;   // the first, in the result and among all experts' rows
    int part, begin, end;  // of split-K, and its chunks
    int first_vector, vectors;
    int input, member;  // with experts, lane i holds these of the group's vector i % 8
};

// One warp's ring of stages, which runs ahead through its chunks.
template <class C>
class Ring {
public:
    static constexpr int kStages =
        kRingBytes / C::kWarpBytes < kMaxStages ? kRingBytes / C::kWarpBytes : kMaxStages;

    __device__ __forceinline__ Ring(const Work& work, uint8_t* memory)
        : work_(work),
          memory_(memory),
          barriers_(reinterpret_cast<Mbarrier*>(memory + kRingBytes)),
          next_(work.begin) {
        if (lane_id() < kStages) barriers_[lane_id()].init(32);
#pragma unroll 1
        for (int i = 0; i < kStages; i++) refill();
        state_.parity = 0;
    }

    __device__ __forceinline__ typename C::Mine wait(int chunk) const {
        if (!kHopper) wait_for_copies(kStages - 1);
        barriers_[state_.stage].wait(state_.parity);
        __syncwarp();
        return C::mine(memory_ + state_.stage * C::kWarpBytes, work_.segment.source, chunk);
    }

    // Gives the stage that has been read to the next chunk, and moves on.
    __device__ __forceinline__ void refill() {
        __syncwarp();
        if (next_ < work_.end) {
            C::fetch(memory_ + state_.stage * C::kWarpBytes, barriers_[state_.stage], work_.segment.source,
                     work_.matrix_row, next_++);
            __syncwarp();
            barriers_[state_.stage].arrive();
        }
        if (!kHopper) commit_copies();
        state_.advance(kStages);
    }

private:
    const Work& work_;
    uint8_t* memory_;
    Mbarrier* barriers_;
    int next_;
    RingState state_;
};

template <class D, int kFragments, bool kExperts>
__device__ __forceinline__ void multiply(const Work& work, uint8_t* memory) {
    using C = ChunksOf<D>;
    constexpr OperandFormat kFormat = OperandFormat::of<D>();
    const SegmentArgs& segment = work.segment;
    Ring<C> ring(work, memory);
    if (!kExperts) pdl_wait_and_trigger();

    // A lane reads the operand of vector g of each fragment, and gets the results of vectors 2t and 2t + 1.
    const int g = lane_id() / 4, t = lane_id() % 4;
    const int group_bytes = kFormat.group_bytes(segment.source.matrix.cols);
    const auto offset = [&](int i, int bytes_each) {
        const int vector = kExperts ? __shfl_sync(kAllLanes, work.input, i) : work.first_vector + i;
        return static_cast<size_t>(vector / 8) * group_bytes + vector % 8 * bytes_each;
    };
    const uint8_t* first = segment.operand + work.begin * kFormat.chunk_bytes();
    const uint8_t* runs = first + offset(g, 64) + 16 * t;
    const uint8_t* scales[2] = {first + kFormat.scales_offset() + offset(2 * t, 4),
                                first + kFormat.scales_offset() + offset(2 * t + 1, 4)};

    float totals[kFragments][4] = {};
#pragma unroll 1
    for (int chunk = work.begin, at = 0; chunk < work.end; chunk++, at += kFormat.chunk_bytes()) {
        // The whole chunk is asked for at once, the next one too, so that the loads below find it in L1.
        constexpr int kLines = kFormat.chunk_bytes() / 128;
#pragma unroll 1
        for (int line = threadIdx.x; !kExperts && line < kFragments * kLines; line += blockDim.x) {
            const uint8_t* address =
                first + at + (work.first_vector / 8 + line / kLines) * static_cast<size_t>(group_bytes) +
                line % kLines * 128;
            if (chunk == work.begin) prefetch(address);
            if (chunk + 1 < work.end) prefetch(address + kFormat.chunk_bytes());
        }
        const auto rows = ring.wait(chunk);
        float sums[kFragments][4] = {};
#pragma unroll
        for (int slab = 0; slab < C::kSlabs; slab++) {
            uint32_t a[4][4];
            C::decode(rows, slab, a);
#pragma unroll
            for (int i = 0; i < 2 * kFormat.terms * kFragments; i++) {
                const int fragment = i % kFragments, r = i / kFragments % 2, term = i / kFragments / 2;
                const uint4 b =
                    load<uint4>(runs + at + fragment * group_bytes + term * OperandFormat::kTermBytes +
                                OperandFormat::piece_of<D>(slab, r) * OperandFormat::kPieceBytes);
                mma<kFormat.terms == 3>(sums[fragment], a[2 * r], b.x, b.y);
                mma<kFormat.terms == 3>(sums[fragment], a[2 * r + 1], b.z, b.w);
            }
        }
        ring.refill();
#pragma unroll
        for (int i = 0; i < 4 * kFragments; i++) {
            const float scale =
                load<float>((kExperts ? scales[i % 2] : scales[0] + i % 2 * 4) + at + i / 4 * group_bytes);
            totals[i / 4][i % 4] = fmaf(sums[i / 4][i % 4], scale, totals[i / 4][i % 4]);
        }
    }

    float* out = segment.out + work.part * segment.part_stride + work.row + g;
#pragma unroll
    for (int i = 0; i < 4 * kFragments; i++) {
        const int place = i / 4 * 8 + 2 * t + i % 2, below = i % 4 / 2 * 8;
        const int vector = kExperts ? __shfl_sync(kAllLanes, work.member, place) : work.first_vector + place;
        if (place < work.vectors && work.row + g + below < segment.rows)
            out[static_cast<size_t>(vector) * segment.rows + below] = totals[i / 4][i % 4];
    }
}

// Blocks that read the same weights are neighbours, so that all but the first find them in L2.
template <int kFragments, bool kExperts>
__global__ void __launch_bounds__(32 * kMaxWarps, kFragments == 1 ? 3 : kBlocksPerSm)
    product(const __grid_constant__ Args args) {
    extern __shared__ __align__(128) uint8_t shared[];
    const int sweep = blockIdx.x % args.sweeps, part = blockIdx.x / args.sweeps % args.split;
    const int tile = blockIdx.x / args.sweeps / args.split;
    const int warp = __shfl_sync(kAllLanes, warp_id(), 0);  // tells the compiler that all lanes agree
    int index = 0;
    while (index + 1 < args.count && tile >= args.segments[index + 1].first_tile) index++;
    const SegmentArgs& segment = args.segments[index];

    const int row = 16 * ((tile - segment.first_tile) * (blockDim.x / 32) + warp);
    const int chunks = ceil_div(segment.source.matrix.cols, kChunk),
              vectors = args.batch->rows.size * args.choices.used;
    const int first_vector = sweep * (kExperts ? 1 : 8 * kFragments);
    if (row >= segment.rows || first_vector >= vectors) return;
    Work work{segment,
              row,
              row,
              part,
              first_chunk(chunks, part, args.split),
              first_chunk(chunks, part + 1, args.split),
              first_vector,
              vectors - first_vector};
    if constexpr (kExperts) {
        pdl_wait_and_trigger();
        const ExpertGroup group = find_group(args.choices, vectors, first_vector);
        if (!group.size) return;
        work.matrix_row += __shfl_sync(kAllLanes, group.expert, 0) * segment.rows;
        work.vectors = group.size, work.member = group.member, work.input = args.choices.input(group.member);
    }
    with_product_decoder(segment.source.matrix.type, [&](auto decoder) {
        multiply<decltype(decoder), kFragments, kExperts>(work, shared + warp * kWarpBytes);
    });
}

int warps_per_block(const Queue& queue) {
    return std::min(kMaxWarps, queue.shared_per_block / kWarpBytes);
}

int tiles_of(const Queue& queue, const ProductLaunch& product, const Segment& segment) {
    return ceil_div(segment.matrix.rows / std::max(1, product.experts), 16 * warps_per_block(queue));
}

}  // namespace

int operand_format(const Queue& queue, const Matrix& matrix, int experts) {
    int format = kFloatOperand;
    if (matrix.type == GGML_TYPE_BF16 && queue.arch < 80) return format;
    if (experts && matrix.rows / experts % 16) return format;  // a warp's rows must start on 16 bytes
    with_product_decoder(matrix.type, [&](auto decoder) {
        using D = decltype(decoder);
        if (ChunksOf<D>::readable(matrix)) format = OperandFormat::of<D>().number();
    });
    return format;
}

int product_carveout(const Queue& queue) {
    return std::min(100, 100 * (kBlocksPerSm * kMaxWarps * kWarpBytes + (24 << 10)) / queue.shared_per_sm);
}

// The split that ends soonest, in units of the time that a full GPU takes for a chunk in each warp. A GPU
// that is partly full is quicker, until the warps' own pace is the limit. Waves and partial sums cost a
// little each.
int split_k(const Queue& queue, const ProductLaunch& product) {
    const int chunks = ceil_div(product.segments[0].matrix.cols, kChunk);
    const int slots = queue.sms * std::clamp(queue.shared_per_sm / (kMaxWarps * kWarpBytes), 1, kBlocksPerSm);
    int tiles = 0;
    for (const Segment& segment : product.segments) tiles += tiles_of(queue, product, segment) * product.used;
    const auto time = [&](int split) {
        const int waves = tiles * split / slots, rest = tiles * split % slots;
        const double last_wave = rest ? std::max(0.6, 1.0 * rest / slots) : 0;
        return (waves + last_wave) * ceil_div(chunks, split) + 0.5 * (waves + (rest > 0)) + 0.1 * split;
    };
    int best = 1;
    for (int split = 2; split <= std::min(kMaxSplit, chunks); split++)
        best = time(split) < time(best) ? split : best;
    return best;
}

void launch_product(const Target& target, const ProductLaunch& launch) {
    const Queue& queue = target.queue;
    const int fragments =
        launch.experts ? 1 : std::min<int>(kMaxFragments, std::bit_ceil<unsigned>(ceil_div(target.rows, 8)));
    Args args{.batch = target.batch,
              .choices = Choices::of(launch),
              .split = launch.split,
              .sweeps = launch.experts ? target.rows * launch.used : ceil_div(target.rows, 8 * fragments)};
    int tiles = 0;
    for (const Segment& segment : launch.segments) {
        SegmentArgs& own = args.segments[args.count++];
        own = {{},
               static_cast<const uint8_t*>(segment.operand),
               segment.out.data,
               segment.out.part_stride,
               segment.out.width,
               tiles};
        with_product_decoder(segment.matrix.type, [&](auto decoder) {
            own.source = ChunksOf<decltype(decoder)>::source(queue, segment.matrix);
        });
        tiles += tiles_of(queue, launch, segment);
    }
    const auto kernel = launch.experts   ? product<1, true>
                        : fragments == 1 ? product<1, false>
                        : fragments == 2 ? product<2, false>
                        : fragments == 4 ? product<4, false>
                                         : product<8, false>;
    const int warps = warps_per_block(queue);
    queue.launch(kernel, tiles * args.split * args.sweeps, 32 * warps, warps * kWarpBytes, args);
}

}  // namespace pydflash::cuda
