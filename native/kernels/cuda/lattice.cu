// The scores of neighbouring candidates, and the walk through them.
#include "kernels/cuda/decoders.cuh"
#include "kernels/cuda/launchers.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = 512;

// The columns that pass through shared memory at once. No decoder mixes columns across a multiple of 128.
__host__ __device__ constexpr int span_for(int k) {
    return k <= 16 ? 256 : 128;
}

// Writes one piece of a table's row to `to`, which stands for column 0, times `factors` if there are any.
// Columns from `cols` on become zeros; without a table, the others are ones.
__device__ void stage_piece(const Matrix& table, int token, int cols, int piece, const float* factors, float* to) {
    with_decoder(table.type, [&](auto decoder) {
        using D = decltype(decoder);
        float w[2][8], scale[2][8];
        if (table.data) read_piece<D>(table.row(min(max(token, 0), table.rows - 1)), cols, piece, w);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const int first = piece_run<D>(piece, r);
            if (factors) load_run(reinterpret_cast<const uint8_t*>(factors), GGML_TYPE_F32, first, cols, scale[r]);
            float* u = w[r];
#pragma unroll
            for (int i = 0; i < 8; i++) u[i] = (table.data ? u[i] : 1) * (factors ? scale[r][i] : 1);
            *reinterpret_cast<float4*>(to + first) = {u[0], u[1], u[2], u[3]};
            *reinterpret_cast<float4*>(to + first + 4) = {u[4], u[5], u[6], u[7]};
        }
    });
}

// Fills scores[k * k] with the pair terms of a row. `scores` is also the space that the codebook rows pass through.
__device__ void score_pairs(const Lattice& args, int row, float* scores) {
    constexpr int kEach = kMaxTopK * kMaxTopK / kThreads;
    const int k = args.k, rank = args.successor.cols;
    const int span = span_for(k), stride = span + 4, pieces = span / 16;
    const float* query = args.query ? args.query + static_cast<size_t>(row) * rank : nullptr;
    float* before = scores;
    float* after = scores + k * stride;
    float sums[kEach] = {};
    for (int first = 0; first < rank; first += span) {
        for (int i = threadIdx.x; i < 2 * k * pieces; i += kThreads) {
            const int c = i / pieces % k, piece = first / 16 + i % pieces;
            if (i < k * pieces) {
                stage_piece(args.predecessor, args.previous_token(row, c), rank, piece, query,
                            before + c * stride - first);
            } else {
                stage_piece(args.successor, args.ids[row * k + c], rank, piece, nullptr, after + c * stride - first);
            }
        }
        __syncthreads();
#pragma unroll
        for (int j = 0; j < kEach; j++) {
            const int pair = j * kThreads + threadIdx.x;
            if (pair >= k * k) break;
            const float4* a = reinterpret_cast<const float4*>(before + pair / k * stride);
            const float4* b = reinterpret_cast<const float4*>(after + pair % k * stride);
#pragma unroll 8
            for (int i = 0; i < ceil_div(min(span, rank - first), 4); i++) {
                sums[j] += a[i].x * b[i].x + a[i].y * b[i].y + a[i].z * b[i].z + a[i].w * b[i].w;
            }
        }
        __syncthreads();
    }
#pragma unroll
    for (int j = 0; j < kEach; j++) {
        const int pair = j * kThreads + threadIdx.x;
        if (pair < k * k) args.pairs[static_cast<size_t>(row) * k * k + pair] = scores[pair] = sums[j];
    }
    __syncthreads();
}

// A block for each position of each lane. It notes the best candidate after each possible predecessor, and the
// lane's last block to finish follows those notes from the anchor.
__global__ void __launch_bounds__(kThreads)
    score_and_walk(const __grid_constant__ Lattice args, const WalkScratch scratch) {
    extern __shared__ __align__(128) float scores[];
    __shared__ uint8_t next[kMaxBlock * kMaxTopK], picks[kMaxBlock + 1];
    __shared__ bool last;
    take_turn();
    const int row = blockIdx.x, k = args.k, n = args.positions, lane = row / n;
    score_pairs(args, row, scores);
    if (!args.tokens) return;

    const Draw draw = args.sampling.draw(row);
    for (int p = warp_id(); p < k; p += kThreads / 32) {
        Key best = 0;
        for (int c = lane_id(); c < k; c += 32) {
            const float score = args.score(row, c, scores[p * k + c]);
            best = max(best, make_key(draw.rank(score, args.id_map(args.ids[row * k + c])), c));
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
    const size_t shared = 2 * args.k * (span_for(args.k) + 4) * sizeof(float);
    queue.launch(score_and_walk, args.lanes * args.positions, kThreads, shared, args, scratch);
}

}  // namespace pydflash::cuda
