#include "kernels/cuda/pass/few_row_plan.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kMinWarps = 4, kMaxWarps = 16, kMaxSplit = 8;
constexpr int kSharedForOthers = 16 << 10;  // of an SM's shared memory, so that small kernels run beside it

// One block for an SM fetches the activations only once. The blocks of experts come in many waves, so there
// one starts while another multiplies, if the card has room for the rings of both.
int blocks_per_sm(const Queue& queue, const MatmulLaunch& product) {
    return product.experts && queue.shared_per_sm > 128 << 10 ? 2 : 1;
}

// A block stays within one matrix.
int count_blocks(const MatmulLaunch& product, int tiles) {
    int blocks = 0;
    for (const Segment& segment : product.segments)
        blocks += ceil_div(segment.matrix.rows / std::max(1, product.experts), 16 * tiles);
    return blocks;
}

}  // namespace

FewRowPlan plan_few_rows(const Queue& queue, const MatmulLaunch& product, int split, int rows) {
    FewRowPlan plan{.fragments = 1};
    int stage_bytes = 0;
    for (const Segment& segment : product.segments) {
        with_matmul_decoder(segment.matrix.type, [&](auto decoder) {
            stage_bytes = std::max(stage_bytes, FewRowChunks<decltype(decoder)>::kWarpBytes);
            plan.table_bytes = std::max(plan.table_bytes, GGML_PAD(table_bytes<decltype(decoder)>(), 128));
        });
    }
    const int chunk_bytes = FewRowPlan::kFragmentBytes, per_sm = blocks_per_sm(queue, product);
    const int room =
        (queue.shared_per_block - (queue.arch >= 90 ? kSharedForOthers : 0)) / per_sm - plan.table_bytes;

    while (!product.experts && 8 * plan.fragments < rows &&
           2 * (2 * plan.fragments) * chunk_bytes <= room * 9 / 20)
        plan.fragments *= 2;
    plan.sweeps = product.experts ? rows * product.used : ceil_div(rows, 8 * plan.fragments);
    plan.resident_blocks = queue.sms * per_sm;
    const int most_blocks =
        std::max<int>(product.segments.size(), plan.resident_blocks / (plan.sweeps * split));
    do {
        plan.blocks = count_blocks(product, ++plan.tiles);
    } while (plan.blocks > most_blocks);

    // The block's warps meet once a window, so a window is as long as a third of the room allows.
    const int part_chunks = ceil_div(ceil_div(product.segments[0].matrix.cols, kChunk), split);
    const int fitting = std::max(1, room / 3 / (2 * plan.fragments * chunk_bytes));
    plan.window = ceil_div(part_chunks, ceil_div(part_chunks, fitting));
    const int activation_bytes = 2 * plan.window * plan.fragments * chunk_bytes;
    const int most_warps = std::min(
        kMaxWarps / per_sm, (room - activation_bytes) / (2 * stage_bytes + FewRowPlan::kBarrierBytes));
    plan.rounds = ceil_div(plan.tiles, most_warps);
    plan.warps = std::max(std::min(kMinWarps, most_warps), ceil_div(plan.tiles, plan.rounds));
    const int stages = std::clamp(part_chunks * plan.rounds, 2, kMaxStages);
    plan.warp_bytes = std::min(FewRowPlan::kBarrierBytes + stages * stage_bytes,
                               (room - activation_bytes) / plan.warps & ~127);

    // Blocks that start early go wherever there is room, so each takes enough to keep an SM from getting too
    // many.
    plan.shared_bytes = std::max(plan.table_bytes + plan.warps * plan.warp_bytes + activation_bytes,
                                 queue.shared_per_sm / (per_sm + 1));
    return plan;
}

// The split that ends soonest, by a model in nanoseconds on an H100. With experts, the work grows with the
// rows.
int few_row_split_k(const Queue& queue, const MatmulLaunch& product) {
    constexpr int kPerRound = 200, kPerChunk = 200, kPerChunkAndWarp = 55, kPerPart = 300;
    constexpr int kSchedulers = 4;  // in an SM, which ends with the busiest
    const int per_sm = blocks_per_sm(queue, product);
    const int chunks = ceil_div(product.segments[0].matrix.cols, kChunk);
    const auto time = [&](int split) {
        const FewRowPlan plan = plan_few_rows(queue, product, split, product.experts ? 4 : 1);
        const int warps = GGML_PAD(ceil_div(plan.tiles, plan.rounds) * per_sm, kSchedulers);
        const int waves = ceil_div(plan.blocks * split * plan.sweeps, queue.sms * per_sm);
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
