// The GEMM on Hopper. Two warpgroups each decode a chunk of 64 rows of a tile into registers, and multiply it
// by up to 128 vectors with wgmma. A third fills two rings in shared memory, and runs ahead into the block's
// next tile. The two blocks of a cluster each fetch half of their activations for both.
#pragma once

#include "kernels/cuda/pass/gemm_tiles.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace pydflash::cuda {

constexpr int kWgmmaThreads = 384, kWgmmaConsumers = 32 * kGemmWarps;
constexpr int kMaxGemmStages = 8;

struct GemmBarriers {
    struct Ring {
        Mbarrier full[kMaxGemmStages], empty[kMaxGemmStages];
    } activations, weights;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

class WgmmaGemm {
public:
    __device__ __forceinline__ WgmmaGemm(const GemmArgs& args, uint8_t* shared)
        : args_(args),
          shared_(shared),
          barriers_(*reinterpret_cast<GemmBarriers*>(shared + args.barriers_offset)),
          warp_(__shfl_sync(kAllLanes, warp_id(), 0)) {}

    __device__ __forceinline__ void run() {
        if (threadIdx.x < kMaxGemmStages) {
            barriers_.activations.full[threadIdx.x].init(args_.choices.experts ? 64 : 1);
            barriers_.activations.empty[threadIdx.x].init(kWgmmaConsumers + kGemmWarps * (args_.cluster - 1));
            barriers_.weights.full[threadIdx.x].init(64);
            barriers_.weights.empty[threadIdx.x].init(kWgmmaConsumers);
        }
        sync_cluster();
        if (args_.choices.experts) pdl_wait();
        const GemmTiles tiles(args_);
        const int first = blockIdx.x / args_.cluster, step = gridDim.x / args_.cluster;
        if (warp_ < kGemmWarps) {
            asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
            if (warp_ >= 4) pass_turn();  // so that the first warpgroup starts
            for (int index = first; index < tiles.count(); index += step) multiply(tiles.at(index, member()));
            sync_cluster();  // a block's barriers must outlast the other block's arrivals
        } else {
            asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
            const int role = warp_ - kGemmWarps;
            if (role >= 2) {
                for (int index = first; index < tiles.count(); index += step)
                    fetch_weights(tiles.at(index, member()), role - 2);
            } else if (args_.choices.experts) {
                for (int index = first; index < tiles.count(); index += step)
                    gather_activations(tiles.at(index, member()), role);
            } else if (role == 0 && elected()) {
                pdl_wait();
                for (int index = first; index < tiles.count(); index += step)
                    fetch_activations(tiles.at(index, member()));
            }
            __syncwarp();
            sync_cluster();
        }
    }

private:
    __device__ __forceinline__ int member() const { return blockIdx.x & (args_.cluster - 1); }

    __device__ __forceinline__ static void sync_cluster() {
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    }

    __device__ __forceinline__ uint8_t* activation_stage() const {
        return shared_ + activations_.stage * kGemmSlabBytes;
    }

    // A chunk's scales come with its last slab.
    __device__ __forceinline__ float* scales(int stage) const {
        return reinterpret_cast<float*>(shared_ + args_.scales_offset) + stage * kGemmVectors;
    }

    __device__ __forceinline__ uint8_t* weight_stage(int warp) const {
        return shared_ + args_.weights_offset +
               (weights_.stage * kGemmWarps + warp) * args_.weight_stage_bytes;
    }

    // Calls fill(slab, barrier) for each slab of a chunk, once its stage is free.
    template <class Fill>
    __device__ __forceinline__ void each_free_stage(Fill fill) {
#pragma unroll
        for (int slab = 0; slab < Activations::kSlabs; slab++) {
            barriers_.activations.empty[activations_.stage].wait(activations_.parity ^ 1);
            fill(slab, barriers_.activations.full[activations_.stage]);
            activations_.advance(args_.activation_stages);
        }
    }

    // By one thread, which has only the time of four wgmma for each slab.
    __device__ __forceinline__ void fetch_activations(const GemmTile& tile) {
        static_assert(kGemmVectors == Activations::kGroup);
        constexpr int kScaleBytes = sizeof(float) * kGemmVectors;
        const int begin = part_start(args_, tile.first_part), end = part_start(args_, tile.end_part);
        const int bytes = GGML_PAD(tile.vectors, 8) * Activations::kVectorBytes;
        const int share = bytes / args_.cluster, own = member() * share;
        const uint8_t* from = args_.segments[tile.segment].activations +
                              tile.first_vector / kGemmVectors * Activations::group_bytes(args_.cols) +
                              begin * Activations::kChunkBytes;
#pragma unroll 1
        for (int chunk = begin; chunk < end; chunk++, from += Activations::kChunkBytes) {
            each_free_stage([&](int slab, Mbarrier& full) {
                const bool last = slab == Activations::kSlabs - 1;
                full.arrive_and_expect(bytes + (last ? kScaleBytes : 0));
                if (args_.cluster == 1) {
                    full.copy(activation_stage(), from + slab * Activations::kSlabBytes, bytes);
                } else {
                    full.copy_to_pair(activation_stage() + own, from + slab * Activations::kSlabBytes + own,
                                      share);
                }
                if (last)
                    full.copy(reinterpret_cast<uint8_t*>(scales(activations_.stage)),
                              from + Activations::kScalesOffset, kScaleBytes);
            });
        }
    }

    // An expert's vectors lie anywhere. Two warps take turns at four of them, with a lane for each unit.
    __device__ __forceinline__ void gather_activations(const GemmTile& tile, int turn) {
        constexpr int kCopies = kGemmVectors / 8, kAtOnce = 4;
        const int first_place = 4 * turn + lane_id() / 8, unit = lane_id() % 8,
                  scale_place = 32 * turn + lane_id();

        // Each lane looks up four of the tile's vectors, and the others ask it for them.
        int inputs[kGemmVectors / 32];
#pragma unroll
        for (int i = 0; i < kGemmVectors / 32; i++)
            inputs[i] = input_vector(args_, tile, min(32 * i + lane_id(), tile.vectors - 1));
        uint32_t units[kCopies], scale_offsets[2];
#pragma unroll
        for (int i = 0; i < kCopies; i++)
            units[i] = Activations::first_unit(
                args_.cols, __shfl_sync(kAllLanes, inputs[i / 4], first_place + i % 4 * 8), unit);
#pragma unroll
        for (int i = 0; i < 2; i++)
            scale_offsets[i] = Activations::first_scale(args_.cols, turn ? inputs[2 * i + 1] : inputs[2 * i]);

        const int begin = part_start(args_, tile.first_part), end = part_start(args_, tile.end_part);
        const uint8_t* from = args_.segments[tile.segment].activations + begin * Activations::kChunkBytes;
#pragma unroll 1
        for (int chunk = begin; chunk < end; chunk++, from += Activations::kChunkBytes) {
            each_free_stage([&](int slab, Mbarrier& full) {
                uint8_t* to = activation_stage() + Activations::unit_offset(first_place, unit);
#pragma unroll
                for (int i = 0; i < kCopies; i++) {
                    if (i % kAtOnce == 0 && 8 * i >= tile.vectors) break;
                    copy_async(to + 8 * i * Activations::kVectorBytes,
                               from + units[i] + slab * Activations::kSlabBytes, 16);
                }
#pragma unroll
                for (int i = 0; i < 2 && slab == Activations::kSlabs - 1; i++)
                    copy_word_async(scales(activations_.stage) + scale_place + 64 * i,
                                    from + scale_offsets[i]);
                full.expect_own_copies();
                full.arrive();
            });
        }
    }

    // A warp fetches the rows of one warpgroup.
    __device__ __forceinline__ void fetch_weights(const GemmTile& tile, int warpgroup) {
        const Source& source = args_.segments[tile.segment].source;
        const int begin = part_start(args_, tile.first_part), end = part_start(args_, tile.end_part);
        with_matmul_decoder(source.matrix.type, [&](auto decoder) {
            using C = GemmChunks<decltype(decoder)>;
            constexpr int kSteps = Activations::kSlabs / C::kSlabs;
#pragma unroll 1
            for (int step = begin * kSteps; step < end * kSteps; step++) {
                Mbarrier& full = barriers_.weights.full[weights_.stage];
                barriers_.weights.empty[weights_.stage].wait(weights_.parity ^ 1);
#pragma unroll 1
                for (int warp = 4 * warpgroup; warp < 4 * warpgroup + 4; warp++)
                    C::fetch(weight_stage(warp), full, source, tile.expert_row + tile.row + 16 * warp, step);
                __syncwarp();
                full.arrive();
                weights_.advance(args_.weight_stages);
            }
        });
    }

    // Every thread arrives in its own block, since racecheck does not see one lane speak for its warp.
    __device__ __forceinline__ void release_activations(int stage) {
        Mbarrier& empty = barriers_.activations.empty[stage];
        empty.arrive();
        if (lane_id() == 0 && args_.cluster > 1) empty.arrive_in_block(member() ^ 1);
    }

    // Decodes a chunk of this thread's rows, and gives their units.
    template <class D>
    __device__ __forceinline__ float2 decode_chunk(const MatmulSegment& segment, int chunk, unsigned lane,
                                                   uint32_t (&a)[4][4][4]) {
        using C = GemmChunks<D>;
        constexpr int kSteps = Activations::kSlabs / C::kSlabs;
        float2 units;
#pragma unroll
        for (int step = 0; step < kSteps; step++) {
            barriers_.weights.full[weights_.stage].wait(weights_.parity);
            const auto [upper, lower] =
                C::mine(weight_stage(warp_), segment.source, chunk * kSteps + step, lane);
#pragma unroll
            for (int slab = 0; slab < C::kSlabs; slab++)
                decode_weights<D>(upper, lower, slab, lane, shared_ + args_.table_offset, segment.bfloat_gain,
                                  a[step * C::kSlabs + slab]);
            units = weight_units<D>(upper, lower, segment.bfloat_gain);
            fence_async_proxy();
            barriers_.weights.empty[weights_.stage].arrive();
            weights_.advance(args_.weight_stages);
        }
        return units;
    }

    // The warpgroups take turns at the tensor cores: one decodes its next chunk while the other multiplies.
    __device__ __forceinline__ void wait_for_turn() const {
        asm volatile("bar.sync %0, %1;" ::"r"(2 + warp_ / 4), "n"(kWgmmaConsumers) : "memory");
    }
    __device__ __forceinline__ void pass_turn() const {
        asm volatile("bar.arrive %0, %1;" ::"r"(3 - warp_ / 4), "n"(kWgmmaConsumers) : "memory");
    }

    template <int kWidth>
    __device__ __forceinline__ void add_chunk(uint32_t (&a)[4][4][4], float2 units, float (&totals)[64]) {
        RingState states[Activations::kSlabs];
#pragma unroll
        for (RingState& state : states) {
            state = activations_;
            activations_.advance(args_.activation_stages);
        }
        float sums[64];
#pragma unroll
        for (int slab = 0; slab < Activations::kSlabs; slab++) {
            barriers_.activations.full[states[slab].stage].wait(states[slab].parity);
            if (args_.choices.experts) fence_async_proxy();
            if (slab == 0) wait_for_turn();
            start_swizzled_slab<kWidth>(sums, a[slab], shared_ + states[slab].stage * kGemmSlabBytes,
                                        /*add=*/slab > 0);
            if (slab == Activations::kSlabs - 1) pass_turn();
            if (slab == 2) {
                wait_for_products<2>();
                release_activations(states[0].stage);
            }
        }
        wait_for_products<2>();
        release_activations(states[1].stage);
        wait_for_products<1>();
        release_activations(states[2].stage);
        wait_for_products<0>();
#pragma unroll
        for (int i = 0; i < kWidth / 2; i++) asm volatile("" : "+f"(sums[i]));
#pragma unroll
        for (int i = 0; i < kWidth / 8; i++)
            add_chunk_sums(sums + 4 * i, units, scales(states[3].stage) + 8 * i, totals + 4 * i);
        fence_async_proxy();
        release_activations(states[3].stage);
    }

    template <class D>
    __device__ __forceinline__ void load_codebook() {
        if (table_bytes<D>() == 0 || table_type_ == D::kType) return;
        sync_first<kWgmmaConsumers>();
        fill_codebook<D>(shared_ + args_.table_offset, 32 * warp_ + lane_anew(), kWgmmaConsumers);
        sync_first<kWgmmaConsumers>();
        table_type_ = D::kType;
    }

    // There are no registers left for the sum of the parts so far, so each thread keeps it in shared memory.
    __device__ __forceinline__ void add_earlier_parts(int part, float (&totals)[64]) const {
        float4* const earlier = reinterpret_cast<float4*>(shared_ + args_.sums_offset) + threadIdx.x;
#pragma unroll
        for (int i = 0; i < 64 && part > 0; i += 4) {
            const float4 four = earlier[i / 4 * kWgmmaConsumers];
            totals[i] += four.x;
            totals[i + 1] += four.y;
            totals[i + 2] += four.z;
            totals[i + 3] += four.w;
        }
#pragma unroll
        for (int i = 0; i < 64 && part + 1 < args_.split; i += 4)
            earlier[i / 4 * kWgmmaConsumers] = {totals[i], totals[i + 1], totals[i + 2], totals[i + 3]};
    }

    __device__ __forceinline__ void multiply(const GemmTile& tile) {
        const MatmulSegment& segment = args_.segments[tile.segment];
        const ggml_type type = segment.source.matrix.type;
        with_matmul_decoder(type, [&](auto decoder) { load_codebook<decltype(decoder)>(); });
        const bool wide = __shfl_sync(kAllLanes, tile.vectors, 0) > kGemmVectors / 2;
#pragma unroll 1
        for (int part = tile.first_part; part < tile.end_part; part++) {
            float totals[64] = {};
            const int begin = part_start(args_, part), end = part_start(args_, part + 1);
#pragma unroll 1
            for (int chunk = begin; chunk < end; chunk++) {
                uint32_t a[4][4][4];
                float2 units;
                with_matmul_decoder(type, [&](auto decoder) {
                    units = decode_chunk<decltype(decoder)>(segment, chunk, lane_anew(), a);
                });
                wide ? add_chunk<128>(a, units, totals) : add_chunk<64>(a, units, totals);
            }
            if (args_.adds_parts) add_earlier_parts(part, totals);
            if (args_.adds_parts && part + 1 < args_.split) continue;
            for_each_result<16>(args_, tile, part, 16 * warp_, 0, [&](int i, float* at) { *at = totals[i]; });
        }
    }

    const GemmArgs& args_;
    uint8_t* const shared_;
    GemmBarriers& barriers_;
    const int warp_;
    RingState activations_, weights_;
    int table_type_ = -1;  // whose codebook is in shared memory
};

#endif

}  // namespace pydflash::cuda
