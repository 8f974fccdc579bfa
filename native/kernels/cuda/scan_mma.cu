// The scan for a few rows, on any tensor cores. It is bound by memory, so its job is to keep loads in flight.
#include "kernels/cuda/feed.cuh"
#include "kernels/cuda/mma.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kChunkBytes = 272, kLongChunkBytes = 544;

// Four 8 x 8 pieces of the operand, 512 bytes in a row.
__device__ __forceinline__ void load_operand(const uint8_t* from, uint32_t (&b)[4]) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
                 : "r"(shared_address(from + 16 * lane_id())));
}

template <class D, int kFragments, int kAimBytes>
__global__ void __launch_bounds__(32 * kWarps, 2)
    scan(const __grid_constant__ Source source, const __grid_constant__ Pass pass, const int stages) {
    using C = Chunks<D, kAimBytes>;
    static_assert(kColumnPad % (C::kSlabs * kSlab) == 0);
    using Weights = Feed<C, kWarps>;
    using Operand = OperandFeed<C::kSlabs * kFragments * 1024, kWarps>;
    extern __shared__ __align__(128) uint8_t shared[];
    const TileScheduler<kWarps> scheduler(source.matrix, pass);
    const int chunks = C::count(source.matrix);

    Weights weights(source, scheduler, shared, stages);
    pdl_wait_and_trigger();
    Operand operand(pass, shared + Weights::bytes(stages), stages, chunks, scheduler.tiles);
    ListsFor<D, kWarps> lists(pass, shared + Weights::bytes(stages) + Operand::bytes(stages), 8 * kFragments);
    __syncthreads();

    for (int tile = 0; tile < scheduler.tiles; tile++) {
        const bool has_rows =
            __any_sync(kAllLanes, scheduler.first_row(tile, warp_id()) < source.matrix.rows);
        lists.prefetch_base(scheduler.tokens(tile));
        float products[4 * kFragments] = {};
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; chunk++) {
            const auto rows = weights.wait(chunk);
            const uint8_t* x = operand.wait(weights.state());
#pragma unroll
            for (int slab = 0; slab < C::kSlabs && has_rows; slab++) {
                uint32_t a[4][4], b[4];
                C::decode(rows, slab, a);
#pragma unroll
                for (int i = 0; i < 2 * kFragments; i++) {
                    const int half = i / kFragments, fragment = i % kFragments;
                    load_operand(x + (slab * kFragments + fragment) * 1024 + half * 512, b);
                    mma<D::kType == GGML_TYPE_BF16>(products + 4 * fragment, a[2 * half], b[0], b[1]);
                    mma<D::kType == GGML_TYPE_BF16>(products + 4 * fragment, a[2 * half + 1], b[2], b[3]);
                }
            }
            operand.refill(weights.state());
            weights.refill();
        }
        lists.fold_fragments(products, scheduler.tokens(tile));
    }
    lists.publish();
}

template <class C>
int shared_bytes(int stages, int width, int k) {
    return Feed<C, kWarps>::bytes(stages) + OperandFeed<C::kSlabs * 1024, kWarps>::bytes(stages * width / 8) +
           ListsFor<typename C::Decoder, kWarps>::bytes(width, k);
}

template <class C>
int stages_within(int bytes, int width, int k) {
    int stages = kMaxStages;
    while (stages > 0 && shared_bytes<C>(stages, width, k) > bytes) stages--;
    return stages;
}

template <class D, int kFragments, int kAimBytes>
void launch_blocks(const Queue& queue, const Matrix& matrix, Pass& pass, int blocks_per_sm, int stages) {
    using C = Chunks<D, kAimBytes>;
    pass.parts = std::min({ceil_div(matrix.rows, 64), queue.sms * blocks_per_sm, kMaxParts});
    queue.launch(scan<D, kFragments, kAimBytes>, pass.parts, 32 * kWarps,
                 shared_bytes<C>(stages, pass.width, pass.k), C::source(queue, matrix), pass, stages);
}

template <class D, int kFragments>
void launch_scan(const Queue& queue, const Matrix& matrix, Pass& pass) {
    // With little to do for each byte, one block keeps up, and memory prefers its fewer and longer runs.
    constexpr int kBitsPerWeight = 8 * D::kBlockBytes / (D::kBlockSlabs * kSlab);
    if constexpr (kFragments <= (kIsDense<D> ? 4 : kBitsPerWeight >= 6 ? 2 : 0)) {
        using Long = Chunks<D, kLongChunkBytes>;
        const bool little_waste = matrix.stride % Long::kBytes == 0 || Long::count(matrix) >= 4;
        if (queue.arch >= 90 && little_waste &&
            stages_within<Long>(queue.shared_per_block, pass.width, pass.k) >= 2)
            return launch_blocks<D, kFragments, kLongChunkBytes>(queue, matrix, pass, 1, 2);
    }
    // Two blocks on a multiprocessor cover each other's barriers and folds, where both can still prefetch.
    using C = Chunks<D, kChunkBytes>;
    const int paired = stages_within<C>(queue.shared_per_sm / 2 - 1024, pass.width, pass.k);
    const int stages = paired >= 2 ? paired : stages_within<C>(queue.shared_per_block, pass.width, pass.k);
    launch_blocks<D, kFragments, kChunkBytes>(queue, matrix, pass, paired >= 2 ? 2 : 1, stages);
}

}  // namespace

int mma_width(const Queue& queue, const Matrix& matrix, int rows, int k) {
    if (matrix.type == GGML_TYPE_BF16 && queue.arch < 80) return 0;
    int width = 0;
    with_tensor_decoder(matrix.type, [&](auto decoder) {
        using C = Chunks<decltype(decoder), kChunkBytes>;
        if (!C::readable(matrix)) return;
        const int needed =
            queue.arch >= 80 ? 2 : 1;  // without asynchronous copies, a second stage buys nothing
        width = 8;
        while (width < std::min(rows, 64) &&
               stages_within<C>(queue.shared_per_block, 2 * width, k) >= needed) {
            width *= 2;
        }
    });
    return width;
}

int scan_mma(const Queue& queue, const Matrix& matrix, Pass pass) {
    with_tensor_decoder(matrix.type, [&](auto decoder) {
        using D = decltype(decoder);
        const auto launch = pass.width == 8    ? launch_scan<D, 1>
                            : pass.width == 16 ? launch_scan<D, 2>
                            : pass.width == 32 ? launch_scan<D, 4>
                                               : launch_scan<D, 8>;
        launch(queue, matrix, pass);
    });
    return pass.parts;
}

}  // namespace pydflash::cuda
