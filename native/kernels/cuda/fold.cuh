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

    __device__ Key best_in_first_lane() const { return low_; }
    __device__ Key last() const { return __shfl_sync(kAllLanes, k_ > 32 ? high_ : low_, k_ - 1); }

    // Each lane's best goes in first. That lifts the bar at once, so that few of the others pass it.
    template <int N>
    __device__ void offer(Key (&keys)[N]) {
        while (true) {
            Key best = 0;
#pragma unroll
            for (int i = 0; i < N; i++) best = max(best, keys[i]);
            unsigned passing = __ballot_sync(kAllLanes, best > last());
            if (!passing) return;
            if (k_ == 1) return insert(warp_max(best));
            if (k_ <= 32 && __popc(passing) > 5) {
                insert_all(best);
            } else {
                for (; passing; passing &= passing - 1)
                    insert(__shfl_sync(kAllLanes, best, __ffs(passing) - 1));
            }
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

    // A bitonic sort puts every lane's key in rising order, and a bitonic merge joins them to the falling
    // list.
    __device__ void insert_all(Key key) {
        const auto trade = [](Key mine, int step, bool rising) {
            const Key other = __shfl_xor_sync(kAllLanes, mine, step);
            return (other > mine) == (static_cast<bool>(lane_id() & step) == rising) ? other : mine;
        };
#pragma unroll
        for (int level = 1; level <= 5; level++) {
#pragma unroll
            for (int bit = level - 1; bit >= 0; bit--) key = trade(key, 1 << bit, !(lane_id() >> level & 1));
        }
        low_ = max(low_, key);
#pragma unroll
        for (int bit = 4; bit >= 0; bit--) low_ = trade(low_, 1 << bit, false);
    }

    int k_;
    Key low_ = 0, high_ = 0;
};

// The tokens first, first + step, ... that one lane holds logits for.
struct LaneTokens {
    int first, step;

    __device__ int operator[](int i) const { return first + i * step; }
};

// A tensor-core scan's tile: warp w has the 16 tokens from first + w * step on.
struct TileTokens {
    int first, step;
    bool opening;  // the block's first tile

    __device__ int at(int place) const { return first + place / 16 * step + place % 16; }
};

// Does all that is asked of N raw logits from each lane. Unless none reaches `bar`, it makes their keys too.
template <int N>
__device__ __forceinline__ bool rank(const Pass& pass, int row, float (&logits)[N], LaneTokens tokens,
                                     float bar, ExpSum& sum, Key (&keys)[N]) {
    const TopK& args = pass.args;
    const auto valid = [&](int i) { return tokens[i] < args.vocab; };
    float ranks[N];
#pragma unroll
    for (int i = 0; i < N; i++) ranks[i] = logits[i] *= args.transform.multiplier;

    if (args.log_sums || args.cache.data || args.sampling.temperatures) {
        if (args.transform.cap > 0) {
#pragma unroll
            for (int i = 0; i < N; i++) logits[i] = args.transform.capped(logits[i]);
        }
        if (args.cache.data && pass.info[row].slot >= 0) {
            uint8_t* cached = args.cache.row(pass.info[row].slot);
#pragma unroll
            for (int i = 0; i < N; i++) {
                if (valid(i)) store_float(cached, args.cache.type, tokens[i], logits[i]);
            }
        }
        if (args.sampling.temperatures) {
            const Draw draw = pass.info[row].draw;
#pragma unroll
            for (int i = 0; i < N; i++) {
                if (valid(i)) ranks[i] = draw.rank(logits[i], args.id_map(tokens[i]));
            }
        }
        if (args.log_sums) {
            const float inverse = 1 / args.temperature;
            ExpSum mine;
#pragma unroll
            for (int i = 0; i < N; i++) {
                if (valid(i)) mine.max = fmaxf(mine.max, bounded(logits[i] * inverse));
            }
#pragma unroll
            for (int i = 0; i < N; i++)
                mine.sum += valid(i) ? __expf(bounded(logits[i] * inverse) - mine.max) : 0;
            sum.add(warp_sum(mine));
        }
    }

    float top = -INFINITY;
#pragma unroll
    for (int i = 0; i < N; i++) top = fmaxf(top, ranks[i]);
    if (!__any_sync(kAllLanes, top >= bar)) return false;
#pragma unroll
    for (int i = 0; i < N; i++) keys[i] = valid(i) && !(ranks[i] < bar) ? make_key(ranks[i], tokens[i]) : 0;
    return true;
}

// A block's lists and sums, kept in shared memory while it works through tiles of kTokens tokens. A tile's
// products pass through shared memory kBatch rows at a time, and a warp folds each row.
//
// Blocks help each other to skip logits. Block b raises a row's mark b % k to its own best, so the marks are
// the values of k different tokens, and nothing below the lowest of them is among the best k. Marks may be
// read at any time: an old one only lets more through.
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
        for (int row = threadIdx.x; row < pass.width; row += blockDim.x) {
            states_[row] = row < pass.count ? State{pass.info[row].scale, pass.info[row].bias, -INFINITY}
                                            : State{0, 0, INFINITY};
        }
        for (int i = threadIdx.x; i < pass.count * pass.k; i += blockDim.x) lists_[i] = 0;
    }

    __device__ float& product(int row_in_batch, int place) { return tile_[row_in_batch * kStride + place]; }

    // Folds the batch whose products the block has just written. A lane has the places lane, lane + 32, ...
    __device__ __forceinline__ void fold_batch(int first_row, LaneTokens tokens) {
        constexpr int kEach = kTokens / 32;
        const Rows& base = pass_.args.base;
        __syncthreads();
#pragma unroll 1
        for (int row = first_row + warp_id(); row < min(first_row + kBatch, pass_.count);
             row += blockDim.x / 32) {
            State state = states_[row];
            float logits[kEach];
#pragma unroll
            for (int i = 0; i < kEach; i++)
                logits[i] = product(row - first_row, lane_id() + 32 * i) * state.scale + state.bias;
            if (base.data) {
                const uint8_t* added = base.row(pass_.first + row);
#pragma unroll
                for (int i = 0; i < kEach; i++)
                    logits[i] += load_float(added, base.type, min(tokens[i], pass_.args.vocab - 1));
            }
            Key keys[kEach];
            __syncwarp();
            const bool any = rank(pass_, row, logits, tokens, state.bar, state.sum, keys);
            if (lane_id() == 0) states_[row].sum = state.sum;
            if (any) update(row, [&](WarpList& list) { list.offer(keys); });
        }
        __syncthreads();
    }

    // Folds a tile that tensor cores made: each warp has 16 places, in fragments of 8 rows.
    template <int kFragments>
    __device__ __forceinline__ void fold_fragments(const float (&products)[4 * kFragments], TileTokens tile) {
        const int place = 16 * warp_id() + lane_id() / 4, row = 2 * (lane_id() % 4);
        const int batches = ceil_div(pass_.count, kBatch);
        const LaneTokens tokens{tile.at(lane_id()), 2 * tile.step};
        if (!tile.opening) {
            read_marks(0, pass_.count);
            if (sift<kFragments>(products, tile.at(place))) return;
        }
        // Groups of blocks start at different batches, so that even in the first tile most find marks.
#pragma unroll 1
        for (int done = 0, batch = blockIdx.x / pass_.k % batches; done < batches;
             done++, batch = batch + 1 < batches ? batch + 1 : 0) {
            if (tile.opening && done) read_marks(batch * kBatch, kBatch);
#pragma unroll
            for (int b = 0; b < ceil_div(8 * kFragments, kBatch); b++) {
                if (b != batch) continue;
#pragma unroll
                for (int i = b * kBatch / 2; i < min(4 * kFragments, (b + 1) * kBatch / 2); i++) {
                    product(i / 4 * 8 % kBatch + row + i % 2, place + i % 4 / 2 * 8) = products[i];
                }
            }
            fold_batch(batch * kBatch, tokens);
        }
    }

    __device__ __forceinline__ void prefetch_base(TileTokens tile) const {
        const Rows& base = pass_.args.base;
        if (!base.data) return;
        const int token = min(tile.at(16 * warp_id()), pass_.args.vocab - 1);
        for (int row = lane_id(); row < pass_.count; row += 32) {
            prefetch(base.row(pass_.first + row) + token * (base.type == GGML_TYPE_F32 ? 4 : 2));
        }
    }

    __device__ void publish(int part) const {
        for (int i = threadIdx.x; i < pass_.count * pass_.k; i += blockDim.x) {
            pass_.lists[(i / pass_.k * pass_.parts + part) * pass_.k + i % pass_.k] = lists_[i];
        }
        for (int row = threadIdx.x; row < pass_.count && pass_.args.log_sums; row += blockDim.x) {
            pass_.sums[row * pass_.parts + part] = states_[row].sum;
        }
    }

private:
    struct alignas(8) State {
        float scale, bias, bar;
        ExpSum sum;
    };

    struct Passed {
        float logit;
        int token, row;
    };

    template <class Change>
    __device__ __forceinline__ void update(int row, Change change) {
        WarpList list(pass_.k);
        list.load(lists_ + row * pass_.k);
        change(list);
        list.store(lists_ + row * pass_.k);
        const float bar = key_value(list.last());  // NaN while the list is not full
        if (lane_id() == 0) {
            states_[row].bar = fmaxf(states_[row].bar, bar);
            if (pass_.marks) atomicMax(mark(row, blockIdx.x % pass_.k), list.best_in_first_lane() >> 32);
        }
    }

    // The short way, where only the best k are asked for: the few logits that reach their bars go from the
    // fragments into a queue. It fails, having changed nothing, if they are too many.
    template <int kFragments>
    __device__ __forceinline__ bool sift(const float (&products)[4 * kFragments], int token) {
        constexpr int kRoom = kBatch * kStride * sizeof(float) / sizeof(Passed) - 1;
        constexpr bool kTakesBase = kFragments <= 4;
        const TopK& args = pass_.args;
        if (args.log_sums || args.cache.data || args.sampling.temperatures || (args.base.data && !kTakesBase))
            return false;
        int* count = reinterpret_cast<int*>(tile_);
        Passed* queue = reinterpret_cast<Passed*>(tile_) + 1;
        if (threadIdx.x == 0) *count = 0;

        const auto row_of = [](int i) { return i / 4 * 8 + 2 * (lane_id() % 4) + i % 2; };
        float added[kTakesBase ? 4 * kFragments : 1] = {};
        if (kTakesBase && args.base.data) {
#pragma unroll
            for (int i = 0; i < std::size(added); i++) {
                const uint8_t* row = args.base.row(pass_.first + min(row_of(i), pass_.count - 1));
                added[i] = load_float(row, args.base.type, min(token + i % 4 / 2 * 8, args.vocab - 1));
            }
        }
        __syncthreads();
        if (token < args.vocab) {
#pragma unroll
            for (int i = 0; i < 4 * kFragments; i++) {
                const State& state = states_[row_of(i)];
                float logit = products[i] * state.scale + state.bias;
                if (kTakesBase) logit += added[i];
                logit *= args.transform.multiplier;
                if (logit < state.bar) continue;
                if (const int at = atomicAdd(count, 1); at < kRoom)
                    queue[at] = {logit, token + i % 4 / 2 * 8, row_of(i)};
            }
        }
        __syncthreads();
        const int passed = *count;
        for (int first = 0; first < passed && passed < kRoom; first += 32) {
            const Passed one =
                first + lane_id() < passed ? queue[first + lane_id()] : Passed{0, 0, pass_.count};
            const bool mine =
                one.row < pass_.count && one.token < args.vocab && one.row % (kTokens / 16) == warp_id();
            for (unsigned left = __ballot_sync(kAllLanes, mine); left;) {
                const int row = __shfl_sync(kAllLanes, one.row, __ffs(left) - 1);
                Key keys[1] = {mine && one.row == row ? make_key(one.logit, one.token) : 0};
                left &= ~__ballot_sync(kAllLanes, keys[0]);
                update(row, [&](WarpList& list) { list.offer(keys); });
            }
        }
        __syncthreads();
        return passed < kRoom;
    }

    __device__ uint32_t* mark(int row, int i) const { return pass_.marks + row * kMaxTopK + i; }

    __device__ __forceinline__ void read_marks(int first_row, int rows) {
        const int row = first_row + threadIdx.x;
        if (!pass_.marks || threadIdx.x >= rows || row >= pass_.count) return;
        uint32_t lowest = UINT32_MAX;
        for (int first = 0; first < pass_.k; first += 16) {
#pragma unroll
            for (int i = 0; i < 16; i += 4) {
                const uint4 four = __ldcg(reinterpret_cast<const uint4*>(mark(row, first + i)));
                lowest = min(min(lowest, min(four.x, four.y)), min(four.z, four.w));
            }
        }
        states_[row].bar = fmaxf(states_[row].bar, key_value(static_cast<Key>(lowest) << 32));
    }

    const Pass& pass_;
    float* tile_;
    State* states_;
    Key* lists_;
};

}  // namespace pydflash::cuda
