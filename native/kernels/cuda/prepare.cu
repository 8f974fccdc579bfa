// Lays the rows of a pass out for its scan.
#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/marks.cuh"

namespace pydflash::cuda {
namespace {

// Which columns a decoder's threads take. Within a chunk of 256, it only permutes the bits of a run's number.
struct RunOrder {
    int columns[5];  // what each bit adds: two of t, one of r, two of the slab
    bool swapped;

    template <class D>
    static RunOrder of() {
        const auto slab = [](int i) { return piece_run<D>(4 * i, 0); };
        return {{D::run(0, 1, 0), D::run(0, 2, 0), D::run(0, 0, 1), slab(1), slab(2)}, D::kSwapped};
    }

    __device__ int first_column(int run) const {
        int column = run / 32 * 256;
#pragma unroll
        for (int bit = 0; bit < 5; bit++) column += (run >> bit & 1) * columns[bit];
        return column;
    }
};

// A block for each row of the pass's width, and a thread for each run of 8 columns. kType is what tensor
// cores get, or float32 if they get nothing.
template <ggml_type kType>
__global__ void __launch_bounds__(1024, 1) lay_out(const __grid_constant__ Pass pass, const RunOrder order) {
    pdl_wait_and_trigger();
    const TopK& args = pass.args;
    const int row = blockIdx.x, runs = pass.padded_cols / 8;
    const bool real = row < pass.count;
    const int cols = real && args.x.data ? args.x.cols : 0;
    const uint8_t* x = args.x.row(real ? pass.first + row : 0);

    if (real && args.lookup.table.data) gather_row<false>(args.lookup, pass.first + row);
    if (real && pass.marks) Marks(pass, row).clear();
    __syncthreads();

    float bias = 0, largest = 0, run[8];
    for (int i = threadIdx.x; i < runs && real; i += blockDim.x) {
        float mean[8] = {};
        load_run(x, args.x.type, 8 * i, cols, run);
        if (args.mean)
            load_run(reinterpret_cast<const uint8_t*>(args.mean), GGML_TYPE_F32, 8 * i, cols, mean);
        float4* widened =
            reinterpret_cast<float4*>(pass.x + static_cast<size_t>(row) * pass.padded_cols) + 2 * i;
        widened[0] = {run[0], run[1], run[2], run[3]};
        widened[1] = {run[4], run[5], run[6], run[7]};
#pragma unroll
        for (int j = 0; j < 8; j++) {
            largest = isfinite(run[j]) ? fmaxf(largest, fabsf(run[j])) : largest;
            bias += args.mean ? run[j] * mean[j] : 0;
        }
    }

    // A power of two takes the row's largest value to the top of float16's range, so nothing overflows.
    const float2 total = block_sum_and_max(bias, largest);
    constexpr bool kHalf = kType == GGML_TYPE_F16;
    const int exponent = kHalf && total.y > 0 ? max(ilogbf(total.y) - 14, -100) : 0;
    if (real && threadIdx.x == 0) {
        const int r = pass.first + row;
        pass.info[row] = {ldexpf(1, exponent), total.x, args.sampling.draw(r), args.sampling.slot(r)};
    }

    if constexpr (kType != GGML_TYPE_F32) {
        const float scale = ldexpf(1, -exponent);
        for (int i = threadIdx.x; i < runs; i += blockDim.x) {
            const int slab = i / 8, t = i % 4, r = i % 8 / 4;
            load_run(x, args.x.type, order.first_column(i), cols, run);
            uint32_t* to =
                pass.operand + (slab * (pass.width / 8) + row / 8) * 256 + r * 128 + row % 8 * 4 + t;
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const int first = j / 2 * 4 + j % 2;
                const float a = (order.swapped ? run[first] : run[2 * j]) * scale,
                            b = (order.swapped ? run[first + 2] : run[2 * j + 1]) * scale;
                to[32 * j] = kHalf ? bits_as<uint32_t>(__floats2half2_rn(a, b))
                                   : bits_as<uint32_t>(__floats2bfloat162_rn(a, b));
            }
        }
    }
}

}  // namespace

void prepare(const Queue& queue, const Pass& pass, ggml_type operand_type) {
    RunOrder order{};
    const auto take_order = [&](auto decoder) { order = RunOrder::of<decltype(decoder)>(); };
    has_own_kernels(operand_type) ? with_own_scan_decoder(operand_type, take_order)
                                  : with_matmul_decoder(operand_type, take_order);
    const auto kernel = operand_type == GGML_TYPE_F32    ? lay_out<GGML_TYPE_F32>
                        : operand_type == GGML_TYPE_BF16 ? lay_out<GGML_TYPE_BF16>
                                                         : lay_out<GGML_TYPE_F16>;
    queue.launch(kernel, pass.width, std::clamp(pass.padded_cols / 8, 64, 1024), 0, pass, order);
}

}  // namespace pydflash::cuda
