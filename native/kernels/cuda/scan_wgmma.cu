// The scan for many rows on Hopper, where arithmetic is the limit. Weights are decoded into registers as in
// scan_mma.cu, and three warpgroups take turns on the tensor cores: they meet only at the end of a tile.
#include "kernels/cuda/stream.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kWarps = 12;
constexpr int kTokens = 16 * kWarps;
constexpr int kChunkBytes = 144;

using Lists = BlockLists<kTokens, 16>;

__host__ __device__ constexpr int operand_slots(int width) {
    return width > 128 ? 3 : 4;
}

template <class D, int kWidth>
__global__ void __launch_bounds__(32 * kWarps, 1)
    scan(const __grid_constant__ Source source, const __grid_constant__ Pass pass, const int stages) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    using C = Chunks<D, kChunkBytes>;
    using Weights = Feed<C, kWarps>;
    using Operand = OperandFeed<kWidth * kSlab * 2, kWarps>;
    constexpr int kSlots = operand_slots(kWidth);
    extern __shared__ __align__(128) uint8_t shared[];
    const Deal<kWarps> deal(source.matrix, pass);
    const int chunks = C::count(source.matrix);

    Weights weights(source, deal, shared + Operand::bytes(kSlots), stages);
    take_turn();
    Operand operand(pass, shared, kSlots, chunks * C::kSlabs, deal.tiles);
    Lists lists(pass, shared + Operand::bytes(kSlots) + Weights::bytes(stages));
    __syncthreads();

    unsigned step = 0;
    for (int tile = 0; tile < deal.tiles; tile++) {
        float products[kWidth / 2] = {};
#pragma unroll 1
        for (int chunk = 0; chunk < chunks; chunk++) {
            const auto rows = weights.wait(chunk);
#pragma unroll
            for (int slab = 0; slab < C::kSlabs; slab++, step++) {
                uint32_t a[4][4];
                C::decode(rows, slab, a);
                const uint8_t* x = operand.wait(step % kSlots, step / kSlots % 2);
                __syncwarp();
                begin_products(products, a);
#pragma unroll
                for (int i = 0; i < 4; i++)
                    wgmma<kWidth, D::kType == GGML_TYPE_BF16>(products, a[i], x + 256 * i);
                finish_products(products);
                operand.refill(step % kSlots, step / kSlots % 2);
            }
            weights.refill();
        }
        lists.fold_fragments<kWidth / 8>(products, deal.tokens(tile));
    }
    lists.publish(blockIdx.x);
#endif
}

template <class C>
int shared_bytes(int stages, int width, int k) {
    return OperandFeed<kSlab * 2, kWarps>::bytes(operand_slots(width) * width) +
           Feed<C, kWarps>::bytes(stages) + Lists::bytes(width, k);
}

template <class C>
int stages_for(const Queue& queue, int width, int k) {
    int stages = kMaxStages;
    while (stages > 0 && shared_bytes<C>(stages, width, k) > queue.shared_per_block) stages--;
    return stages;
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
        const int shared = shared_bytes<C>(stages, pass.width, pass.k);
        queue.launch(kernel, pass.parts, 32 * kWarps, shared, C::source(queue, matrix), pass, stages);
    });
    return pass.parts;
}

}  // namespace pydflash::cuda
