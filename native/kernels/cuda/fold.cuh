// The end of every scan: logits become entries of a short sorted list, and are never written out.
#pragma once

#include "kernels/cuda/marks.cuh"
#include "kernels/cuda/rank.cuh"
#include "kernels/cuda/tile.cuh"
#include "kernels/cuda/warp_list.cuh"

namespace pydflash::cuda {

// A block's lists and sums, kept in shared memory while its first kWarps warps work through tiles of kTokens
// tokens. There are two ways into a list:
//   fold_batch  does all that can be asked. Logits pass through shared memory, and a warp takes each row.
//   sift        only keeps the best k. The few logits that reach their bar go in straight from registers.
template <int kWarps, int kTokens>
class BlockLists {
public:
    static constexpr int kBatch = 8;  // rows

    __host__ __device__ static constexpr int bytes(int width, int k) {
        return kTileFloats * sizeof(float) +
               width * (sizeof(State) + k * sizeof(Key) + has_room(width / 2) * sizeof(void*));
    }

    __device__ BlockLists(const Pass& pass, uint8_t* shared, int width)
        : pass_(pass),
          tile_(reinterpret_cast<float*>(shared)),
          states_(reinterpret_cast<State*>(tile_ + kTileFloats)),
          lists_(reinterpret_cast<Key*>(states_ + width)),
          bases_(reinterpret_cast<const uint8_t**>(lists_ + width * pass.k)) {
        for (int row = threadIdx.x; row < width; row += kThreads) {
            states_[row] =
                row < pass.count ? State{pass.info[row].scale, -INFINITY, 0} : State{0, INFINITY, ~Key{0}};
            tops()[row] = 0;
            if (pass.args.base.data && has_room(width / 2))
                bases_[row] = pass.args.base.row(pass.first + min(row, pass.count - 1));
        }
        for (int i = threadIdx.x; i < pass.count * pass.k; i += kThreads) lists_[i] = 0;
        meet();
    }

    __device__ float& logit_at(int row_in_batch, int place) { return tile_[row_in_batch * kStride + place]; }

    // Folds the batch whose logits the block has just written. A lane has the places lane, lane + 32, ...
    __device__ __forceinline__ void fold_batch(int first_row, LaneTokens tokens, bool has_base) {
        constexpr int kEach = kTokens / 32;
        const TopK& args = pass_.args;
        meet();
#pragma unroll 1
        for (int row = first_row + warp_id(); row < min(first_row + kBatch, pass_.count); row += kWarps) {
            State state = states_[row];
            float logits[kEach], ranks[kEach];
#pragma unroll
            for (int i = 0; i < kEach; i++) logits[i] = logit_at(row - first_row, lane_id() + 32 * i);
            if (!has_base)
                add_base(
                    logits, [&](int) { return args.base.row(pass_.first + row); },
                    [&](int i) { return tokens[i]; });
            __syncwarp();
            const float top = rank(pass_, row, logits, tokens, state.sum, ranks);
            if (lane_id() == 0) states_[row].sum = state.sum;
            if (!__any_sync(kAllLanes, top >= state.bar)) continue;

            Key keys[kEach];
#pragma unroll
            for (int i = 0; i < kEach; i++)
                keys[i] =
                    tokens[i] < args.vocab && !(ranks[i] < state.bar) ? make_key(ranks[i], tokens[i]) : 0;
            WarpList list(pass_.k);
            list.load(lists_ + row * pass_.k);
            list.offer(keys);
            list.store(lists_ + row * pass_.k);
            const Key last = list.last();
            if (lane_id() == 0) {
                states_[row].lift(last);
                if (pass_.marks) Marks(pass_, row).raise(list.best_in_first_lane());
            }
        }
        meet();
    }

    // Folds a tile that tensor cores made: each warp has 16 places, in fragments of 8 rows.
    template <int N>
    __device__ __forceinline__ void fold_fragments(float (&products)[N], TileTokens tile) {
        const TopK& args = pass_.args;
        if constexpr (has_room(N)) {
#pragma unroll
            for (int i = 0; i < N; i++) products[i] *= states_[row_of(i)].scale;
            add_base(
                products, [&](int i) { return bases_[row_of(i)]; },
                [&](int i) { return tile.at(place_of(i)); });
        }
        // Bars rise ever more slowly, and to read the marks is to queue behind all the weights on their way.
        if (std::has_single_bit(tile.number)) lift_bars();
        const bool only_best = !args.log_sums && !args.cache.data && !args.sampling.temperatures &&
                               (has_room(N) || !args.base.data);
        if (only_best && pass_.parts >= pass_.k && (tile.number || set_first_bars(products, tile))) {
            sift(products, tile);
        } else {
            fold_in_batches(products, tile);
        }
    }

    __device__ __forceinline__ void prefetch_base(TileTokens tile) const {
        const Rows& base = pass_.args.base;
        if (!base.data) return;
        const int token = min(tile.at(16 * warp_id()), pass_.args.vocab - 1);
        for (int row = lane_id(); row < pass_.count; row += 32)
            prefetch(bases_[row] + token * (base.type == GGML_TYPE_F32 ? 4 : 2));
    }

    __device__ void publish() const {
        meet();
        for (int i = threadIdx.x; i < pass_.count * pass_.k; i += kThreads)
            pass_.lists[(i / pass_.k * pass_.parts + blockIdx.x) * pass_.k + i % pass_.k] = lists_[i];
        for (int row = threadIdx.x; row < pass_.count && pass_.args.log_sums; row += kThreads)
            pass_.sums[row * pass_.parts + blockIdx.x] = states_[row].sum;
    }

private:
    static constexpr int kThreads = 32 * kWarps;
    static constexpr int kStride = kTokens + 4;  // a fragment's 32 values land in 32 banks

    static constexpr int kTileFloats = kBatch * kStride;

    struct State {
        float scale;
        float bar;   // the value of `beaten`
        Key beaten;  // only a key above this can be among the best
        ExpSum sum;

        __device__ void lift(Key key) {
            if (key > beaten) beaten = key, bar = key_value(key);
        }
    };

    // Until the first fold, the tile holds the high half of each row's best key.
    __device__ uint32_t* tops() const { return reinterpret_cast<uint32_t*>(tile_); }

    __device__ static void meet() { sync_first<kThreads>(); }

    // With few products, a thread has the registers to make them logits at once, base and all. Else they stay
    // as they are.
    static constexpr bool has_room(int products) { return products <= 32; }

    template <int N>
    __device__ float logit(int row, float product) const {
        return has_room(N) ? product : product * states_[row].scale;
    }

    template <int N>
    __device__ float rank_of(int row, float product) const {
        return logit<N>(row, product) * pass_.args.transform.multiplier;
    }

    // The type is told apart once, so that all the loads are under way together.
    template <int N, class Row, class Token>
    __device__ __forceinline__ void add_base(float (&logits)[N], Row row, Token token) const {
        const auto add = [&](ggml_type type) {
#pragma unroll
            for (int i = 0; i < N; i++)
                logits[i] += load_float(row(i), type, min(token(i), pass_.args.vocab - 1));
        };
        if (!pass_.args.base.data) return;
        const ggml_type type = pass_.args.base.type;
        type == GGML_TYPE_F32   ? add(GGML_TYPE_F32)
        : type == GGML_TYPE_F16 ? add(GGML_TYPE_F16)
                                : add(GGML_TYPE_BF16);
    }

    template <int N>
    __device__ __forceinline__ void fold_in_batches(const float (&products)[N], TileTokens tile) {
#pragma unroll 1
        for (int batch = 0; batch * kBatch < pass_.count; batch++) {
#pragma unroll
            for (int i = 0; i < N; i++) {
                if (i / 4 == batch) logit_at(row_of(i % 4), place_of(i)) = logit<N>(row_of(i), products[i]);
            }
            fold_batch(batch * kBatch, {tile.at(lane_id()), 2 * tile.step}, has_room(N));
        }
    }

    // A thread for each row takes the bar up to the marks, and to the end of the list.
    __device__ __forceinline__ void lift_bars() {
        const int row = threadIdx.x, k = pass_.k;
        const Key lowest = row < pass_.count && pass_.marks ? Marks(pass_, row).lowest() : 0;
        meet();
        if (row < pass_.count) states_[row].lift(max(lowest, lists_[row * k + k - 1]));
        meet();
    }

    // All of the opening tile would pass. So the blocks first mark their best logits, and wait a little for
    // each other. It fails if the marks do not come.
    template <int N>
    __device__ __forceinline__ bool set_first_bars(const float (&products)[N], TileTokens tile) {
        constexpr int kPatience = 100'000;  // cycles
        const auto real = [&](int i) { return tile.at(place_of(i)) < pass_.args.vocab ? products[i] : NAN; };
#pragma unroll
        for (int j = 0; j < N / 2; j++) {
            const int i = j / 2 * 4 + j % 2;
            float top = fmaxf(real(i), real(i + 2));
            for (int step = 4; step < 32; step *= 2) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, step));
            if (lane_id() < 4) atomicMax(tops() + row_of(i), make_key(top, 0) >> 32);
        }
        meet();
        Key lowest = 1;
        if (const int row = threadIdx.x; row < pass_.count) {
            const float top = key_value(static_cast<Key>(tops()[row]) << 32);
            lowest = make_key(rank_of<N>(row, top), -1);  // enough for k = 1, which has no marks
            if (pass_.marks) {
                const Marks marks(pass_, row);
                marks.raise(lowest);
                const long long start = clock64();
                do {
                    lowest = marks.lowest();
                } while (!lowest && clock64() - start < kPatience);
            }
            states_[row].lift(lowest);
        }
        return all_of_first<kThreads>(lowest);
    }

    template <int N>
    __device__ __forceinline__ void sift(const float (&products)[N], TileTokens tile) {
        if (tile.at(place_of(0)) >= pass_.args.vocab) return;
        const auto passes = [&](int i) {
            return !(rank_of<N>(row_of(i), products[i]) < states_[row_of(i)].bar);
        };
        for_each_where(products, passes, [&](int i, float product) {
            const int row = row_of(i), token = tile.at(place_of(i));
            const Key key = make_key(rank_of<N>(row, product), token);
            if (token >= pass_.args.vocab || key <= states_[row].beaten) return;
            if (pass_.marks) Marks(pass_, row).raise(key);
            insert(lists_ + row * pass_.k, key);
        });
    }

    // Any threads may do this at once: each place keeps the higher of two keys, and the lower moves on.
    __device__ __forceinline__ void insert(Key* list, Key key) const {
#pragma unroll 1
        for (int place = 0; place < pass_.k && key; place++) {
            for (Key held = 0; held < key;) {
                const Key found = atomicCAS(list + place, held, key);
                if (found == held) key = held;
                held = found;
            }
        }
    }

    const Pass& pass_;
    float* tile_;
    State* states_;
    Key* lists_;
    const uint8_t** bases_;  // the rows of base logits, where has_room()
};

}  // namespace pydflash::cuda
