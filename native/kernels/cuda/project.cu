// A matrix times a few rows, with the products written out.
#include "kernels/cuda/dot.cuh"
#include "kernels/cuda/launchers.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kWarps = 8;

// Whoever waits for a kernel that runs beside another must thereby wait for both.
__device__ void begin(bool beside) {
    if (!beside) pdl_wait();
    pdl_trigger();
}

__device__ void end(bool beside) {
    if (beside && blockIdx.x + 1 == gridDim.x && blockIdx.y + 1 == gridDim.y) pdl_wait();
}

// A block splits the columns among its threads, so that even a small matrix has many loads in flight.
template <class D, int kRows, int kInputs>
__global__ void __launch_bounds__(32 * kWarps, 2)
    multiply(const Matrix matrix, const Rows x, float* out, const bool beside) {
    __shared__ float partial[kWarps][32];
    begin(beside);
    const int row = blockIdx.x * kRows, input = blockIdx.y * kInputs;
    float sums[kRows * kInputs] = {};
    add_products<D, kRows, kInputs>(matrix, row, x, input, threadIdx.x, 32 * kWarps, sums);
    partial[warp_id()][lane_id()] = warp_totals(sums);
    __syncthreads();
    const int i = row + threadIdx.x % kRows, j = input + threadIdx.x / kRows;
    if (threadIdx.x < kRows * kInputs && i < matrix.rows && j < x.count) {
        float total = 0;
        for (int warp = 0; warp < kWarps; warp++) total += partial[warp][threadIdx.x];
        out[static_cast<size_t>(j) * matrix.rows + i] = total;
    }
    end(beside);
}

// c[16 x 8] += a[16 x 8] * b. TF32 holds a decoded weight exactly, and b as two parts.
__device__ __forceinline__ void add_tf32(float* c, const float (&a)[4], float b0, float b1) {
#if __CUDA_ARCH__ >= 800
    const auto high = [](float v) { return __uint_as_float(__float_as_uint(v) & 0xffffe000u); };
#pragma unroll
    for (int part = 0; part < 2; part++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, "
            "%9}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
              "r"(__float_as_uint(a[3])), "r"(__float_as_uint(part ? b0 - high(b0) : high(b0))),
              "r"(__float_as_uint(part ? b1 - high(b1) : high(b1))));
    }
#endif
}

// The same for many inputs, on tensor cores: a block has 16 rows and 16 inputs, and its warps split the
// slabs.
template <class D>
__global__ void __launch_bounds__(32 * kWarps)
    multiply_many(const Matrix matrix, const Rows x, float* out, const bool beside) {
    __shared__ float partial[kWarps][8][32];
    begin(beside);
    const int row = blockIdx.x * 16 + lane_id() / 4, input = blockIdx.y * 16 + lane_id() / 4;
    float sums[8] = {};
#pragma unroll 2
    for (int piece = 4 * warp_id() + lane_id() % 4; piece < piece_count(matrix.cols); piece += 4 * kWarps) {
        float w[2][2][8], v[2][2][8];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            read_piece<D, true>(matrix, min(row + 8 * i, matrix.rows - 1), piece, w[i]);
            const uint8_t* from =
                static_cast<uint8_t*>(x.data) + min(input + 8 * i, x.count - 1) * x.group_stride;
#pragma unroll
            for (int q = 0; q < 4; q++) {
                const float4 four = load<float4>(from + 4 * (piece_run<D>(piece, q / 2) + q % 2 * 4));
                memcpy(&v[i][q / 2][q % 2 * 4], &four, sizeof(four));
            }
        }
#pragma unroll
        for (int j = 0; j < 16; j++) {
            const int at = j / 2, i = j % 2;
            add_tf32(sums + 4 * i, {w[0][0][at], w[1][0][at], w[0][1][at], w[1][1][at]}, v[i][0][at],
                     v[i][1][at]);
        }
    }
#pragma unroll
    for (int i = 0; i < 8; i++) partial[warp_id()][i][lane_id()] = sums[i];
    __syncthreads();
    const int mine = warp_id(), i = row + mine % 4 / 2 * 8,
              j = blockIdx.y * 16 + mine / 4 * 8 + lane_id() % 4 * 2 + mine % 2;
    float total = 0;
    for (int warp = 0; warp < kWarps; warp++) total += partial[warp][mine][lane_id()];
    if (i < matrix.rows && j < x.count) out[static_cast<size_t>(j) * matrix.rows + i] = total;
    end(beside);
}

}  // namespace

void project(const Queue& queue, const Matrix& matrix, const Rows& x, float* out, bool beside) {
    with_decoder(matrix.type, [&](auto decoder) {
        using D = decltype(decoder);
        const auto launch = [&](auto kernel, int rows, int inputs) {
            queue.launch(kernel, dim3(ceil_div(matrix.rows, rows), ceil_div(x.count, inputs)), 32 * kWarps, 0,
                         matrix, x, out, beside);
        };
        if constexpr (D::kType != GGML_TYPE_F32 && !std::is_same_v<D, OtherType>) {
            if (x.count > (matrix.rows > 2048 ? 1 : 16) && queue.arch >= 80 && has_whole_pieces<D>(matrix))
                return launch(multiply_many<D>, 16, 16);
        }
        x.count == 1 ? launch(multiply<D, 4, 1>, 4, 1) : launch(multiply<D, 4, 4>, 4, 4);
    });
}

}  // namespace pydflash::cuda
