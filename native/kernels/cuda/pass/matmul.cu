#include <cmath>

#include "kernels/cuda/pass/few_row_plan.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kMaxFewPerExpert = 6;  // vectors on average, up to which the few-row kernel is quicker

// The bits of the largest finite magnitude among `count` times 8 bfloat16 values.
__global__ void find_largest(const uint4* values, size_t count, uint32_t* largest) {
    pdl_wait();
    uint32_t own = 0;
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        const uint4 eight = values[i];
        for (const uint32_t pair : {eight.x, eight.y, eight.z, eight.w}) {
            for (const uint32_t bits : {pair << 16 & 0x7fff0000u, pair & 0x7fff0000u})
                own = bits < 0x7f800000u ? max(own, bits) : own;
        }
    }
    own = warp_max(own);
    if (lane_id() == 0) atomicMax(largest, own);
}

// The gain takes a matrix's largest weight to the top of float16's range. All that are within 2^-31 of it
// then stay exact.
std::map<const void*, float> find_bfloat_gains(Executor& executor, const Queue& queue,
                                               const std::vector<Matrix>& matrices) {
    std::map<const void*, float> gains;
    if (matrices.empty()) return gains;
    const Memory largest = executor.allocate(sizeof(float) * matrices.size());
    for (size_t i = 0; i < matrices.size(); i++) {
        queue.launch(find_largest, 8 * queue.sms, 256, 0, static_cast<const uint4*>(matrices[i].data),
                     matrices[i].rows * matrices[i].stride / 16, static_cast<uint32_t*>(largest.get()) + i);
    }
    const float* found = executor.fetch(static_cast<float*>(largest.get()), matrices.size());
    for (size_t i = 0; i < matrices.size(); i++)
        gains[matrices[i].data] = std::ldexp(1.0f, 14 - std::clamp(std::ilogb(found[i]), -100, 127));
    return gains;
}

}  // namespace

int activation_format(const Matrix& matrix, int experts) {
    int format = kFloatActivations;
    if (experts && matrix.rows / experts % 16) return format;  // a warp's rows must start on 16 bytes
    if (experts > ExpertGroups::kMaxExperts) return format;
    with_matmul_decoder(matrix.type, [&](auto decoder) {
        using D = decltype(decoder);
        if (FewRowChunks<D>::readable(matrix)) format = ActivationOrder::of<D>().number;
    });
    return format;
}

int split_k(const Queue& queue, const MatmulLaunch& product) {
    return (product.segments[0].format == kFloatActivations ? float_split_k : few_row_split_k)(queue,
                                                                                               product);
}

Matmuls::Matmuls(Executor& executor, const Queue& queue, const Program& program) {
    std::vector<Matrix> bfloats;
    int experts = 0, used = 0;
    for (const Launch& launch : program.launches) {
        const auto* product = std::get_if<MatmulLaunch>(&launch);
        if (!product || product->segments[0].format == kFloatActivations) continue;
        experts = std::max(experts, product->experts);
        used = std::max(used, product->used);
        for (const Segment& segment : product->segments) {
            if (segment.matrix.type == GGML_TYPE_BF16) bfloats.push_back(segment.matrix);
        }
    }
    bfloat_gains_ = find_bfloat_gains(executor, queue, bfloats);
    if (!experts) return;
    const int vectors = program.max_rows * used;
    sorted_memory_ = executor.allocate(SortedChoices::bytes(experts, vectors));
    sorted_ = SortedChoices::in(sorted_memory_.get(), experts, vectors);
}

void Matmuls::launch(const Target& target, const MatmulLaunch& product) {
    if (product.fetch) fetcher_.fetch(target, product);
    multiply(target, product);
    if (product.prefetch) fetcher_.prefetch(target, *product.prefetch);
}

void Matmuls::multiply(const Target& target, const MatmulLaunch& product) const {
    if (product.segments[0].format == kFloatActivations) return launch_float_matmul(target, product);
    MatmulSegments segments{};
    for (size_t i = 0; i < product.segments.size(); i++) {
        const Segment& segment = product.segments[i];
        segments[i] = {
            .activations = static_cast<const uint8_t*>(segment.activations),
            .out = segment.out.data,
            .part_stride = segment.out.part_stride,
            .rows = segment.out.width,
            .bfloat_gain = segment.matrix.type == GGML_TYPE_BF16 ? bfloat_gains_.at(segment.matrix.data) : 1};
    }
    const bool few =
        target.rows <= kMaxFewRows || target.rows * product.used <= kMaxFewPerExpert * product.experts;
    if (few && !adds_parts(product)) return launch_few_row_matmul(target, product, segments);
    if (product.experts) launch_sort_choices(target, Choices::of(product), sorted_);
    launch_gemm(target, product, segments, sorted_);
}

}  // namespace pydflash::cuda
