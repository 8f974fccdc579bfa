// Rings of shared memory that the warps which read them also fill.
#pragma once

#include "kernels/cuda/stream.cuh"

namespace pydflash::cuda {

// One warp's ring of stages, which runs ahead through its rows. Warps do not wait for each other here. Its
// functions take the matrix's Chunks, so that one kernel can serve several types.
template <int kWarps>
class Feed {
public:
    template <class C>
    __host__ __device__ static constexpr int bytes(int stages) {
        return kWarps * (stages * C::kWarpBytes + kMaxStages * sizeof(Mbarrier));  // a multiple of 128
    }

    __device__ __forceinline__ Feed(const Source& source, int stages) : source_(source), stages_(stages) {}

    // Weights do not depend on the kernel before, so this starts to fetch at once.
    template <class C>
    __device__ __forceinline__ void start(const TileScheduler<kWarps>& scheduler, uint8_t* shared) {
        const int stages = stages_;
        chunks_ = C::count(source_.matrix);
        const int warp = __shfl_sync(kAllLanes, warp_id(), 0);  // tells the compiler that all lanes agree
        ring_ = shared + warp * stages * C::kWarpBytes;
        arrivals_ = reinterpret_cast<Mbarrier*>(shared + kWarps * stages * C::kWarpBytes) + warp * kMaxStages;
        row_ = scheduler.first_row(0, warp);
        row_step_ = scheduler.first_row(1, warp) - row_;
        left_ = scheduler.tiles * chunks_;
#pragma unroll 1
        for (int i = 0; i < stages && lane_id() == 0; i++) arrivals_[i].init(32);
        __syncwarp();
#pragma unroll 1
        for (int i = 0; i < stages; i++) refill<C>();
        state_.parity = 0;
    }

    __device__ RingState state() const { return state_; }

    template <class C>
    __device__ __forceinline__ typename C::Mine wait(int chunk) const {
        if (!kHopper) wait_for_copies(stages_ - 1);
        arrivals_[state_.stage].wait(state_.parity);
        __syncwarp();
        return C::mine(ring_ + state_.stage * C::kWarpBytes, source_, chunk);
    }

    // Gives the stage that has been read to the next chunk, and moves on.
    template <class C>
    __device__ __forceinline__ void refill() {
        __syncwarp();
        if (left_ > 0)
            C::fetch(ring_ + state_.stage * C::kWarpBytes, arrivals_[state_.stage], source_, row_, chunk_);
        __syncwarp();
        arrivals_[state_.stage].arrive();
        if (!kHopper) commit_copies();
        left_--;
        if (++chunk_ == chunks_) chunk_ = 0, row_ += row_step_;
        state_.advance(stages_);
    }

private:
    const Source& source_;
    const int stages_;
    int chunks_;
    uint8_t* ring_;
    Mbarrier* arrivals_;
    int row_, row_step_, left_, chunk_ = 0;  // of the next fetch
    RingState state_;
};

// The operand's ring of slots, which all of a block's warps read. The last to be done with a slot refills it.
template <int kBytes, int kWarps>
class OperandFeed {
public:
    __host__ __device__ static constexpr int bytes(int slots) { return slots * kBytes + 128; }

    // `pieces` slots' worth make one pass over the operand. The block must meet before the first wait().
    __device__ __forceinline__ OperandFeed(const Pass& pass, uint8_t* shared, int slots, int pieces,
                                           int tiles)
        : operand_(reinterpret_cast<const uint8_t*>(pass.operand)),
          shared_(shared),
          pieces_(pieces),
          left_(pieces * tiles) {
#pragma unroll 1
        for (int slot = 0; slot < slots && threadIdx.x == 0; slot++) {
            state().readers[slot] = 0;
            state().arrivals[slot].init(1);
            state().departures[slot].init(32 * kWarps);
        }
        __syncwarp();
#pragma unroll 1
        for (int slot = 0; slot < slots; slot++) fetch(slot, threadIdx.x == 0);
        commit_copies();
        if (!kHopper) wait_for_copies(0);
    }

    // Without TMA, the weights' wait has covered this thread's share too.
    __device__ __forceinline__ const uint8_t* wait(RingState ring) const {
        kHopper ? state().arrivals[ring.stage].wait(ring.parity) : __syncthreads();
        return shared_ + 128 + ring.stage * kBytes;
    }

    // The count only picks who refills, so that nobody waits. The barrier orders the others' reads before
    // that.
    __device__ __forceinline__ void refill(RingState ring) {
        const auto [slot, parity] = ring;
        state().departures[slot].arrive();
        kHopper ? __syncwarp() : __syncthreads();
        bool last = false;
        if (kHopper && lane_id() == 0) {
            last = atomicInc(&state().readers[slot], kWarps - 1) == kWarps - 1;
            if (last) state().departures[slot].wait(parity);
        }
        fetch(slot, last);
    }

private:
    struct State {
        Mbarrier arrivals[kMaxStages], departures[kMaxStages];
        unsigned readers[kMaxStages];
    };

    __device__ State& state() const { return *reinterpret_cast<State*>(shared_); }

    __device__ __forceinline__ void fetch(int slot, bool issues_copy) {
        uint8_t* to = shared_ + 128 + slot * kBytes;
        const uint8_t* from = operand_ + piece_ * kBytes;
#if __CUDA_ARCH__ >= 900
        if (issues_copy && left_ > 0) {
            state().arrivals[slot].expect(kBytes);
            state().arrivals[slot].copy(to, from, kBytes);
            state().arrivals[slot].arrive();
        }
#else
        for (int i = 16 * threadIdx.x; i < kBytes && left_ > 0; i += 16 * 32 * kWarps)
            copy_async(to + i, from + i, 16);
#endif
        left_--;
        if (++piece_ == pieces_) piece_ = 0;
    }

    const uint8_t* operand_;
    uint8_t* shared_;
    const int pieces_;
    int left_, piece_ = 0;
};

}  // namespace pydflash::cuda
