// The end of every scan: logits become entries of a short sorted list, and are never written out.
#pragma once

#include "kernels/cuda/launchers.cuh"

namespace pydflash::cuda {

// The best k keys so far, in one warp's registers: lane i holds ranks i and i + 32.
class WarpList {
public:
    __device__ explicit WarpList(int k) : k_(k) {}

    __device__ void load(const Key* from) {
        if (lane_id() < k_) low_ = from[lane_id()];
        if (lane_id() + 32 < k_) high_ = from[lane_id() + 32];
    }

    __device__ void store(Key* to) const {
        if (lane_id() < k_) to[lane_id()] = low_;
        if (lane_id() + 32 < k_) to[lane_id() + 32] = high_;
    }

    // Each lane's best goes in first. That lifts the bar at once, so that few of the others pass it.
    template <int N>
    __device__ void offer(Key (&keys)[N]) {
        while (true) {
            Key best = 0;
#pragma unroll
            for (int i = 0; i < N; i++) best = max(best, keys[i]);
            const Key bar = __shfl_sync(kAllLanes, k_ > 32 ? high_ : low_, k_ - 1);
            unsigned passing = __ballot_sync(kAllLanes, best > bar);
            if (!passing) return;
            if (k_ == 1) return insert(warp_max(best));
            for (; passing; passing &= passing - 1) insert(__shfl_sync(kAllLanes, best, __ffs(passing) - 1));
#pragma unroll
            for (int i = 0; i < N; i++) keys[i] = keys[i] == best ? 0 : keys[i];
        }
    }

private:
    __device__ void insert(Key key) {
        if (k_ > 32) {
            const Key above = __shfl_sync(kAllLanes, lane_id() == 31 ? low_ : high_, lane_id() + 31);
            high_ = max(high_, min(key, above));
        }
        const Key above = __shfl_up_sync(kAllLanes, low_, 1);
        low_ = max(low_, lane_id() ? min(key, above) : key);
    }

    int k_;
    Key low_ = 0, high_ = 0;
};

// Takes in N raw logits from each lane; a lane's are for tokens first, first + 1, ...
template <int N>
__device__ __forceinline__ void fold(const Pass& pass, int row, float (&logits)[N], int first, WarpList& list,
                                     ExpSum& sum) {
    const TopK& args = pass.args;
    const int valid = args.vocab - first;
    Key keys[N];
#pragma unroll
    for (int i = 0; i < N; i++) {
        logits[i] *= args.transform.multiplier;
        keys[i] = i < valid ? make_key(logits[i], first + i) : 0;
    }
    if (args.transform.cap > 0 && (args.log_sums || args.cache.data || args.sampling.temperatures)) {
#pragma unroll
        for (int i = 0; i < N; i++) logits[i] = args.transform.capped(logits[i]);
    }
    if (args.cache.data && pass.info[row].slot >= 0) {
        uint8_t* cached = args.cache.row(pass.info[row].slot);
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (i < valid) store_float(cached, args.cache.type, first + i, logits[i]);
        }
    }
    if (args.sampling.temperatures) {
        const Draw draw = pass.info[row].draw;
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (i < valid) keys[i] = make_key(draw.rank(logits[i], args.id_map(first + i)), first + i);
        }
    }
    if (args.log_sums) {
        const float inverse = 1 / args.temperature;
        ExpSum mine;
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (i < valid) mine.max = fmaxf(mine.max, bounded(logits[i] * inverse));
        }
#pragma unroll
        for (int i = 0; i < N; i++) mine.sum += i < valid ? __expf(bounded(logits[i] * inverse) - mine.max) : 0;
        sum.add(warp_sum(mine));
    }
    if (pass.k) list.offer(keys);
}

// A block's lists and sums, kept in shared memory while it works through tiles of kTokens tokens. A tile's
// products pass through shared memory kBatch rows at a time, and a warp folds each row.
template <int kTokens, int kBatch>
class BlockLists {
public:
    static constexpr int kStride = kTokens + 4;  // a fragment's 32 values land in 32 banks

    __host__ __device__ static constexpr int bytes(int width, int k) {
        return kBatch * kStride * sizeof(float) + width * (sizeof(State) + k * sizeof(Key));
    }

    __device__ BlockLists(const Pass& pass, uint8_t* shared)
        : pass_(pass),
          tile_(reinterpret_cast<float*>(shared)),
          states_(reinterpret_cast<State*>(tile_ + kBatch * kStride)),
          lists_(reinterpret_cast<Key*>(states_ + pass.width)) {
        for (int row = threadIdx.x; row < pass.count; row += blockDim.x) {
            states_[row] = {pass.info[row].scale, pass.info[row].bias, {}};
        }
        for (int i = threadIdx.x; i < pass.count * pass.k; i += blockDim.x) lists_[i] = 0;
    }

    __device__ float& product(int row_in_batch, int token) { return tile_[row_in_batch * kStride + token]; }

    // Folds the batch whose products the block has just written.
    __device__ __forceinline__ void fold_batch(int first_row, int first_token) {
        constexpr int kEach = kTokens / 32;
        const int first = first_token + lane_id() * kEach;
        const Rows& base = pass_.args.base;
        __syncthreads();
#pragma unroll 1
        for (int row = first_row + warp_id(); row < min(first_row + kBatch, pass_.count); row += blockDim.x / 32) {
            State state = states_[row];
            float logits[kEach];
#pragma unroll
            for (int i = 0; i < kEach; i++) {
                logits[i] = product(row - first_row, lane_id() * kEach + i) * state.scale + state.bias;
            }
            if (base.data) {
                const uint8_t* added = base.row(pass_.first + row);
#pragma unroll
                for (int i = 0; i < kEach; i++) {
                    logits[i] += load_float(added, base.type, min(first + i, pass_.args.vocab - 1));
                }
            }
            WarpList list(pass_.k);
            list.load(lists_ + row * pass_.k);
            fold(pass_, row, logits, first, list, state.sum);
            list.store(lists_ + row * pass_.k);
            __syncwarp();
            if (lane_id() == 0) states_[row].sum = state.sum;
        }
        __syncthreads();
    }

    // Folds a tile that tensor cores made: each warp has 16 tokens, in fragments of 8 rows.
    template <int kFragments>
    __device__ __forceinline__ void fold_fragments(const float (&products)[4 * kFragments], int first_token) {
        const int token = 16 * warp_id() + lane_id() / 4, row = 2 * (lane_id() % 4);
#pragma unroll 1
        for (int batch = 0; batch * kBatch < pass_.count; batch++) {
#pragma unroll
            for (int i = 0; i < 4 * kFragments; i++) {
                if (i / 4 * 8 / kBatch != batch) continue;
                product(i / 4 * 8 % kBatch + row + i % 2, token + i % 4 / 2 * 8) = products[i];
            }
            fold_batch(batch * kBatch, first_token);
        }
    }

    __device__ void publish(int part) const {
        for (int i = threadIdx.x; i < pass_.count * pass_.k; i += blockDim.x) {
            pass_.lists[(i / pass_.k * pass_.parts + part) * pass_.k + i % pass_.k] = lists_[i];
        }
        for (int row = threadIdx.x; row < pass_.count; row += blockDim.x) {
            pass_.sums[row * pass_.parts + part] = states_[row].sum;
        }
    }

private:
    struct State {
        float scale, bias;
        ExpSum sum;
    };

    const Pass& pass_;
    float* tile_;
    State* states_;
    Key* lists_;
};

}  // namespace pydflash::cuda
