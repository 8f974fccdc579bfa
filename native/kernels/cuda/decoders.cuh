// How the heads' kernels read weights, with tensor cores and without.
#pragma once

#include "kernels/any_type.h"
#include "kernels/cuda/quants/all.cuh"

namespace pydflash::cuda {

// The types that heads commonly have. All others share one kernel of each kind, which keeps the build short.
__host__ __device__ constexpr bool has_own_kernels(ggml_type type) {
    return type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_BF16 ||
           type == GGML_TYPE_Q8_0 || type == GGML_TYPE_Q6_K || type == GGML_TYPE_Q5_K ||
           type == GGML_TYPE_Q4_K || type == GGML_TYPE_Q4_0 || type == kScreenType;
}

// Stands for every type that has no kernels of its own. Only read_piece takes it.
struct OtherType : Contiguous {
    static constexpr ggml_type kType = GGML_TYPE_I8;  // which no weights have
};

// Calls f with the decoder of a weight type. Without kAnyType, the type must have kernels of its own.
#pragma nv_exec_check_disable
template <bool kAnyType = true, class F>
__host__ __device__ __forceinline__ void with_decoder(ggml_type type, F&& f) {
    if constexpr (kAnyType) {
        if (!has_own_kernels(type)) return f(OtherType{});
    }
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

// Calls f if the type has tensor-core scans of its own. Float32 has none, and the screen has.
template <class F>
void with_own_scan_decoder(ggml_type type, F&& f) {
    if (type == kScreenType) return f(Screen{});
    with_decoder<false>(type, [&](auto decoder) {
        if constexpr (decltype(decoder)::kType != GGML_TYPE_F32) f(decoder);
    });
}

// A piece is one thread's share of a slab. This is how kernels without tensor cores read any type.
__host__ __device__ constexpr int piece_count(int cols) {
    return ceil_div(cols, kSlab) * 4;
}

template <class D>
__host__ __device__ constexpr int piece_run(int piece, int r) {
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

// A run of a type without kernels of its own. Only 8-bit floats can end within a run.
[[maybe_unused]] static __device__ __noinline__ void read_other_run(ggml_type type, const uint8_t* row,
                                                                    int first, int cols, float* out) {
    if (first + 8 <= cols) return decode_eight(type, row, first, out);
    for (int i = 0; i < 8; i++) out[i] = first + i < cols ? any_type::e4m3_from_bits(row[first + i]) : 0;
}

// out[r] is the 8 weights from column piece_run(piece, r) on, with zeros past the row's end.
template <class D, bool kWhole = false>
__device__ __forceinline__ void read_piece(const Matrix& matrix, int64_t index, int piece,
                                           float (&out)[2][8]) {
    const uint8_t* row = matrix.row(index);
    const int cols = matrix.cols;
    if constexpr (std::is_same_v<D, OtherType>) {
        for (int r = 0; r < 2; r++) read_other_run(matrix.type, row, piece_run<D>(piece, r), cols, out[r]);
    } else if constexpr (kIsDense<D>) {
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
template <bool kAnyType>
__device__ inline void gather_row(const Gather& args, int row) {
    const int64_t id = args.id(row);
    const bool inside = id >= 0 && id < args.table.rows;
    float* to = reinterpret_cast<float*>(args.out.row(row));
    with_decoder<kAnyType>(args.table.type, [&](auto decoder) {
        using D = decltype(decoder);
        for (int piece = threadIdx.x; piece < piece_count(args.table.cols); piece += blockDim.x) {
            float w[2][8] = {};
            if (inside) read_piece<D>(args.table, id, piece, w);
#pragma unroll
            for (int i = 0; i < 16; i++) {
                const int col = piece_run<D>(piece, i / 8) + i % 8;
                if (col < args.table.cols) to[col] = w[i / 8][i % 8];
            }
        }
    });
}

}  // namespace pydflash::cuda
