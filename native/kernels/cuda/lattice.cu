// The scores of neighbouring candidates, and the walk through them.
#include "kernels/cuda/dot.cuh"
#include "kernels/cuda/launchers.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = 512;

// The columns that pass through shared memory at once.
__host__ __device__ constexpr int span_for(int k) {
    return k <= 16 ? 256 : 64;
}

// The rows there are the k predecessors, the k successors and the query.
__host__ __device__ constexpr int staged_floats(int k) {
    return (2 * k + 1) * span_for(k);
}

// Neighbouring threads have columns 16 apart, so those are put side by side, four at a time.
__device__ __forceinline__ int staged_place(unsigned column, unsigned span) {
    return column / 4 % 4 * (span / 4) + column / 16 * 4 + column % 4;
}

// Writes one piece of a table's row to `to`. Columns past its end become zeros. Without a table, all are
// ones. `to` holds the columns first..first + span, and others are dropped.
template <bool kAnyType>
__device__ __forceinline__ void stage_piece(const Matrix& table, int token, int piece, int first, int span,
                                            float* to) {
    float w[2][8] = {{1, 1, 1, 1, 1, 1, 1, 1}, {1, 1, 1, 1, 1, 1, 1, 1}};
    int runs[2];
    with_decoder<kAnyType>(table.type, [&](auto decoder) {
        using D = decltype(decoder);
        if (table.data) read_piece<D>(table, min(max(token, 0), table.rows - 1), piece, w);
        runs[0] = piece_run<D>(piece, 0), runs[1] = piece_run<D>(piece, 1);
    });
#pragma unroll
    for (int r = 0; r < 2; r++) {
        if (runs[r] < first || runs[r] >= first + span) continue;
        float4* out = reinterpret_cast<float4*>(to + staged_place(runs[r] - first, span));
        out[0] = {w[r][0], w[r][1], w[r][2], w[r][3]};
        out[span / 16] = {w[r][4], w[r][5], w[r][6], w[r][7]};
    }
}

// The warp's total for predecessor p + lane / 4 % 4 and successor c + lane % 4. Its lanes split the columns.
__device__ __forceinline__ float score_square(const float* staged, int k, int p, int c) {
    const int span = span_for(k);
    float sums[16] = {};
#pragma unroll 1
    for (int column = 4 * lane_id(); column < span; column += 128) {
        const auto read = [&](int row) {
            return *reinterpret_cast<const float4*>(staged + row * span + column);
        };
        const float4 q = read(2 * k);
        float4 after[4];
#pragma unroll
        for (int j = 0; j < 4; j++) after[j] = read(k + min(c + j, k - 1));
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float4 a = read(min(p + i, k - 1));
            a = {a.x * q.x, a.y * q.y, a.z * q.z, a.w * q.w};
#pragma unroll
            for (int j = 0; j < 4; j++) {
                const float4 b = after[j];
                float& sum = sums[4 * i + j];
                sum = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
            }
        }
    }
    return warp_totals(sums);
}

// Fills scores[k * k] with the pair terms of a row. The codebook rows pass through `staged`.
template <bool kAnyType>
__device__ __forceinline__ void score_pairs(const Lattice& args, int row, float* staged, float* scores) {
    const int k = args.k, rank = args.successor.cols, span = span_for(k), squares = ceil_div(k, 4);
    const int piece_bits = span > 128 ? 4 : 3;  // at least two slabs, whose columns Q6_K mixes
#pragma unroll 1
    for (int first = 0; first < rank; first += span) {
        const int column = first + threadIdx.x;
        const bool has_factor = args.query && threadIdx.x < span && column < rank;
        const float factor = has_factor ? args.query[static_cast<size_t>(row) * rank + column] : 1;
#pragma unroll 1
        for (int i = threadIdx.x; i < 2 * k << piece_bits; i += kThreads) {
            const int c = i >> piece_bits, piece = first / 128 * 8 + i - (c << piece_bits);
            stage_piece<kAnyType>(c < k ? args.predecessor : args.successor,
                                  c < k ? args.previous_token(row, c) : args.ids[row * k + c - k], piece,
                                  first, span, staged + c * span);
        }
        if (threadIdx.x < span) staged[2 * k * span + staged_place(threadIdx.x, span)] = factor;
        __syncthreads();
#pragma unroll 1
        for (int square = warp_id(); square < squares * squares; square += kThreads / 32) {
            int p = square / squares * 4, c = square % squares * 4;
            float sum = score_square(staged, k, p, c);
            p += lane_id() / 4, c += lane_id() % 4;
            if (lane_id() >= 16 || p >= k || c >= k) continue;
            if (first) sum += scores[p * k + c];
            scores[p * k + c] = sum;
            if (first + span >= rank) args.pairs[(static_cast<size_t>(row) * k + p) * k + c] = sum;
        }
        __syncthreads();
    }
}

// Counts this block among the `blocks` that share a counter, and tells whether it is the last. That one sees
// what the others have written.
__device__ __forceinline__ bool is_last(unsigned* counter, int blocks) {
    unsigned before = 0;
    __syncthreads();
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(counter), "r"(blocks - 1)
                     : "memory");
    return __syncthreads_or(threadIdx.x == 0 && before == blocks - 1);
}

// Follows a lane's notes from its anchor. A thread goes as far as its own position.
__device__ __forceinline__ void walk(const Lattice& args, int lane, const uint8_t* notes) {
    __shared__ uint8_t next[kMaxBlock * kMaxTopK];
    const int k = args.k, n = args.positions, position = threadIdx.x;
    if (position < n) prefetch(args.ids + (lane * n + position) * k);
#pragma unroll 1
    for (int i = threadIdx.x; i < n * k; i += kThreads) next[i] = __ldcg(notes + i);
    __syncthreads();
    if (position >= n) return;
    int before = 0;
#pragma unroll 1
    for (int i = 0; i < position; i++) before = next[i * k + before];
    args.write_pick(lane * n + position, before, next[position * k + before]);
}

// A block for each position of each lane. It notes the best candidate after each possible predecessor, and
// the lane's last block to finish walks.
template <bool kAnyType>
__global__ void __launch_bounds__(kThreads, 2)
    score_and_walk(const __grid_constant__ Lattice args, const WalkScratch scratch) {
    extern __shared__ __align__(128) float staged[];
    const int row = blockIdx.x, k = args.k, n = args.positions, lane = row / n;
    float* scores = staged + staged_floats(k);
    pdl_wait_and_trigger();
    const float values[2] = {args.values[row * k + min(lane_id(), k - 1)],
                             args.values[row * k + min(lane_id() + 32, k - 1)]};
    const Draw draw = args.sampling.draw(row);
    score_pairs<kAnyType>(args, row, staged, scores);
    if (!args.tokens) return;

#pragma unroll 1
    for (int p = warp_id(); p < k; p += kThreads / 32) {
        Key best = 0;
#pragma unroll 1
        for (int c = lane_id(); c < k; c += 32) {
            float rank = args.score(c < 32 ? values[0] : values[1], scores[p * k + c]);
            if (draw.temperature > 0) rank = draw.rank(rank, args.id_map(args.ids[row * k + c]));
            best = max(best, make_key(rank, c));
        }
        best = warp_max(best);
        if (lane_id() == 0) scratch.notes[row * k + p] = key_id(best);
    }
    if (is_last(scratch.finished + lane, n)) walk(args, lane, scratch.notes + lane * n * k);
}

}  // namespace

void lattice(const Queue& queue, const Lattice& args, WalkScratch scratch) {
    const size_t shared = (staged_floats(args.k) + args.k * args.k) * sizeof(float);
    const bool common = has_own_kernels(args.predecessor.type) && has_own_kernels(args.successor.type);
    queue.launch(common ? score_and_walk<false> : score_and_walk<true>, args.sequences * args.positions,
                 kThreads, shared, args, scratch);
}

}  // namespace pydflash::cuda
