// The scores of neighbouring candidates, and the walk through them.
#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/launchers.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = 512;

// The columns that pass through shared memory at once.
__host__ __device__ constexpr int span_for(int k) {
    return k <= 16 ? 256 : 64;
}

__host__ __device__ constexpr int staged_floats(int k) {
    return 2 * k * (span_for(k) + 4);
}

// Writes one piece of a table's row to `to`, times `factors` if there are any. Columns from `cols` on become
// zeros; without a table, the others are ones. `to` holds the columns first..first + span, and others are
// dropped.
__device__ void stage_piece(const Matrix& table, int token, int cols, int piece, const float* factors,
                            int first, int span, float* to) {
    float w[2][8];
    int runs[2];
    with_decoder(table.type, [&](auto decoder) {
        using D = decltype(decoder);
        if (table.data) read_piece<D>(table.row(min(max(token, 0), table.rows - 1)), cols, piece, w);
        runs[0] = piece_run<D>(piece, 0), runs[1] = piece_run<D>(piece, 1);
    });
#pragma unroll
    for (int r = 0; r < 2; r++) {
        if (runs[r] < first || runs[r] >= first + span) continue;
        float scale[8], *u = w[r];
        if (factors) load_run(reinterpret_cast<const uint8_t*>(factors), GGML_TYPE_F32, runs[r], cols, scale);
#pragma unroll
        for (int i = 0; i < 8; i++) u[i] = (table.data ? u[i] : 1) * (factors ? scale[i] : 1);
        *reinterpret_cast<float4*>(to + runs[r] - first) = {u[0], u[1], u[2], u[3]};
        *reinterpret_cast<float4*>(to + runs[r] - first + 4) = {u[4], u[5], u[6], u[7]};
    }
}

// Fills scores[k * k] with the pair terms of a row. The codebook rows pass through `staged`.
__device__ __forceinline__ void score_pairs(const Lattice& args, int row, float* staged, float* scores) {
    const int k = args.k, rank = args.successor.cols;
    const int span = span_for(k), stride = span + 4;
    const int pieces = max(span, 128) / 16;  // Q6_K mixes the columns of two slabs
    const float* query = args.query ? args.query + static_cast<size_t>(row) * rank : nullptr;
    float* before = staged;
    float* after = staged + k * stride;
    for (int first = 0; first < rank; first += span) {
        for (int i = threadIdx.x; i < 2 * k * pieces; i += kThreads) {
            const int c = i / pieces % k, piece = first / 128 * 8 + i % pieces;
            const bool first_half = i < k * pieces;
            stage_piece(first_half ? args.predecessor : args.successor,
                        first_half ? args.previous_token(row, c) : args.ids[row * k + c], rank, piece,
                        first_half ? query : nullptr, first, span,
                        (first_half ? before : after) + c * stride);
        }
        __syncthreads();
        const int quads = ceil_div(min(span, rank - first), 4);
#pragma unroll 1
        for (int pair = threadIdx.x; pair < k * k; pair += kThreads) {
            const float4* a = reinterpret_cast<const float4*>(before + pair / k * stride);
            const float4* b = reinterpret_cast<const float4*>(after + pair % k * stride);
            float4 sum = {};
#pragma unroll 8
            for (int i = 0; i < quads; i++) {
                sum = {sum.x + a[i].x * b[i].x, sum.y + a[i].y * b[i].y, sum.z + a[i].z * b[i].z,
                       sum.w + a[i].w * b[i].w};
            }
            scores[pair] = (first ? scores[pair] : 0) + ((sum.x + sum.y) + (sum.z + sum.w));
            if (first + span >= rank) args.pairs[static_cast<size_t>(row) * k * k + pair] = scores[pair];
        }
        __syncthreads();
    }
}

// A block for each position of each lane. It notes the best candidate after each possible predecessor, and
// the lane's last block to finish follows those notes from the anchor.
__global__ void __launch_bounds__(kThreads)
    score_and_walk(const __grid_constant__ Lattice args, const WalkScratch scratch) {
    extern __shared__ __align__(128) float staged[];
    __shared__ uint8_t next[kMaxBlock * kMaxTopK], picks[kMaxBlock + 1];
    __shared__ float values[kMaxTopK];
    __shared__ int tokens[kMaxTopK];
    __shared__ bool last;
    const int row = blockIdx.x, k = args.k, n = args.positions, lane = row / n;
    float* scores = staged + staged_floats(k);
    take_turn();
    if (const int c = kThreads - 1 - threadIdx.x; c < k) {
        values[c] = args.values[row * k + c];
        tokens[c] = args.id_map(args.ids[row * k + c]);
    }
    const Draw draw = args.sampling.draw(row);
    score_pairs(args, row, staged, scores);
    if (!args.tokens) return;

    for (int p = warp_id(); p < k; p += kThreads / 32) {
        Key best = 0;
        for (int c = lane_id(); c < k; c += 32) {
            best = max(best, make_key(draw.rank(args.score(values[c], scores[p * k + c]), tokens[c]), c));
        }
        best = warp_max(best);
        if (lane_id() == 0) scratch.next[row * k + p] = key_id(best);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(reinterpret_cast<unsigned*>(scratch.finished) + lane, n - 1) == n - 1;
        __threadfence();
    }
    __syncthreads();
    if (!last) return;

    for (int i = threadIdx.x; i < n * k; i += kThreads) next[i] = __ldcg(scratch.next + lane * n * k + i);
    __syncthreads();
    if (threadIdx.x == 0) {
        picks[0] = 0;
        for (int i = 0; i < n; i++) picks[i + 1] = next[i * k + picks[i]];
    }
    __syncthreads();
    if (const int i = threadIdx.x; i < n) args.write_pick(lane * n + i, picks[i], picks[i + 1]);
}

}  // namespace

void lattice(const Queue& queue, const Lattice& args, WalkScratch scratch) {
    const size_t shared = (staged_floats(args.k) + args.k * args.k) * sizeof(float);
    queue.launch(score_and_walk, args.lanes * args.positions, kThreads, shared, args, scratch);
}

}  // namespace pydflash::cuda
