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

// A type with kernels of its own. with_chunks calls f with its Chunks.
template <class D, int kAimBytes>
struct OneType {
    using Lists = ListsFor<D, kWarps>;
    static constexpr int kSlabs = Chunks<D, kAimBytes>::kSlabs;

#pragma nv_exec_check_disable
    template <class F>
    __host__ __device__ __forceinline__ static void with_chunks(ggml_type, F&& f) {
        f(Chunks<D, kAimBytes>{});
    }
};

// All other types, through the matmul's decoders. Most of a scan's code is its fold, which they share.
struct OtherTypes {
    using Lists = ListsFor<OtherType, kWarps>;
    static constexpr int kSlabs = 4;

#pragma nv_exec_check_disable
    template <class F>
    __host__ __device__ __forceinline__ static void with_chunks(ggml_type type, F&& f) {
        with_matmul_decoder(type, [&]<class D>(D) {
            if constexpr (!has_own_kernels(D::kType))
                f(Chunks<D, kSlabs / D::kBlockSlabs * D::kBlockBytes>{});
        });
    }
};

// Adds a chunk's products to `sums`, in the decoder's unit.
template <class C, int kFragments>
__device__ __forceinline__ void add_slabs(typename C::Mine rows, const uint8_t* x, const uint8_t* table,
                                          float* sums) {
    constexpr bool kBfloat = C::Decoder::kType == GGML_TYPE_BF16;
#pragma unroll
    for (int slab = 0; slab < C::kSlabs; slab++) {
        uint32_t a[4][4], b[4];
        C::decode(rows, slab, a, table);
#pragma unroll
        for (int i = 0; i < 2 * kFragments; i++) {
            const int half = i / kFragments, fragment = i % kFragments;
            load_operand(x + (slab * kFragments + fragment) * 1024 + half * 512, b);
            mma<kBfloat>(sums + 4 * fragment, a[2 * half], b[0], b[1]);
            mma<kBfloat>(sums + 4 * fragment, a[2 * half + 1], b[2], b[3]);
        }
    }
}

template <class C, int kFragments>
__device__ __forceinline__ void add_chunk(typename C::Mine rows, const uint8_t* x, const uint8_t* table,
                                          float* products) {
    using D = typename C::Decoder;
    if constexpr (requires { D::unit(rows.upper); }) {
        float sums[4 * kFragments] = {};
        add_slabs<C, kFragments>(rows, x, table, sums);
        const float units[2] = {D::unit(rows.upper), D::unit(rows.lower)};
#pragma unroll
        for (int i = 0; i < 4 * kFragments; i++) products[i] = fmaf(sums[i], units[i % 4 / 2], products[i]);
    } else {
        add_slabs<C, kFragments>(rows, x, table, products);
    }
}

// Shared memory holds the weights' stages, the decoder's codebook, the operand's stages, and the lists.
template <class Types, int kFragments>
__global__ void __launch_bounds__(32 * kWarps, 2)
    scan(const __grid_constant__ Source source, const __grid_constant__ Pass pass, const int stages) {
    static_assert(kColumnPad % (Types::kSlabs * kSlab) == 0);
    using Operand = OperandFeed<Types::kSlabs * kFragments * 1024, kWarps>;
    extern __shared__ __align__(128) uint8_t shared[];
    const TileScheduler<kWarps> scheduler(source.matrix, pass);
    const int chunks = ceil_div(source.matrix.cols, Types::kSlabs * kSlab);

    Feed<kWarps> weights(source, stages);
    int table = 0, after_table = 0;
    Types::with_chunks(source.matrix.type, [&]<class C>(C) {
        using D = typename C::Decoder;
        weights.start<C>(scheduler, shared);
        table = weights.bytes<C>(stages), after_table = table + table_bytes<D>();
        if constexpr (table_bytes<D>() > 0) D::fill_table(shared + table, threadIdx.x, 32 * kWarps);
    });
    pdl_wait_and_trigger();
    Operand operand(pass, shared + after_table, stages, chunks, scheduler.tiles);
    typename Types::Lists lists(pass, shared + after_table + Operand::bytes(stages), 8 * kFragments);
    __syncthreads();

    for (int tile = 0; tile < scheduler.tiles; tile++) {
        const bool has_rows =
            __any_sync(kAllLanes, scheduler.first_row(tile, warp_id()) < source.matrix.rows);
        lists.prefetch_base(scheduler.tokens(tile));
        float products[4 * kFragments] = {};
        Types::with_chunks(source.matrix.type, [&]<class C>(C) {
#pragma unroll 1
            for (int chunk = 0; chunk < chunks; chunk++) {
                const auto rows = weights.wait<C>(chunk);
                const uint8_t* x = operand.wait(weights.state());
                if (has_rows) add_chunk<C, kFragments>(rows, x, shared + table, products);
                operand.refill(weights.state());
                weights.refill<C>();
            }
        });
        lists.fold_fragments(products, scheduler.tokens(tile));
    }
    lists.publish();
}

template <class C>
int shared_bytes(int stages, int width, int k) {
    return Feed<kWarps>::bytes<C>(stages) + table_bytes<typename C::Decoder>() +
           OperandFeed<C::kSlabs * 1024, kWarps>::bytes(stages * width / 8) +
           ListsFor<typename C::Decoder, kWarps>::bytes(width, k);
}

template <class C>
int stages_within(int bytes, int width, int k) {
    int stages = kMaxStages;
    while (stages > 0 && shared_bytes<C>(stages, width, k) > bytes) stages--;
    return stages;
}

template <class Types, int kFragments, class C>
void launch_blocks(const Queue& queue, const Matrix& matrix, Pass& pass, int blocks_per_sm, int stages) {
    pass.parts = std::min({ceil_div(matrix.rows, 64), queue.sms * blocks_per_sm, kMaxParts});
    queue.launch(scan<Types, kFragments>, pass.parts, 32 * kWarps,
                 shared_bytes<C>(stages, pass.width, pass.k), C::source(queue, matrix), pass, stages);
}

// Two blocks on a multiprocessor cover each other's barriers and folds, where both can still prefetch.
template <class Types, int kFragments>
void launch_paired(const Queue& queue, const Matrix& matrix, Pass& pass) {
    Types::with_chunks(matrix.type, [&]<class C>(C) {
        const int paired = stages_within<C>(queue.shared_per_sm / 2 - 1024, pass.width, pass.k);
        const int stages =
            paired >= 2 ? paired : stages_within<C>(queue.shared_per_block, pass.width, pass.k);
        launch_blocks<Types, kFragments, C>(queue, matrix, pass, paired >= 2 ? 2 : 1, stages);
    });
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
            return launch_blocks<OneType<D, kLongChunkBytes>, kFragments, Long>(queue, matrix, pass, 1, 2);
    }
    launch_paired<OneType<D, kChunkBytes>, kFragments>(queue, matrix, pass);
}

}  // namespace

int mma_width(const Queue& queue, const Matrix& matrix, int rows, int k) {
    if (matrix.type == GGML_TYPE_BF16 && queue.arch < 80) return 0;
    int width = 0;
    // Widths grow from 8 by `factor`, while they are of use and fit.
    const auto choose = [&]<class C>(C, int factor, int widest) {
        if (!C::readable(matrix)) return;
        const int needed =
            queue.arch >= 80 ? 2 : 1;  // without asynchronous copies, a second stage buys nothing
        width = 8;
        while (width < std::min(rows, widest) &&
               stages_within<C>(queue.shared_per_block, factor * width, k) >= needed) {
            width *= factor;
        }
    };
    with_own_scan_decoder(matrix.type, [&]<class D>(D) { choose(Chunks<D, kChunkBytes>{}, 2, 64); });
    OtherTypes::with_chunks(matrix.type, [&](auto chunks) { choose(chunks, 4, 32); });
    return width;
}

int scan_mma(const Queue& queue, const Matrix& matrix, Pass pass) {
    if (!has_own_kernels(matrix.type))
        (pass.width == 8 ? launch_paired<OtherTypes, 1> : launch_paired<OtherTypes, 4>)(queue, matrix, pass);
    with_own_scan_decoder(matrix.type, [&](auto decoder) {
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
