// The GEMM with mma.sync, for every GPU but Hopper. A warp multiplies 32 rows of a tile by 64 vectors. All
// warps fill the rings together, and meet once a slab.
#pragma once

#include "kernels/cuda/mma.cuh"
#include "kernels/cuda/pass/gemm_tiles.cuh"

namespace pydflash::cuda {

constexpr int kMmaThreads = 32 * kGemmWarps;

class MmaGemm {
public:
    __device__ __forceinline__ MmaGemm(const GemmArgs& args, uint8_t* shared)
        : args_(args),
          shared_(shared),
          barriers_(reinterpret_cast<Mbarrier*>(shared + args.barriers_offset)),
          warp_(__shfl_sync(kAllLanes, warp_id(), 0)) {}

    // A block has one tile.
    __device__ __forceinline__ void run() {
        if (threadIdx.x < args_.weight_stages) barriers_[threadIdx.x].init(kMmaThreads);
        pdl_wait();
        const GemmTiles tiles(args_);
        if (blockIdx.x >= tiles.count()) return;
        tile_ = tiles.at(blockIdx.x, 0);
        const auto input = [&](int place) {
            return input_vector(args_, tile_, min(place, tile_.vectors - 1));
        };
#pragma unroll
        for (int i = 0; i < kCopies; i++)
            units_[i] = Activations::first_unit(args_.cols, input(threadIdx.x / 8 + i * kMmaThreads / 8),
                                                threadIdx.x % 8);
        scale_ = Activations::first_scale(args_.cols, input(threadIdx.x));
        activations_ = segment().activations;
        next_slab_ = part_start(args_, tile_.first_part) * Activations::kSlabs;
        end_slab_ = part_start(args_, tile_.end_part) * Activations::kSlabs;
        __syncthreads();

#pragma unroll 1
        for (int part = tile_.first_part; part < tile_.end_part; part++) {
            float totals[2][32] = {};
            with_matmul_decoder(segment().source.matrix.type,
                                [&](auto decoder) { add_part<decltype(decoder)>(part, totals); });
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const auto each = [&](auto f) {
                    for_each_result<8>(args_, tile_, part, first_row() + 16 * half, first_place(), f);
                };
                if (args_.adds_parts && part > 0) each([&](int i, float* at) { totals[half][i] += *at; });
                each([&](int i, float* at) { *at = totals[half][i]; });
            }
        }
    }

private:
    static constexpr int kCopies = kGemmSlabBytes / 16 / kMmaThreads;
    static constexpr int kLoadsAhead = 2;  // of fragments of activations

    __device__ __forceinline__ const MatmulSegment& segment() const { return args_.segments[tile_.segment]; }
    __device__ __forceinline__ int first_row() const { return 32 * (warp_ % 4); }
    __device__ __forceinline__ int first_place() const { return 64 * (warp_ / 4); }

    // The scales of two chunks can be under way at once.
    __device__ __forceinline__ float* scales(int chunk) const {
        return reinterpret_cast<float*>(shared_ + args_.scales_offset) + chunk % 2 * kGemmVectors;
    }

    __device__ __forceinline__ uint8_t* weight_stage(int stage, int warp) const {
        return shared_ + args_.weights_offset + (stage * kGemmWarps + warp) * args_.weight_stage_bytes;
    }

    // It has no branch, so that its instructions can go between the products. Past the last slab it copies
    // nothing.
    __device__ __forceinline__ void fetch_activations() {
        const bool real = next_slab_ < end_slab_;
        const unsigned chunk = next_slab_ / Activations::kSlabs, slab = next_slab_ % Activations::kSlabs;
        const uint8_t* from = activations_ + chunk * Activations::kChunkBytes;
        uint8_t* to = shared_ + filled_stage_ * kGemmSlabBytes +
                      Activations::unit_offset(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
        for (int i = 0; i < kCopies; i++)
            copy_async_if(real, to + i * 16 * kMmaThreads,
                          from + (slab * Activations::kSlabBytes + units_[i]));
        copy_word_async(scales(chunk) + threadIdx.x, from + scale_,
                        real && slab == Activations::kSlabs - 1 && threadIdx.x < kGemmVectors);
        next_slab_++;
        filled_stage_ = next_stage(filled_stage_);
    }

    __device__ __forceinline__ int next_stage(int stage) const {
        return stage + 1 == args_.activation_stages ? 0 : stage + 1;
    }

    template <class C>
    __device__ __forceinline__ void fetch_weights(const Source& source, int step, int stage, unsigned lane) {
        if (step * C::kSlabs >= end_slab_) return;
        C::fetch(weight_stage(stage, warp_), barriers_[stage], source,
                 tile_.expert_row + tile_.row + 16 * warp_, step, lane);
        __syncwarp();
        barriers_[stage].arrive();
    }

    // A slab of weights goes with the next stage of activations, and the stage before that is refilled. The
    // weights do not change meanwhile, and saying so lets the compiler unpack a block's scales once.
    template <class C>
    __device__ __forceinline__ void add_step(const uint8_t* __restrict__ upper,
                                             const uint8_t* __restrict__ lower, unsigned lane,
                                             float (&sums)[2][32], float2 (&units)[2]) {
        using D = typename C::Decoder;
        const int apart = args_.weight_stage_bytes;
#pragma unroll
        for (int slab = 0; slab < C::kSlabs; slab++) {
            uint32_t a[2][4][4];
#pragma unroll
            for (int half = 0; half < 2; half++)
                decode_weights<D>(upper + half * apart, lower + half * apart, slab, lane,
                                  shared_ + args_.table_offset, segment().bfloat_gain, a[half]);
            if (slab > 0) meet();
            const uint8_t* activations = shared_ + next_stage(filled_stage_) * kGemmSlabBytes +
                                         first_place() * Activations::kVectorBytes;
            uint32_t b[16][4];
            const auto load_vectors = [&](int i) {
                load_fragments<false>(
                    activations + i % 8 * 8 * Activations::kVectorBytes + fragment_offset(i / 8), b[i]);
            };
#pragma unroll
            for (int i = 0; i < kLoadsAhead; i++) load_vectors(i);
#pragma unroll
            for (int i = 0; i < 16; i++) {
                if (i + kLoadsAhead < 16) load_vectors(i + kLoadsAhead);
                if (i == 1) {
                    fetch_activations();
                    commit_copies();
                }
#pragma unroll
                for (int j = 0; j < 4; j++)
                    mma(sums[j % 2] + i % 8 * 4, a[j % 2][i / 8 * 2 + j / 2], b[i][j / 2 * 2],
                        b[i][j / 2 * 2 + 1]);
            }
        }
#pragma unroll
        for (int half = 0; half < 2; half++)
            units[half] = weight_units<D>(upper + half * apart, lower + half * apart, segment().bfloat_gain);
    }

    // A warp that has no vectors only helps to fetch.
    __device__ __forceinline__ void pass_step(int slabs) {
#pragma unroll 1
        for (int slab = 0; slab < slabs; slab++) {
            if (slab > 0) meet();
            fetch_activations();
            commit_copies();
        }
    }

    // Waits until the next slab has come, and all warps are done with the one before it.
    // It has no branch, so that the assembler can put a slab's decoding between its products.
    __device__ __forceinline__ void meet(bool all_copies = false) const {
#if __CUDA_ARCH__ >= 800
        asm volatile(
            "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.wait_group 0; cp.async.wait_group 1; }" ::"r"(
                int{all_copies || args_.activation_stages == 2})
            : "memory");
#endif
        sync_first<kMmaThreads>();
    }

    // With two stages, the next step's weights come during this one. The smallest cards have room for one.
    template <class D>
    __device__ __forceinline__ void add_part(int part, float (&totals)[2][32]) {
        using C = GemmChunks<D>;
        constexpr int kSteps = Activations::kSlabs / C::kSlabs;
        const unsigned lane = lane_anew();
        const Source& source = segment().source;
        const bool ahead = !kSmallestCards || args_.weight_stages > 1;
        const int begin = part_start(args_, part), end = part_start(args_, part + 1);
        if (part == tile_.first_part) {
            if (ahead) fetch_weights<C>(source, begin * kSteps, 0, lane);
#pragma unroll 1
            for (int i = 1; i < args_.activation_stages; i++) {
                fetch_activations();
                commit_copies();
            }
            fill_codebook<D>(shared_ + args_.table_offset, 32 * warp_ + lane, kMmaThreads);
        }
#pragma unroll 1
        for (int chunk = begin; chunk < end; chunk++) {
            float sums[2][32] = {};
            float2 units[2] = {};
#pragma unroll 1
            for (int step = chunk * kSteps; step < (chunk + 1) * kSteps; step++) {
                if (!ahead) {
                    __syncthreads();
                    fetch_weights<C>(source, step, 0, lane);
                }
                meet(/*all_copies=*/C::kSlabs == 1);
                if (ahead) fetch_weights<C>(source, step + 1, weights_.stage ^ 1, lane);
                barriers_[weights_.stage].wait(weights_.parity);
                const auto [upper, lower] =
                    C::mine(weight_stage(weights_.stage, first_row() / 16), source, step, lane);
                if (first_place() < tile_.vectors) {
                    add_step<C>(upper, lower, lane, sums, units);
                } else {
                    pass_step(C::kSlabs);
                }
                weights_.advance(args_.weight_stages);
            }
#pragma unroll
            for (int i = 0; i < 16; i++)
                add_chunk_sums(sums[i % 2] + i / 2 * 4, units[i % 2],
                               scales(chunk) + first_place() + i / 2 * 8, totals[i % 2] + i / 2 * 4);
        }
    }

#if __CUDA_ARCH__ < 800
    static constexpr bool kSmallestCards = true;  // which also copy at once
#else
    static constexpr bool kSmallestCards = false;
#endif

    const GemmArgs& args_;
    uint8_t* const shared_;
    Mbarrier* const barriers_;
    const int warp_;
    GemmTile tile_;
    uint32_t units_[kCopies], scale_;  // where this thread's copies start
    unsigned next_slab_, end_slab_;    // to be fetched
    int filled_stage_ = 0;             // to be filled next. The one after it is the one to read
    const uint8_t* activations_;
    RingState weights_;
};

}  // namespace pydflash::cuda
