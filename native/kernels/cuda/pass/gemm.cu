// The matmul for wide passes, with the bits of the few-row kernel (matmul_arithmetic.cuh). A tile is 128 rows
// of weights by 128 vectors. With experts it is a grouped GEMM, whose tiles each hold vectors that chose one
// expert.
#include "kernels/cuda/pass/gemm_mma.cuh"
#include "kernels/cuda/pass/gemm_wgmma.cuh"

namespace pydflash::cuda {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using Gemm = WgmmaGemm;
constexpr int kThreads = kWgmmaThreads;
#else
using Gemm = MmaGemm;
constexpr int kThreads = kMmaThreads;
#endif

__global__ void __launch_bounds__(kThreads, 1) gemm(const __grid_constant__ GemmArgs args) {
    extern __shared__ __align__(1024) uint8_t shared[];
    pdl_trigger();
    Gemm(args, shared).run();
}

// Shares out shared memory, and gives how much is used. What is left after the least goes to deeper rings.
int plan_shared_memory(const Queue& queue, bool wgmma, int table_bytes, GemmArgs& args) {
    constexpr int kScaleBytes = sizeof(float) * kGemmVectors, kUsualActivationStages = 7;
    const int sums_bytes = wgmma && args.adds_parts ? kGemmRows * kScaleBytes : 0;
    const auto lay_out = [&] {
        args.weights_offset = args.activation_stages * kGemmSlabBytes;
        args.scales_offset = args.weights_offset + args.weight_stages * kGemmWarps * args.weight_stage_bytes;
        args.barriers_offset = args.scales_offset + args.activation_stages * kScaleBytes;
        args.table_offset = args.barriers_offset + sizeof(GemmBarriers);
        args.sums_offset = args.table_offset + GGML_PAD(table_bytes, 128);
        return args.sums_offset + sums_bytes;
    };
    const auto deepen = [&](int& stages, int most) {
        for (; stages < most; stages++) {
            stages++;
            const bool fits = lay_out() <= queue.shared_per_block;
            stages--;
            if (!fits) break;
        }
    };
    args.activation_stages = 2;
    args.weight_stages = queue.arch < 80 ? 1 : 2;
    deepen(args.weight_stages, 2);
    deepen(args.activation_stages, wgmma ? kUsualActivationStages : 3);
    if (wgmma) {
        deepen(args.weight_stages, 4);
        deepen(args.activation_stages, kMaxGemmStages);
    }
    return lay_out();
}

}  // namespace

void launch_gemm(const Target& target, const MatmulLaunch& product, MatmulSegments segments,
                 const SortedChoices& sorted) {
    const Queue& queue = target.queue;
    const bool wgmma = queue.wgmma;
    GemmArgs args{.batch = target.batch,
                  .choices = Choices::of(product),
                  .sorted = sorted,
                  .most_rows = target.rows,
                  .cols = product.segments[0].matrix.cols,
                  .cluster = wgmma && !product.experts ? 2 : 1,
                  .split = product.split,
                  .adds_parts = adds_parts(product)};
    int most_table_bytes = 0;
    for (const Segment& segment : product.segments) {
        MatmulSegment& own = args.segments[args.count] = segments[args.count];
        args.count++;
        own.first_block = args.blocks;
        args.blocks += ceil_div(own.rows, kGemmRows * args.cluster);
        with_matmul_decoder(segment.matrix.type, [&](auto decoder) {
            using C = GemmChunks<decltype(decoder)>;
            own.source = C::source(queue, segment.resident());
            args.weight_stage_bytes = std::max(args.weight_stage_bytes, C::phase_bytes(own.source.phase_bits)
                                                                            << own.source.phase_bits);
            most_table_bytes = std::max(most_table_bytes, table_bytes<decltype(decoder)>());
        });
    }
    const int shared_bytes = plan_shared_memory(queue, wgmma, most_table_bytes, args);
    const int tiles =
        args.blocks * (product.experts
                           ? SortedChoices::most_tiles(product.experts, target.rows * product.used)
                           : ceil_div(target.rows, kGemmVectors) * (args.adds_parts ? 1 : args.split));
    const int clusters = wgmma ? std::min(tiles, queue.sms / args.cluster) : tiles;
    queue.launch_clusters(gemm, clusters * args.cluster, args.cluster, wgmma ? kWgmmaThreads : kMmaThreads,
                          shared_bytes, args);
}

}  // namespace pydflash::cuda
