// The scan for many rows on Hopper, where arithmetic is the limit. Three warpgroups decode weights into
// registers and take turns on the tensor cores. A fourth only fetches, since any other work would leave those
// idle.
#include <optional>

#include "kernels/cuda/stream.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kGroups = 3, kWarps = 4 * kGroups, kThreads = 32 * kWarps + 128;
constexpr int kTokens = 16 * kWarps;
constexpr int kMostStages = 8;
constexpr int kChunkBytes = 144, kLongChunkBytes = 288;

// How deep the rings are: the weights' in chunks, and the operand's in slabs.
struct Depths {
    int weights, operand;
};

// The barriers between the warp that fills a ring and those that read it.
struct Ring {
    Mbarrier filled[kMostStages], emptied[kMostStages];
};

// Shared memory holds a Ring for each warpgroup's weights and one for the operand, the lists, and then the
// stages.
template <class C>
struct Layout {
    int width, k;
    Depths depths;

    __host__ __device__ int slab_bytes() const { return width * kSlab * 2; }
    __host__ __device__ int lists() const { return (kGroups + 1) * sizeof(Ring); }
    __host__ __device__ int operand(int stage) const {
        return ceil_div(lists() + ListsFor<typename C::Decoder, kWarps>::bytes(width, k), 128) * 128 +
               stage * slab_bytes();
    }
    __host__ __device__ int weights(int stage, int warp) const {
        return operand(depths.operand) + (stage * kWarps + warp) * C::kWarpBytes;
    }
    int bytes() const { return weights(depths.weights, 0); }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
extern __shared__ __align__(128) uint8_t shared[];

__device__ __forceinline__ Ring& ring(int i) {
    return reinterpret_cast<Ring*>(shared)[i];
}

// Weights do not depend on the kernel before, so this starts at once.
template <class C>
__device__ __forceinline__ void fetch_weights(const Source& source, const Pass& pass, Layout<C> layout,
                                              int group) {
    const TileScheduler<kWarps> scheduler(source.matrix, pass);
    RingState state;
    for (int tile = 0; tile < scheduler.tiles; tile++) {
        for (int chunk = 0; chunk < C::count(source.matrix); chunk++, state.advance(layout.depths.weights)) {
            Mbarrier& filled = ring(group).filled[state.stage];
            ring(group).emptied[state.stage].wait(state.parity ^ 1);
#pragma unroll 1
            for (int warp = 4 * group; warp < 4 * group + 4; warp++)
                C::fetch(shared + layout.weights(state.stage, warp), filled, source,
                         scheduler.first_row(tile, warp), chunk);
            __syncwarp();
            filled.arrive();
        }
    }
}

template <class C>
__device__ __forceinline__ void fetch_operand(const Source& source, const Pass& pass, Layout<C> layout) {
    const int slabs = C::count(source.matrix) * C::kSlabs, bytes = layout.slab_bytes();
    const uint8_t* from = reinterpret_cast<const uint8_t*>(pass.operand);
    pdl_wait();
    if (!elected()) return;
    RingState state;
    for (int tiles = TileScheduler<kWarps>(source.matrix, pass).tiles; tiles > 0; tiles--) {
        for (int slab = 0; slab < slabs; slab++, state.advance(layout.depths.operand)) {
            Mbarrier& filled = ring(kGroups).filled[state.stage];
            ring(kGroups).emptied[state.stage].wait(state.parity ^ 1);
            filled.expect(bytes);
            filled.copy(shared + layout.operand(state.stage), from + slab * bytes, bytes);
            filled.arrive();
        }
    }
}

template <class C, int kWidth>
__device__ __forceinline__ void multiply(const Source& source, const Pass& pass, Layout<C> layout, int warp) {
    using D = typename C::Decoder;
    const TileScheduler<kWarps> scheduler(source.matrix, pass);
    pdl_wait_and_trigger();
    ListsFor<D, kWarps> lists(pass, shared + layout.lists(), kWidth);
    for (int tile = 0; tile < scheduler.tiles; tile++) {
        if (kWidth <= 64) lists.prefetch_base(scheduler.tokens(tile));
        float products[kWidth / 2] = {};
        // Found anew for each tile, since whatever lives through a fold is spilled.
        RingState weights = RingState::after(tile * C::count(source.matrix), layout.depths.weights);
        RingState operand =
            RingState::after(tile * C::count(source.matrix) * C::kSlabs, layout.depths.operand);
#pragma unroll 1
        for (int chunk = 0; chunk < C::count(source.matrix);
             chunk++, weights.advance(layout.depths.weights)) {
            const auto rows = C::mine(shared + layout.weights(weights.stage, warp), source, chunk);
            ring(warp / 4).filled[weights.stage].wait(weights.parity);
#pragma unroll
            for (int slab = 0; slab < C::kSlabs; slab++, operand.advance(layout.depths.operand)) {
                uint32_t a[4][4];
                C::decode(rows, slab, a);
                ring(kGroups).filled[operand.stage].wait(operand.parity);
                __syncwarp();
                begin_products(products, a);
#pragma unroll
                for (int i = 0; i < 4; i++)
                    wgmma<kWidth, D::kType == GGML_TYPE_BF16>(products, a[i],
                                                              shared + layout.operand(operand.stage), i);
                if (slab + 1 == C::kSlabs) ring(warp / 4).emptied[weights.stage].arrive();
                finish_products(products);
                if (lane_id() == 0) ring(kGroups).emptied[operand.stage].arrive();
            }
        }
        lists.fold_fragments(products, scheduler.tokens(tile));
    }
    lists.publish();
}
#endif

template <class C, int kWidth>
__global__ void __launch_bounds__(kThreads, 1)
    scan(const __grid_constant__ Source source, const __grid_constant__ Pass pass, const Depths depths) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    const Layout<C> layout{kWidth, pass.k, depths};
    const int warp = __shfl_sync(kAllLanes, warp_id(), 0);  // tells the compiler that all lanes agree
#pragma unroll 1
    for (int i = 0; i < (kGroups + 1) * kMostStages && threadIdx.x == 0; i++) {
        const int which = i / kMostStages;
        ring(which).filled[i % kMostStages].init(which < kGroups ? 32 : 1);
        ring(which).emptied[i % kMostStages].init(which < kGroups ? 128 : kWarps);
    }
    __syncthreads();
    if (warp < kWarps) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
        multiply<C, kWidth>(source, pass, layout, warp);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
        warp < kWarps + kGroups ? fetch_weights(source, pass, layout, warp - kWarps)
                                : fetch_operand(source, pass, layout);
    }
#endif
}

// A kernel that can run on this matrix and GPU, and how.
struct Plan {
    void (*kernel)(Source, Pass, Depths);
    Source (*source)(const Queue&, const Matrix&);
    Depths depths;
    int width, shared_bytes;
};

// Weights come from further away than the operand, so they get what room is left.
template <class C, int kWidth>
std::optional<Plan> plan_if_fits(const Queue& queue, const Matrix& matrix, int k) {
    Layout<C> layout{kWidth, k, {kMostStages, kWidth > 128 ? 3 : kWidth > 64 ? 4 : 6}};
    while (layout.depths.weights > 0 && layout.bytes() > queue.shared_per_block) layout.depths.weights--;
    if (layout.depths.weights < 2 || !C::readable(matrix) || kWidth * queue.sms > kMaxLists) return {};
    return Plan{scan<C, kWidth>, C::source, layout.depths, kWidth, layout.bytes()};
}

// The narrowest that takes all the rows, or else the widest. Memory prefers long chunks, but beside the
// widest operand there is seldom room for them, and only dense weights gain.
std::optional<Plan> plan_for(const Queue& queue, const Matrix& matrix, int rows, int k) {
    std::optional<Plan> chosen;
    const auto consider = [&](std::optional<Plan> plan) {
        if (plan && (!chosen || chosen->width < std::min(rows, plan->width))) chosen = plan;
    };
    with_own_scan_decoder(matrix.type, [&](auto decoder) {
        using D = decltype(decoder);
        using Long = Chunks<D, kLongChunkBytes>;
        consider(plan_if_fits<Long, 64>(queue, matrix, k));
        if constexpr (D::kType != kScreenType) {
            consider(plan_if_fits<Long, 128>(queue, matrix, k));
            if constexpr (kIsDense<D>) consider(plan_if_fits<Long, 224>(queue, matrix, k));
            consider(plan_if_fits<Chunks<D, kChunkBytes>, 224>(queue, matrix, k));
        }
    });
    return chosen;
}

}  // namespace

int wgmma_width(const Queue& queue, const Matrix& matrix, int rows, int k) {
    return queue.wgmma ? plan_for(queue, matrix, rows, k).value_or(Plan{}).width : 0;
}

int scan_wgmma(const Queue& queue, const Matrix& matrix, Pass pass) {
    // A tile takes as long full as not, so multiprocessors that would save none are left to the projection.
    const int tiles = ceil_div(matrix.rows, kTokens * queue.sms);
    pass.parts = ceil_div(matrix.rows, kTokens * tiles);
    const Plan plan = plan_for(queue, matrix, pass.width, pass.k).value();
    queue.launch(plan.kernel, pass.parts, kThreads, plan.shared_bytes, plan.source(queue, matrix), pass,
                 plan.depths);
    return pass.parts;
}

}  // namespace pydflash::cuda
