// Streams a matrix through shared memory for the tensor-core scans.
#pragma once

#include <bit>

#include "kernels/cuda/copy.cuh"
#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/fold.cuh"

namespace pydflash::cuda {

// A matrix as a scan fetches it. The copy engine needs rows that are a multiple of 16 bytes apart, so it
// takes every 2^phase_bits-th row at once.
struct Source {
    CUtensorMap map;
    Matrix matrix;
    int phase_bits;
};

// A warp's 16 rows of the matrix, a chunk of about kAimBytes a row at a time. Rows of most types do not start
// on 16 bytes, so each is copied from the boundary below it, and keeps that skew in shared memory.
template <class D, int kAimBytes>
struct Chunks {
    static constexpr int blocks(int n = 1) { return 2 * n * D::kBlockBytes <= kAimBytes ? blocks(2 * n) : n; }

    static constexpr int kSlabs = blocks() * D::kBlockSlabs;
    static constexpr int kBytes = blocks() * D::kBlockBytes;
    static constexpr int kCopies = ceil_div(kBytes + 16 - D::kAlign, 16);
    static constexpr int kStride = 16 * (kCopies | 1);  // an odd count spreads 8 rows over all banks

    static constexpr int kSkewMask = 16 - D::kAlign;

    // The copy engine writes to multiples of 128 bytes.
    __host__ __device__ static constexpr int phase_bytes(int bits) {
        return ((16 >> bits) * kStride + 127) & ~127;
    }
    static constexpr int kWarpBytes = 16 / D::kAlign * phase_bytes(std::countr_zero(16u / D::kAlign));

    __host__ __device__ static int count(const Matrix& matrix) {
        return ceil_div(matrix.cols, kSlab * kSlabs);
    }

    static bool readable(const Matrix& matrix) {
        return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && matrix.stride % D::kAlign == 0;
    }

    static Source source(const Queue& queue, const Matrix& matrix) {
        if (queue.arch < 90 || matrix.rows <= 16 || matrix.stride < kBytes) return {{}, matrix, 0};
        const int bits = 4 - std::countr_zero(matrix.stride | 16);
        const cuuint64_t stride = matrix.stride << bits, rows = matrix.rows >> bits;
        const cuuint32_t box[3] = {kStride / 4, 1, 16u >> bits};
        // Where chunks are an axis of their own, the padding lies outside the array, and is not read.
        return {D::kAlign == 16
                    ? tensor_map(matrix.data, {kBytes / 4, stride / kBytes, rows}, {kBytes, stride}, box)
                    : tensor_map(matrix.data, {stride / 4, 1, rows}, {stride, stride}, box),
                matrix, bits};
    }

    __device__ __forceinline__ static int place(const Source& source, int row) {
        const int bits = phase_bits(source);
        return (row & ((1 << bits) - 1)) * phase_bytes(bits) + (row >> bits) * kStride;
    }

    // The whole of a chunk that lies inside the matrix.
    __device__ __forceinline__ static void fetch(uint8_t* to, Arrival& arrival, const Source& source,
                                                 int first_row, int chunk) {
#if __CUDA_ARCH__ >= 900
        if (!elected()) return;
        const int bits = phase_bits(source);
        arrival.expect(16 * kStride);
        if constexpr (D::kAlign == 16) {
            arrival.copy(to, source.map, 0, chunk, first_row);
        } else {
#pragma unroll 1
            for (unsigned phase = 0, at = chunk * kBytes; phase < 1u << bits;
                 phase++, at += source.matrix.stride) {
                arrival.copy(to + phase * phase_bytes(bits), source.map, at / 16 * 4, 0, first_row >> bits);
            }
        }
#else
#pragma unroll
        for (int round = 0; round < ceil_div(16 * kCopies, 32); round++) {
            if (32 * round + 32 <= 16 * kCopies || lane_id() < 16)
                copy(to, source, first_row, chunk, 32 * round + lane_id(), false);
        }
#endif
    }

    // What lies past the end of a row, or of the matrix, becomes zeros, which decode to zeros.
    __device__ __forceinline__ static void fetch_edge(uint8_t* to, Arrival& arrival, const Source& source,
                                                      int first_row, int chunk) {
        if (lane_id() == 0) arrival.expect(0);
#pragma unroll 1
        for (int i = lane_id(); i < 16 * kCopies && first_row < source.matrix.rows; i += 32)
            copy(to, source, first_row, chunk, i, true);
    }

    // Where this thread's two rows start. They have the same skew.
    struct Mine {
        const uint8_t *upper, *lower;
    };

    // A slab as the A operands of four 16 x 16 products.
    __device__ __forceinline__ static void decode(Mine rows, int slab, uint32_t (&a)[4][4]) {
        Pairs upper, lower;
        D::decode(rows.upper, slab, lane_id() % 4, upper);
        D::decode(rows.lower, slab, lane_id() % 4, lower);
#pragma unroll
        for (int i = 0; i < 16; i++) a[i / 4][i % 4] = i % 2 ? lower[i / 2] : upper[i / 2];
    }

    __device__ __forceinline__ static void copy(uint8_t* to, const Source& source, int first_row, int chunk,
                                                unsigned i, bool at_edge) {
        const unsigned stride = source.matrix.stride, row = i / kCopies, column = 16 * (i % kCopies);
        const unsigned offset = (row * stride + column + chunk * kBytes) & (D::kAlign < 16 ? ~15u : ~0u);
        const int left =
            first_row + row < source.matrix.rows ? static_cast<int>((row + 1) * stride - offset) : 0;
        const int bytes = at_edge ? max(0, min(16, left)) : 16;
        const uint8_t* from = source.matrix.row(first_row) + (bytes ? offset : 0);
        to += place(source, row) + column;
        at_edge&& from + 16 > source.matrix.row(source.matrix.rows) ? copy_now(to, from, bytes)
                                                                    : copy_async(to, from, bytes);
    }

    __device__ __forceinline__ static int phase_bits(const Source& source) {
#if __CUDA_ARCH__ >= 900
        if (D::kAlign < 16) return source.phase_bits;
#endif
        return 0;
    }
};

// The matrix is dealt out 16 rows at a time, to each block in turn. So all blocks end together, and a stretch
// of likely tokens is spread over all their lists. A block's tile is one such hand for each of its warps.
template <int kWarps>
struct Deal {
    int tiles;
    bool backwards;

    __device__ Deal(const Matrix& matrix, const Pass& pass)
        : tiles(ceil_div(matrix.rows, 16 * kWarps * gridDim.x)), backwards(pass.args.backwards) {}

    __device__ int first_row(int tile, int warp) const {
        return (((backwards ? tiles - 1 - tile : tile) * kWarps + warp) * gridDim.x + blockIdx.x) * 16;
    }

    __device__ TileTokens tokens(int tile) const {
        return {first_row(tile, 0), 16 * static_cast<int>(gridDim.x), tile == 0};
    }
};

// One warp's ring of stages, which runs ahead through its rows. Warps do not wait for each other here.
template <class C, int kWarps>
class Feed {
public:
    __host__ __device__ static constexpr int bytes(int stages) {
        return kWarps * (stages * C::kWarpBytes + kMaxStages * sizeof(Arrival));  // a multiple of 128
    }

    // Weights do not depend on the kernel before, so this starts to fetch at once.
    __device__ __forceinline__ Feed(const Source& source, const Deal<kWarps>& deal, uint8_t* shared,
                                    int stages)
        : source_(source),
          stages_(stages),
          chunks_(C::count(source.matrix)),
          whole_chunks_(source.matrix.stride / C::kBytes) {
        const int warp = __shfl_sync(kAllLanes, warp_id(), 0);  // tells the compiler that all lanes agree
        ring_ = shared + warp * stages * C::kWarpBytes;
        arrivals_ = reinterpret_cast<Arrival*>(shared + kWarps * stages * C::kWarpBytes) + warp * kMaxStages;
        row_ = deal.first_row(0, warp);
        row_step_ = deal.first_row(1, warp) - row_;
        left_ = deal.tiles * chunks_;
#pragma unroll 1
        for (int i = 0; i < stages && lane_id() == 0; i++) arrivals_[i].init(1);
        __syncwarp();
#pragma unroll 1
        for (int i = 0; i < stages; i++) refill();
        lap_ = 0;
    }

    __device__ int stage() const { return stage_; }
    __device__ int lap() const { return lap_; }

    __device__ __forceinline__ typename C::Mine wait(int chunk) const {
        if (edges_ || !kHopper) wait_for_copies(stages_ - 1);
        arrivals_[stage_].wait(lap_);
        __syncwarp();
        const int row = lane_id() / 4;
        const int skew = (row * static_cast<int>(source_.matrix.stride) + chunk * C::kBytes) & C::kSkewMask;
        const uint8_t* upper = ring_ + stage_ * C::kWarpBytes + C::place(source_, row) + skew;
        return {upper, upper + (8 >> C::phase_bits(source_)) * (C::kStride / 16) * 16};
    }

    // Gives the stage that has been read to the next chunk, and moves on.
    __device__ __forceinline__ void refill() {
        uint8_t* to = ring_ + stage_ * C::kWarpBytes;
        __syncwarp();
        if (left_ > 0 && row_ + 16 < source_.matrix.rows && chunk_ < whole_chunks_) [[likely]] {
            C::fetch(to, arrivals_[stage_], source_, row_, chunk_);
        } else if (left_ > 0) {
            C::fetch_edge(to, arrivals_[stage_], source_, row_, chunk_);
            edges_ = true;
        }
        commit_copies();
        left_--;
        if (++chunk_ == chunks_) chunk_ = 0, row_ += row_step_;
        if (++stage_ == stages_) stage_ = 0, lap_ ^= 1;
    }

private:
    const Source& source_;
    const int stages_, chunks_, whole_chunks_;
    uint8_t* ring_;
    Arrival* arrivals_;
    int row_, row_step_, left_, chunk_ = 0;  // of the next fetch
    int stage_ = 0, lap_ = 0;
    bool edges_ = false;
};

// The operand's ring of slots, which all of a block's warps read. The last to be done with a slot refills it.
template <int kBytes, int kWarps>
class OperandFeed {
public:
    __host__ __device__ static constexpr int bytes(int slots) { return slots * kBytes + 128; }

    // `pieces` slots' worth make one pass over the operand. The block must meet before the first wait().
    __device__ __forceinline__ OperandFeed(const Pass& pass, uint8_t* shared, int slots, int pieces,
                                           int tiles)
        : operand_(reinterpret_cast<const uint8_t*>(pass.operand)),
          shared_(shared),
          pieces_(pieces),
          left_(pieces * tiles) {
#pragma unroll 1
        for (int slot = 0; slot < slots && threadIdx.x == 0; slot++) {
            state().readers[slot] = 0;
            state().arrivals[slot].init(1);
            state().departures[slot].init(kWarps);
        }
        __syncwarp();
#pragma unroll 1
        for (int slot = 0; slot < slots; slot++) fetch(slot, threadIdx.x == 0);
        commit_copies();
        if (!kHopper) wait_for_copies(0);
    }

    // Without a copy engine, the weights' wait has covered this thread's share too.
    __device__ __forceinline__ const uint8_t* wait(int slot, int lap) const {
        kHopper ? state().arrivals[slot].wait(lap) : __syncthreads();
        return shared_ + 128 + slot * kBytes;
    }

    // The count only picks who refills, so that nobody waits. The barrier orders the others' reads before
    // that.
    __device__ __forceinline__ void refill(int slot, int lap) {
        kHopper ? __syncwarp() : __syncthreads();
        bool last = false;
        if (kHopper && lane_id() == 0) {
            state().departures[slot].arrive();
            last = atomicInc(&state().readers[slot], kWarps - 1) == kWarps - 1;
            if (last) state().departures[slot].wait(lap);
        }
        fetch(slot, last);
    }

private:
    struct State {
        Arrival arrivals[kMaxStages], departures[kMaxStages];
        unsigned readers[kMaxStages];
    };

    __device__ State& state() const { return *reinterpret_cast<State*>(shared_); }

    __device__ __forceinline__ void fetch(int slot, bool my_turn) {
        uint8_t* to = shared_ + 128 + slot * kBytes;
        const uint8_t* from = operand_ + piece_ * kBytes;
#if __CUDA_ARCH__ >= 900
        if (my_turn && left_ > 0) {
            state().arrivals[slot].expect(kBytes);
            state().arrivals[slot].copy(to, from, kBytes);
        }
#else
        for (int i = 16 * threadIdx.x; i < kBytes && left_ > 0; i += 16 * 32 * kWarps)
            copy_async(to + i, from + i, 16);
#endif
        left_--;
        if (++piece_ == pieces_) piece_ = 0;
    }

    const uint8_t* operand_;
    uint8_t* shared_;
    const int pieces_;
    int left_, piece_ = 0;
};

}  // namespace pydflash::cuda
