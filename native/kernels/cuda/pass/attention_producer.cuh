// Attention's producers, which bring keys and values of any cache type into the ring as float16.
//
// Each warp has the same share of every unit's rows. Keys outside a task are stood in for by those at its
// ends, and columns past a head's end become zeros. A lone warp issues an instruction only every few cycles,
// so these loops are kept short.
#pragma once

#include "kernels/cuda/pass/attention_ring.cuh"
#include "kernels/cuda/pass/cache_rows.cuh"

namespace pydflash::cuda::attention {

// A staged key is copied in aligned pieces of 16 bytes. Wherever its head starts, it touches this many bytes.
constexpr int staged_bytes(ggml_type type, int width) {
    return GGML_PAD(cache_bytes(type, width), 16);
}

template <class S>
class Producer {
public:
    // Room for one tile's staged keys and values.
    static constexpr int kStagedKeyBytes = kTile * staged_bytes(GGML_TYPE_Q8_0, S::kKeyWidth);
    static constexpr int kStagingBytes =
        kStagedKeyBytes + kTile * staged_bytes(GGML_TYPE_Q8_0, S::kValueWidth);

    __device__ __forceinline__ static void run(const Args& args, Ring<S>& ring) {
        if (args.fetch == Fetch::kCopied) {
            for_each_item<S>(args, [&](const Item& item) { Producer(args, item, ring).copy_all(); });
            commit_copies(), wait_for_copies<0>(0);
        } else if (args.fetch == Fetch::kStaged) {
            for_each_item<S>(args, [&](const Item& item) { Producer(args, item, ring).decode_all(); });
        } else {
            for_each_item<S>(args, [&](const Item& item) { Producer(args, item, ring).convert_all(); });
        }
    }

private:
    static constexpr int kPerUnit = S::kUnitKeys / S::kProducers,
                         kPerTile = kTile / S::kProducers;  // own keys
    static constexpr int kTilesAtOnce = 32 / kPerTile;      // whose cells the lanes look up together
    static constexpr int kLanesPerRow = 32 / kPerUnit;      // in a conversion. A copy has 8.

    __device__ __forceinline__ Producer(const Args& args, const Item& item, Ring<S>& ring)
        : args_(args), item_(item), ring_(ring), tile_(item.first_tile()) {
        cells_ = find_cells(tile_), later_cells_ = find_cells(tile_ + kTilesAtOnce * kTile);
    }

    __device__ __forceinline__ static unsigned lane() { return threadIdx.x % 32; }
    __device__ __forceinline__ static unsigned warp() { return threadIdx.x / 32 % S::kProducers; }

    __device__ __forceinline__ uint32_t find_cells(int tile) const {
        const AttentionTask& task = item_.task;
        if (tile >= task.end) return 0;
        const int position = tile + lane() / kPerUnit * S::kUnitKeys + warp() * kPerUnit + lane() % kPerUnit;
        return args_.batch->cell(args_.launch, task, min(max(position, task.begin), task.end - 1));
    }

    __device__ __forceinline__ bool has_tile() const { return tile_ < item_.task.end; }

    // The cell of one of the warp's keys in the tile.
    __device__ __forceinline__ uint32_t cell(int own_key) const {
        return __shfl_sync(kAllLanes, cells_, first_lane_ + own_key);
    }

    // Committed keys are not written in this pass, so they can be fetched before the PDL wait.
    __device__ __forceinline__ void wait_unless_committed() const {
        if (min(tile_ + kTile, item_.task.end) > item_.task.length) pdl_wait();
    }

    __device__ __forceinline__ void next_tile() {
        tile_ += kTile, first_lane_ = (first_lane_ + kPerTile) % 32;
        if (first_lane_ == 0) cells_ = later_cells_, later_cells_ = find_cells(tile_ + kTilesAtOnce * kTile);
    }

    __device__ __forceinline__ int first_column(int side) const {
        return side * item_.value_part * S::kValueWidth;
    }

    // The item's part of the head in cell 0.
    __device__ __forceinline__ const uint8_t* head(int side) const {
        const CacheSide& cache = args_.sides[side];
        return cache.data + item_.key_head * cache.head_bytes + cache_bytes(cache.type, first_column(side));
    }

    __device__ __forceinline__ const uint8_t* in_cell(const uint8_t* in_first, int side,
                                                      uint32_t cell) const {
        return in_first + static_cast<uint64_t>(cell) * args_.sides[side].stride;
    }

    __device__ __forceinline__ void copy_all() {
        const unsigned run = lane() % 8;
        const uint8_t* const heads[2] = {head(0) + 16 * run, head(1) + 16 * run};
#pragma unroll 1
        for (; has_tile(); next_tile()) {
            uint32_t cells[kPerTile / 4];
            PYDFLASH_UNROLLED(i, kPerTile / 4) cells[i] = cell(4 * i + lane() / 8);
            wait_unless_committed();
            PYDFLASH_UNROLLED(side, 2) PYDFLASH_UNROLLED(unit, S::kUnits) {
                const int stage = ring_.next_empty();
                const int cols = args_.sides[side].cols - first_column(side) - 8 * run;
                PYDFLASH_UNROLLED(i, kPerUnit / 4) {
                    const uint8_t* from = in_cell(heads[side], side, cells[unit * kPerUnit / 4 + i]);
                    uint8_t* to =
                        ring_.unit(stage) + S::offset(warp() * kPerUnit + i % 2 * 4 + lane() / 8, run);
                    PYDFLASH_UNROLLED(panel, S::width(side) / 64) {
                        copy_async(to + i / 2 * 1024 + panel * S::kPanelBytes, from + 128 * panel,
                                   64 * panel < cols ? 16 : 0);
                    }
                }
                ring_.publish_copies(stage);
            }
        }
    }

    // Each side's blocks are staged a tile ahead, as soon as the last tile's have been decoded.
    __device__ __forceinline__ void decode_all() {
        const uint8_t* const heads[2] = {head(0), head(1)};
        uint32_t staged_cells[S::kUnits] = {};  // of the rows that this lane decodes
#pragma unroll 1
        for (bool staged = false;; staged = true, next_tile()) {
            PYDFLASH_UNROLLED(side, 2) {
                const auto work = [&]<ggml_type kType>() {
                    if (staged) decode<kType>(side, heads[side], staged_cells);
                    if (has_tile()) stage<kType>(side, heads[side]);
                };
                if (args_.sides[side].type == GGML_TYPE_Q8_0) {
                    work.template operator()<GGML_TYPE_Q8_0>();
                } else {
                    work.template operator()<GGML_TYPE_Q4_0>();
                }
                commit_copies();
            }
            if (!has_tile()) return;
            PYDFLASH_UNROLLED(unit, S::kUnits) staged_cells[unit] = cell(unit * kPerUnit + lane() % kPerUnit);
        }
    }

    __device__ __forceinline__ static unsigned lead_of(const uint8_t* from) {
        return reinterpret_cast<uintptr_t>(from) % 16;
    }

    template <ggml_type kType>
    __device__ __forceinline__ uint8_t* staged_row(int side, int own_key) const {
        return ring_.staging_memory() + side * kStagedKeyBytes +
               (warp() * kPerTile + own_key) * staged_bytes(kType, S::width(side));
    }

    template <ggml_type kType>
    __device__ __forceinline__ void stage(int side, const uint8_t* head) const {
        const int bytes = staged_bytes(kType, S::width(side)), first = 16 * (lane() % 8);
        uint8_t* to = staged_row<kType>(side, lane() / 8) + first;
        if (side == 0) wait_unless_committed();
        PYDFLASH_UNROLLED(i, kPerTile / 4) {
            const uint8_t* from = in_cell(head + first, side, cell(4 * i + lane() / 8));
            PYDFLASH_UNROLLED(j, ceil_div(bytes, 128)) {
                if (first + 128 * j < bytes)
                    copy_async(to + 4 * i * bytes + 128 * j, from - lead_of(from) + 128 * j, 16);
            }
        }
    }

    // A lane decodes a panel's row at a time. Neighbours take neighbouring rows, which lie in different
    // banks.
    template <ggml_type kType>
    __device__ __forceinline__ void decode(int side, const uint8_t* head,
                                           const uint32_t (&cells)[S::kUnits]) {
        const unsigned own_row = lane() % kPerUnit, first_panel = lane() / kPerUnit;
        const int panels = S::width(side) / 64;
        const int first_run = S::offset(warp() * kPerUnit + own_row, 8 * first_panel);
        wait_for_copies<1>(1);
        __syncwarp();
#pragma unroll 1
        for (int unit = 0; unit < S::kUnits; unit++) {
            uint32_t cell = cells[0];
            PYDFLASH_UNROLLED(i, S::kUnits) cell = i == unit ? cells[i] : cell;
            const uint8_t* blocks = staged_row<kType>(side, unit * kPerUnit + own_row) +
                                    lead_of(in_cell(head, side, cell)) + first_panel * cache_bytes(kType, 64);
            const int stage = ring_.next_empty();
            PYDFLASH_UNROLLED(i, ceil_div(panels, kLanesPerRow)) {
                if (panels % kLanesPerRow && first_panel + i * kLanesPerRow >= panels) continue;
                uint8_t* to = ring_.unit(stage) + i * kLanesPerRow * S::kPanelBytes;
                decode_cache_blocks<kType>(
                    blocks + i * kLanesPerRow * cache_bytes(kType, 64), [&](int run, uint4 halves) {
                        *reinterpret_cast<uint4*>(to + (first_run ^ 16 * run)) = halves;
                    });
            }
            ring_.publish_stores(stage);
        }
    }

    // A tile is fetched into L2 while the one before it is converted.
    __device__ __forceinline__ void convert_all() {
        uint32_t fetched_cell = 0;
#pragma unroll 1
        for (bool fetched = false;; fetched = true, next_tile()) {
            const uint32_t own_cell = cell(lane() % kPerTile);
            if (has_tile()) {
                wait_unless_committed();
                PYDFLASH_UNROLLED(side, 2) prefetch_row(side, own_cell);
            }
#pragma unroll 1
            for (int i = 0; fetched && i < 2 * S::kUnits; i++) {
                const int side = i / S::kUnits, own_key = i % S::kUnits * kPerUnit + lane() % kPerUnit;
                const uint8_t* from =
                    in_cell(head(side), side, __shfl_sync(kAllLanes, fetched_cell, own_key));
                const int stage = ring_.next_empty();
                with_cache_type(args_.sides[side].type,
                                [&](auto type) { convert<type.value>(ring_.unit(stage), side, from); });
                ring_.publish_stores(stage);
            }
            if (!has_tile()) return;
            fetched_cell = own_cell;
        }
    }

    __device__ __forceinline__ int columns(int side) const {
        return min(S::width(side), args_.sides[side].cols - first_column(side));
    }

    __device__ __forceinline__ void prefetch_row(int side, uint32_t cell) const {
        const uint8_t* from = in_cell(head(side), side, cell);
        const int bytes = cache_bytes(args_.sides[side].type, columns(side));
#pragma unroll 1
        for (int at = lane() / kPerTile * 128; at < bytes; at += kTilesAtOnce * 128) prefetch_l2(from + at);
    }

    template <ggml_type kType>
    __device__ __forceinline__ void convert(uint8_t* unit, int side, const uint8_t* from) const {
        constexpr int kMost = kType == GGML_TYPE_F16 || kType == GGML_TYPE_BF16 ? 4 : 2;
        constexpr int kAtOnce = std::min(kMost, S::kValueWidth / (8 * kLanesPerRow));
        const int row = warp() * kPerUnit + lane() % kPerUnit, cols = columns(side);
#pragma unroll 1
        for (int first = lane() / kPerUnit; 8 * first < S::width(side); first += kAtOnce * kLanesPerRow) {
            uint4 runs[kAtOnce];
            PYDFLASH_UNROLLED(i, kAtOnce) {
                const int col = min(8 * (first + i * kLanesPerRow), cols - 8);
                runs[i] = load_cache_run<kType>(from, col, /*keep_nan=*/side == 0);
            }
            PYDFLASH_UNROLLED(i, kAtOnce) {
                const int run = first + i * kLanesPerRow;
                if (8 * run < S::width(side))
                    *reinterpret_cast<uint4*>(unit + S::offset(row, run)) =
                        8 * run < cols ? runs[i] : uint4{};
            }
        }
    }

    const Args& args_;
    const Item& item_;
    Ring<S>& ring_;
    int tile_;
    unsigned first_lane_ = 0;  // that holds a cell of this tile
    uint32_t cells_, later_cells_;
};

// Launches as many blocks as shared memory allows, or gives false if not even one has `least_stages`.
template <class S>
bool launch_blocks(void (*kernel)(Args), const Target& target, const AttentionLaunch& launch, int own_bytes,
                   int least_stages) {
    const Queue& queue = target.queue;
    const auto side = [](const Matrix& cache) {
        return CacheSide{cache.row(0), static_cast<uint32_t>(cache.stride), cache.type, cache.cols,
                         cache_bytes(cache.type, cache.cols)};
    };
    const auto stages_well = [](const Matrix& cache) {
        return is_quantised_cache(cache.type) && cache.cols == S::kKeyWidth;
    };
    Args args{launch,
              target.batch,
              {side(launch.keys), side(launch.values)},
              Fetch::kDirect,
              ceil_div(launch.values.cols, S::kValueWidth)};
    int fixed_bytes = own_bytes + kRingBarrierBytes;
    const auto stages_for = [&](int blocks, int more_bytes) {
        const int reserved = queue.arch >= 80 ? 1024 : 0;  // by CUDA, for each block
        const int room = std::min(queue.shared_per_block, queue.shared_per_sm / blocks - reserved);
        return std::min((room - fixed_bytes - more_bytes) / S::kUnitBytes, kMaxRingStages);
    };
    if (launch.keys.type == GGML_TYPE_F16 && launch.values.type == GGML_TYPE_F16) {
        args.fetch = Fetch::kCopied;
    } else if (stages_well(launch.keys) && stages_well(launch.values) &&
               stages_for(1, Producer<S>::kStagingBytes) >= least_stages) {
        args.fetch = Fetch::kStaged, fixed_bytes += Producer<S>::kStagingBytes;
    }
    for (int blocks = S::kBlocksPerSm; blocks > 0; blocks--) {
        args.stages = stages_for(blocks, 0);
        if (args.stages < least_stages) continue;
        queue.launch(kernel, blocks * queue.sms, S::kThreads, args.stages * S::kUnitBytes + fixed_bytes,
                     args);
        return true;
    }
    return false;
}

}  // namespace pydflash::cuda::attention
