#include "kernels/cuda/pass/operand.cuh"
#include "kernels/cuda/pass/product_plan.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kMinWarps = 4, kMaxWarps = 16, kMaxSplit = 8;
constexpr int kSharedForOthers = 16 << 10;  // of an SM's shared memory, so that small kernels run beside it

// With two, one block fetches while the other multiplies. Smaller cards have room for the rings of one.
int blocks_per_sm(const Queue& queue) {
    return queue.shared_per_sm > 128 << 10 ? 2 : 1;
}

// A block stays within one matrix.
int count_blocks(const ProductLaunch& product, int tiles) {
    int blocks = 0;
    for (const Segment& segment : product.segments)
        blocks += ceil_div(segment.matrix.rows / std::max(1, product.experts), 16 * tiles);
    return blocks;
}

}  // namespace

int operand_format(const Queue& queue, const Matrix& matrix, int experts) {
    int format = kFloatOperand;
    if (matrix.type == GGML_TYPE_BF16 && queue.arch < 80) return format;
    if (experts && matrix.rows / experts % 16) return format;  // a warp's rows must start on 16 bytes
    with_matmul_decoder(matrix.type, [&](auto decoder) {
        using D = decltype(decoder);
        if (ChunksOf<D>::readable(matrix)) format = OperandFormat::of<D>().number();
    });
    return format;
}

ProductPlan plan_product(const Queue& queue, const ProductLaunch& product, int split, int rows) {
    int stage_bytes = 0, terms = 0;
    for (const Segment& segment : product.segments) {
        terms = std::max(terms, OperandFormat::from(segment.format).terms);
        with_matmul_decoder(segment.matrix.type, [&](auto decoder) {
            stage_bytes = std::max(stage_bytes, ChunksOf<decltype(decoder)>::kWarpBytes);
        });
    }
    const int chunk_bytes = OperandFormat{.terms = terms}.chunk_bytes(), per_sm = blocks_per_sm(queue);
    const int room = (queue.shared_per_block - (queue.arch >= 90 ? kSharedForOthers : 0)) / per_sm;

    ProductPlan plan{.fragments = 1};
    while (!product.experts && 8 * plan.fragments < rows &&
           2 * plan.fragments * terms <= ProductPlan::kMaxFragments &&
           2 * (2 * plan.fragments) * chunk_bytes <= room * 9 / 20)
        plan.fragments *= 2;
    plan.sweeps = product.experts ? rows * product.used : ceil_div(rows, 8 * plan.fragments);
    const int most_blocks =
        std::max<int>(product.segments.size(), queue.sms * per_sm / (plan.sweeps * split));
    do {
        plan.blocks = count_blocks(product, ++plan.tiles);
    } while (plan.blocks > most_blocks);

    // Without TMA the weights wait with the operand, which so can have no more stages than they.
    plan.operand_stages = queue.arch >= 90 && 3 * plan.fragments * chunk_bytes <= room / 4 ? 3 : 2;
    const int operand_bytes = plan.operand_stages * plan.fragments * chunk_bytes;
    const int most_warps =
        std::min(kMaxWarps / per_sm, (room - operand_bytes) / (2 * stage_bytes + ProductPlan::kBarrierBytes));
    plan.rounds = ceil_div(plan.tiles, most_warps);
    plan.warps = std::max(std::min(kMinWarps, most_warps), ceil_div(plan.tiles, plan.rounds));
    const int chunks = ceil_div(ceil_div(product.segments[0].matrix.cols, kChunk), split) * plan.rounds;
    int stages = std::clamp(chunks, 2, kMaxStages);
    plan.warp_bytes = std::min(ProductPlan::kBarrierBytes + stages * stage_bytes,
                               (room - operand_bytes) / plan.warps & ~127);

    // Blocks that start early go wherever there is room, so each takes enough to keep an SM from getting too
    // many.
    plan.shared_bytes =
        std::max(plan.warps * plan.warp_bytes + operand_bytes, queue.shared_per_sm / (per_sm + 1));
    return plan;
}

// The split that ends soonest, by a model in nanoseconds on an H100. With experts, the work grows with the
// rows.
int split_k(const Queue& queue, const ProductLaunch& product) {
    constexpr int kPerRound = 200, kPerChunk = 200, kPerChunkAndWarp = 55, kPerPart = 150;
    const int chunks = ceil_div(product.segments[0].matrix.cols, kChunk);
    const auto time = [&](int split) {
        const ProductPlan plan = plan_product(queue, product, split, product.experts ? 4 : 1);
        const int warps = ceil_div(plan.tiles, plan.rounds) * blocks_per_sm(queue);
        const int waves = ceil_div(plan.blocks * split * plan.sweeps, queue.sms * blocks_per_sm(queue));
        return waves * plan.rounds *
                   (kPerRound + ceil_div(chunks, split) * (kPerChunk + kPerChunkAndWarp * warps)) +
               kPerPart * split;
    };
    int best = 1;
    for (int split = 2; split <= std::min(kMaxSplit, chunks); split++)
        best = time(split) < time(best) ? split : best;
    return best;
}

}  // namespace pydflash::cuda
