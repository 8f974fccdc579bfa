// Brings keys and values of any cache type into shared memory, as float16.
#pragma once

#include "kernels/cuda/copy.cuh"
#include "kernels/cuda/pass/attention_args.cuh"
#include "kernels/cuda/pass/cache_rows.cuh"

namespace pydflash::cuda::attention {

// A tile's keys come in one or more units, and then its values in as many. A unit is made of panels of 64
// columns. A panel has a row of 128 bytes for each key, in the 128-byte swizzle of wgmma.
template <int kKeyWidthOf, int kUnitKeysOf, int kCopyingWarps>
struct Layout {
    static constexpr int kKeyWidth = kKeyWidthOf, kValueWidth = kKeyWidth <= 256 ? kKeyWidth : 128;
    static constexpr int kUnitKeys = kUnitKeysOf, kUnits = kTile / kUnitKeys;
    static constexpr int kPanelBytes = 128 * kUnitKeys, kUnitBytes = kKeyWidth / 64 * kPanelBytes;

    static constexpr bool kHasParts = kValueWidth < kKeyWidth;

    // Each warp fetches and converts its own rows of a unit. A raw stage starts with their cells.
    static constexpr int kWarps = kCopyingWarps, kOwnKeys = kUnitKeys / kWarps;
    static constexpr int kCellBytes = GGML_PAD(sizeof(uint32_t) * kOwnKeys, 16);

    __device__ __forceinline__ static int width(int side) { return side ? kValueWidth : kKeyWidth; }

    // Where the run of 8 columns from 8 * `run` on lies in a unit.
    __device__ __forceinline__ static int offset(unsigned row, unsigned run) {
        return run / 8 * kPanelBytes + 128 * row + 16 * ((run ^ row) % 8);
    }

    // The numbers of stages are left to the caller.
    static Args describe(const Target& target, const AttentionLaunch& launch) {
        const auto side = [](const Matrix& cache, int width) {
            const int part_bytes = cache_bytes(cache.type, width);
            // Copies start on 16 bytes, so they take in up to 14 bytes before a part. A whole head that is
            // aligned so badly is also narrower than `width`.
            const int lead = width < kKeyWidth ? 14 : 0;
            return CacheSide{
                .data = cache.row(0),
                .stride = static_cast<uint32_t>(cache.stride),
                .type = cache.type,
                .cols = cache.cols,
                .head_bytes = cache_bytes(cache.type, cache.cols),
                .part_bytes = part_bytes,
                .raw_bytes = is_quantised_cache(cache.type) ? GGML_PAD(part_bytes + lead, 16) : 0};
        };
        Args args{launch, target.batch, {side(launch.keys, kKeyWidth), side(launch.values, kValueWidth)}};
        args.value_parts = ceil_div(launch.values.cols, kValueWidth);
        if (launch.keys.type != GGML_TYPE_F16 || launch.values.type != GGML_TYPE_F16)
            args.raw_stage_bytes =
                kCellBytes + kOwnKeys * std::max(args.sides[0].raw_bytes, args.sides[1].raw_bytes);
        return args;
    }
};

constexpr int kMaxRawStages = 4;

// One warp's way through the units of an item. Keys outside the task are stood in for by those at its ends.
// Columns past a head's end become zeros.
template <class L>
class CacheReader {
public:
    // `raw` is the memory of all the warps' raw stages.
    __device__ __forceinline__ CacheReader(const Args& args, const Item& item, uint8_t* raw)
        : args_(args),
          item_(item),
          raw_(raw),
          tile_(first_tile(item.task)),
          end_(item.task.end),
          committed_end_(end_ <= item.task.length ? INT32_MAX : item.task.length) {
        cells_ = find_cell(tile_), later_cells_ = find_cell(tile_ + kTilesAtOnce * kTile);
    }

    // Starts to fetch the next unit, if there is one: into `unit` from a float16 cache, and else into a raw
    // stage.
    __device__ __forceinline__ void fetch(uint8_t* unit) {
        if (tile_ < end_) {
            // Committed keys are not written in this pass, so they can be fetched before the PDL wait.
            if (tile_ + kTile > committed_end_) pdl_wait();
            const int side = unit_ / L::kUnits % 2;
            args_.raw_stages ? stage(side) : copy(unit, side);
            advance();
        }
        if (++raw_stage_ == args_.raw_stages) raw_stage_ = 0;
        commit_copies();
    }

    // Writes the oldest raw stage into `unit`, as keys for side 0 and as values for side 1. All raw stages
    // must have been fetched, and the next fetch() takes this one's place.
    __device__ __forceinline__ void convert(uint8_t* unit, int side) const {
        wait_for_copies<kMaxRawStages - 1>(args_.raw_stages - 1);
        __syncwarp();
        const ggml_type type = args_.sides[side].type;
        if (type == GGML_TYPE_Q8_0) {
            convert<GGML_TYPE_Q8_0>(unit, side);
        } else if (type == GGML_TYPE_Q4_0) {
            convert<GGML_TYPE_Q4_0>(unit, side);
        } else if (type == GGML_TYPE_BF16) {
            convert<GGML_TYPE_BF16>(unit, side);
        } else if (type == GGML_TYPE_F16) {
            convert<GGML_TYPE_F16>(unit, side);
        } else {
            convert<GGML_TYPE_F32>(unit, side);
        }
        __syncwarp();
    }

private:
    // The lanes hold the cells of the warp's next 32 keys.
    static constexpr int kOwnPerTile = kTile / L::kWarps, kTilesAtOnce = 32 / kOwnPerTile;
    static constexpr int kCopyLanes = std::max(8, 32 / L::kOwnKeys);  // on one row

    // The compiler must not keep what follows from this in registers, which the sums need more.
    struct Thread {
        unsigned warp, lane;

        __device__ __forceinline__ Thread() {
            asm volatile("mov.u32 %0, %%tid.x;" : "=r"(lane));
            warp = lane / 32 % L::kWarps, lane %= 32;
        }
    };

    __device__ __forceinline__ uint8_t* raw_stage(int warp) const {
        return raw_ + (raw_stage_ * L::kWarps + warp) * args_.raw_stage_bytes;
    }

    __device__ __forceinline__ static int lead_of(const uint8_t* from) {
        return reinterpret_cast<uintptr_t>(from) % 16;
    }

    __device__ __forceinline__ uint32_t find_cell(int tile) const {
        if (tile >= end_) return 0;
        const auto [warp, lane] = Thread();
        const int position =
            tile + lane / L::kOwnKeys * L::kUnitKeys + warp * L::kOwnKeys + lane % L::kOwnKeys;
        return args_.batch->cell(args_.launch, item_.task, min(max(position, item_.task.begin), end_ - 1));
    }

    __device__ __forceinline__ uint32_t next_cell(int own_row) const {
        const int first = unit_ / (2 * L::kUnits) * kOwnPerTile + unit_ % L::kUnits * L::kOwnKeys;
        return __shfl_sync(kAllLanes, cells_, first + own_row);
    }

    __device__ __forceinline__ void advance() {
        if (++unit_ % (2 * L::kUnits)) return;
        tile_ += kTile;
        if (unit_ < 2 * L::kUnits * kTilesAtOnce) return;
        unit_ = 0, cells_ = later_cells_, later_cells_ = find_cell(tile_ + kTilesAtOnce * kTile);
    }

    __device__ __forceinline__ int part(int side) const {
        return L::kHasParts && side ? item_.value_part : 0;
    }

    __device__ __forceinline__ int columns(int side) const {
        return args_.sides[side].cols - part(side) * L::kValueWidth;
    }

    __device__ __forceinline__ const uint8_t* address(int side, uint32_t cell) const {
        const CacheSide& cache = args_.sides[side];
        return cache.data + (item_.key_head * cache.head_bytes + part(side) * cache.part_bytes) +
               static_cast<uint64_t>(cell) * cache.stride;
    }

    __device__ __forceinline__ void copy(uint8_t* unit, int side) const {
        const auto [warp, lane] = Thread();
        const int first_run = lane % kCopyLanes, cols = columns(side) - 8 * first_run;
        const uint8_t* first = address(side, 0) + 16 * first_run;
        const uint64_t stride = args_.sides[side].stride;
#pragma unroll
        for (int i = 0; i < L::kOwnKeys; i += 32 / kCopyLanes) {
            const int row = i + lane / kCopyLanes;
            const uint8_t* from = first + next_cell(row) * stride;
            uint8_t* to = unit + L::offset(warp * L::kOwnKeys + row, first_run);
#pragma unroll
            for (int run = 0; run < L::kKeyWidth / 8; run += kCopyLanes) {
                if (8 * run < L::width(side))
                    copy_async(to + run / 8 * L::kPanelBytes, from + 16 * run, 8 * run < cols ? 16 : 0);
            }
        }
    }

    // Quantised bytes are copied in aligned pieces of 16. Floats are only fetched into L2.
    __device__ __forceinline__ void stage(int side) const {
        const auto [warp, lane] = Thread();
        const CacheSide& cache = args_.sides[side];
        const int bytes = min(cache.part_bytes, cache.head_bytes - part(side) * cache.part_bytes);
        const uint8_t* head = address(side, 0);
        const uint64_t stride = cache.stride;
        uint8_t* raw = raw_stage(warp);
        const uint32_t own_cell = next_cell(lane % L::kOwnKeys);
        if (lane < L::kOwnKeys) reinterpret_cast<uint32_t*>(raw)[lane] = own_cell;
        if (!cache.raw_bytes) {
#pragma unroll 1
            for (int at = lane / L::kOwnKeys * 128; at < bytes; at += 32 / L::kOwnKeys * 128)
                prefetch_l2(head + own_cell * stride + at);
            return;
        }
        const int first = 16 * (lane % kCopyLanes);
#pragma unroll
        for (int i = 0; i < L::kOwnKeys; i += 32 / kCopyLanes) {
            const int row = i + lane / kCopyLanes;
            const uint8_t* from = head + first + next_cell(row) * stride;
            const int lead = lead_of(from), left = bytes + lead - first;
            uint8_t* to = raw + L::kCellBytes + row * cache.raw_bytes + first;
#pragma unroll
            for (int at = 0; at < cache_bytes(GGML_TYPE_Q8_0, L::kKeyWidth); at += 16 * kCopyLanes) {
                if (at < left) copy_async(to + at, from - lead + at, 16);
            }
        }
    }

    // Neighbouring lanes take neighbouring rows, which spreads their stores over all banks.
    template <ggml_type kType>
    __device__ __forceinline__ void convert(uint8_t* unit, int side) const {
        constexpr int kLanes = 32 / L::kOwnKeys;  // on one row
        const auto [warp, lane] = Thread();
        const int own_row = lane % L::kOwnKeys, row = warp * L::kOwnKeys + own_row, cols = columns(side);
        const uint8_t* raw = raw_stage(warp);
        const uint8_t* from = address(side, reinterpret_cast<const uint32_t*>(raw)[own_row]);
        if constexpr (is_quantised_cache(kType)) {
            const int start = L::kCellBytes + own_row * args_.sides[side].raw_bytes + lead_of(from);
            convert_in_groups<kLanes, L::kBlocksAtOnce, 4>(
                unit, row, lane, side, [&](int block, uint4(&runs)[4]) {
                    const bool real = 32 * block < cols;
                    decode_cache_block<kType>(raw, start + (real ? block * cache_bytes(kType, 32) : 0), real,
                                              runs);
                });
        } else {
            constexpr int kAtOnce = kType == GGML_TYPE_F32 ? 2 : 4;
            convert_in_groups<kLanes, kAtOnce, 1>(unit, row, lane, side, [&](int run, uint4(&runs)[1]) {
                runs[0] = load_cache_run<kType>(from, min(8 * run, cols - 8), /*keep_nan=*/side == 0);
                if (8 * run >= cols) runs[0] = {};
            });
        }
    }

    // A row is cut into groups of kRuns runs. A lane reads up to kMost of them before it writes any.
    template <int kLanes, int kMost, int kRuns, class F>
    __device__ __forceinline__ static void convert_in_groups(uint8_t* unit, int row, int lane, int side,
                                                             F read) {
        constexpr int kAtOnce = std::clamp(L::kValueWidth / (8 * kRuns * kLanes), 1, kMost);
#pragma unroll 1
        for (int first = lane / L::kOwnKeys; 8 * kRuns * first < L::width(side); first += kAtOnce * kLanes) {
            uint4 runs[kAtOnce][kRuns];
#pragma unroll
            for (int i = 0; i < kAtOnce; i++) read(first + i * kLanes, runs[i]);
#pragma unroll
            for (int i = 0; i < kAtOnce; i++) {
                const int offset = L::offset(row, kRuns * (first + i * kLanes));
#pragma unroll
                for (int j = 0; j < kRuns; j++)
                    *reinterpret_cast<uint4*>(unit + (offset ^ 16 * j)) = runs[i][j];
            }
        }
    }

    const Args& args_;
    const Item& item_;
    uint8_t* const raw_;
    int tile_;
    const int end_, committed_end_;
    unsigned unit_ = 0;  // counted from the first that `cells_` serves
    int raw_stage_ = 0;
    uint32_t cells_, later_cells_;
};

}  // namespace pydflash::cuda::attention
