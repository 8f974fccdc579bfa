// The scan for many rows on Hopper, where arithmetic is the limit. Weights are decoded into registers as in
// scan_mma.cu, and three warpgroups take turns on the tensor cores: they meet only at the end of a tile.
#include "kernels/cuda/stream.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kWarps = 12;
constexpr int kTokens = 16 * kWarps;
constexpr int kChunkBytes = 144;

using Lists = BlockLists<kTokens, 24>;

// The operand's slabs, shared by all warps. The last warp to be done with a slot refills it.
template <int kWidth>
struct alignas(128) OperandRing {
    static constexpr int kSlots = kWidth > 128 ? 3 : 4, kBytes = kWidth * kSlab * 2;

    uint8_t slots[kSlots][kBytes];
    Arrival arrivals[kSlots], weights_arrivals[kWarps][kMaxStages];
    unsigned readers[kSlots];
};

template <class D, int kWidth>
__global__ void __launch_bounds__(32 * kWarps, 1)
    scan(const __grid_constant__ Source source, const __grid_constant__ Pass pass, const int stages) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    using C = Chunks<D, kChunkBytes>;
    using Ring = OperandRing<kWidth>;
    extern __shared__ __align__(128) uint8_t shared[];
    Ring& ring = *reinterpret_cast<Ring*>(shared);
    const Deal<kWarps> deal(source.matrix, pass);
    const int chunks = C::count(source.matrix), slabs = chunks * C::kSlabs, warp = uniform_warp_id();
    uint8_t* weights = shared + sizeof(Ring) + warp * stages * C::kWarpBytes;
    Arrival* arrivals = ring.weights_arrivals[warp];
    if (lane_id() < stages) arrivals[lane_id()].init();
    __syncwarp();

    // Both count from the start of `tile`, and may run on into later ones.
    const auto fetch_weights = [&](int tile, int chunk, int stage) {
        while (chunk >= chunks) chunk -= chunks, tile++;
        if (tile < deal.tiles) C::fetch(weights + stage * C::kWarpBytes, arrivals[stage], source, deal.first_row(tile, warp), chunk);
        commit_copies();
    };
    const auto fetch_operand = [&](int tile, int slab, int slot) {
        while (slab >= slabs) slab -= slabs, tile++;
        if (tile >= deal.tiles) return;
        ring.arrivals[slot].expect(Ring::kBytes);
        ring.arrivals[slot].copy(ring.slots[slot], reinterpret_cast<const uint8_t*>(pass.operand) + slab * Ring::kBytes, Ring::kBytes);
    };

    for (int i = 0; i < stages; i++) fetch_weights(0, i, i);
    take_turn();
    if (threadIdx.x < Ring::kSlots) {
        ring.readers[threadIdx.x] = 0;
        ring.arrivals[threadIdx.x].init();
        fetch_operand(0, threadIdx.x, threadIdx.x);
    }
    Lists lists(pass, shared + sizeof(Ring) + kWarps * stages * C::kWarpBytes);
    __syncthreads();

    unsigned step = 0;
    for (Cursor at; at.tile < deal.tiles;) {
        const int tile = at.tile;
        float products[kWidth / 2] = {};
        for (int chunk = 0; chunk < chunks; chunk++, at.advance(chunks, stages)) {
            wait_for_copies(stages - 1);
            arrivals[at.stage].wait(at.lap);
            __syncwarp();
            const auto rows = C::mine(weights + at.stage * C::kWarpBytes, source, chunk);
#pragma unroll
            for (int slab = 0; slab < C::kSlabs; slab++, step++) {
                const int slot = step % Ring::kSlots;
                uint32_t a[4][4];
                C::decode(rows, slab, a);
                ring.arrivals[slot].wait(step / Ring::kSlots % 2);
                __syncwarp();
                begin_products(products, a);
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    wgmma<kWidth, D::kType == GGML_TYPE_BF16>(products, a[i], ring.slots[slot] + 256 * i);
                }
                finish_products(products);
                if (lane_id() == 0 && atomicInc(&ring.readers[slot], kWarps - 1) == kWarps - 1) {
                    fetch_operand(tile, chunk * C::kSlabs + slab + Ring::kSlots, slot);
                }
            }
            __syncwarp();
            fetch_weights(tile, chunk + stages, at.stage);
        }
        lists.fold_fragments<kWidth / 8>(products, deal.tokens(tile));
    }
    lists.publish(blockIdx.x);
#endif
}

int fixed_bytes(int width, int k) {
    const size_t ring = width == 64    ? sizeof(OperandRing<64>)
                        : width == 128 ? sizeof(OperandRing<128>)
                                       : sizeof(OperandRing<224>);
    return static_cast<int>(ring) + Lists::bytes(width, k);
}

template <class C>
int stages_for(const Queue& queue, int width, int k) {
    return std::min(kMaxStages, (queue.shared_per_block - fixed_bytes(width, k)) / (kWarps * C::kWarpBytes));
}

}  // namespace

int wgmma_width(const Queue& queue, const Matrix& matrix, int rows, int k) {
    int chosen = 0;
    with_tensor_decoder(matrix.type, [&](auto decoder) {
        using C = Chunks<decltype(decoder), kChunkBytes>;
        if (!queue.wgmma || !C::readable(matrix)) return;
        for (int width : {64, 128, 224}) {
            if (chosen < rows && width * queue.sms <= kMaxLists && stages_for<C>(queue, width, k) >= 2) {
                chosen = width;
            }
        }
    });
    return chosen;
}

int scan_wgmma(const Queue& queue, const Matrix& matrix, Pass pass) {
    pass.parts = std::min(ceil_div(matrix.rows, kTokens), queue.sms);
    with_tensor_decoder(matrix.type, [&](auto decoder) {
        using D = decltype(decoder);
        using C = Chunks<D, kChunkBytes>;
        const int stages = stages_for<C>(queue, pass.width, pass.k);
        const auto kernel = pass.width == 64 ? scan<D, 64> : pass.width == 128 ? scan<D, 128> : scan<D, 224>;
        const int shared = fixed_bytes(pass.width, pass.k) + stages * kWarps * C::kWarpBytes;
        queue.launch(kernel, pass.parts, 32 * kWarps, shared, C::source(queue, matrix), pass, stages);
    });
    return pass.parts;
}

}  // namespace pydflash::cuda
