// How the heads' kernels read weights, with tensor cores and without.
#pragma once

#include "kernels/cuda/quants/all.cuh"

namespace pydflash::cuda {

// Calls f with the decoder of a type for which cuda_reads() holds.
#pragma nv_exec_check_disable
template <class F>
__host__ __device__ __forceinline__ void with_decoder(ggml_type type, F&& f) {
    switch (type) {
        case GGML_TYPE_F16: return f(Dense<GGML_TYPE_F16>{});
        case GGML_TYPE_BF16: return f(Dense<GGML_TYPE_BF16>{});
        case GGML_TYPE_Q8_0: return f(Q8_0{});
        case GGML_TYPE_Q6_K: return f(ScanQ6_K{});
        case GGML_TYPE_Q5_K: return f(ScanQ5_K{});
        case GGML_TYPE_Q4_K: return f(ScanQ4_K{});
        case GGML_TYPE_Q4_0: return f(Q4_0{});
        default: return f(Float32{});
    }
}

// The same for the types that tensor cores take: not float32, but the screen.
template <class F>
void with_tensor_decoder(ggml_type type, F&& f) {
    if (type == kScreenType) return f(Screen{});
    with_decoder(type, [&](auto decoder) {
        if constexpr (decltype(decoder)::kType != GGML_TYPE_F32) f(decoder);
    });
}

// A piece is one thread's share of a slab. This is how kernels without tensor cores read any type.
__host__ __device__ constexpr int piece_count(int cols) {
    return ceil_div(cols, kSlab) * 4;
}

template <class D>
__device__ __forceinline__ int piece_run(int piece, int r) {
    const int slab = piece / 4, inner = slab % D::kBlockSlabs;
    return kSlab * (slab - inner) + D::run(inner, piece % 4, r);
}

// Whether every piece can be read unchecked. A check is a branch, and the loads after a branch start only
// when those before it have come.
template <class D>
__host__ __device__ bool has_whole_pieces(const Matrix& matrix) {
    return matrix.cols % kSlab == 0 &&
           (!kIsDense<D> || (reinterpret_cast<uintptr_t>(matrix.data) | matrix.stride) % 16 == 0);
}

// out[r] is the 8 weights from column piece_run(piece, r) on, with zeros past the row's end.
template <class D, bool kWhole = false>
__device__ __forceinline__ void read_piece(const uint8_t* row, int cols, int piece, float (&out)[2][8]) {
    if constexpr (kIsDense<D>) {
        float both[16];
        kWhole ? load_whole_run<16>(row, D::kType, 16 * piece, both)
               : load_run<16>(row, D::kType, 16 * piece, cols, both);
        memcpy(out, both, sizeof(both));
    } else {
        Pairs w = {};
        if (kWhole || piece_run<D>(piece, 0) < cols) decode_slab<D>(row, piece / 4, piece % 4, w);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float2 pair = __half22float2(bits_as<half2>(w[i]));
            out[i / 4][place_in_run<D>(2 * (i % 4))] = pair.x;
            out[i / 4][place_in_run<D>(2 * (i % 4) + 1)] = pair.y;
        }
    }
}

// One row of a Gather, by a whole block.
__device__ inline void gather_row(const Gather& args, int row) {
    const int64_t id = args.id(row);
    const bool inside = id >= 0 && id < args.table.rows;
    float* to = reinterpret_cast<float*>(args.out.row(row));
    with_decoder(args.table.type, [&](auto decoder) {
        using D = decltype(decoder);
        for (int piece = threadIdx.x; piece < piece_count(args.table.cols); piece += blockDim.x) {
            float w[2][8] = {};
            if (inside) read_piece<D>(args.table.row(id), args.table.cols, piece, w);
#pragma unroll
            for (int i = 0; i < 16; i++) {
                const int col = piece_run<D>(piece, i / 8) + i % 8;
                if (col < args.table.cols) to[col] = w[i / 8][i % 8];
            }
        }
    });
}

}  // namespace pydflash::cuda
