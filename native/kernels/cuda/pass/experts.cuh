// Gathers the vectors that chose the same expert, so that its weights are read once for many of them.
#pragma once

#include "kernels/cuda/pass/launches.cuh"
#include "kernels/functions.h"

namespace pydflash::cuda {

// A product's choices: one vector of results for each of a row's `used` experts.
struct Choices {
    View ids;
    int experts, used;
    bool input_per_expert;
    const int32_t* places;

    static Choices of(const MatmulLaunch& product) {
        return {product.ids, product.experts, product.used, product.input_per_expert, product.places};
    }

    __device__ int expert(int vector) const {
        return as_index(*ids.at(vector / used, vector % used), experts);
    }
    // Which of the resident matrices is an expert's.
    __device__ int place(int expert) const { return places ? places[expert] : expert; }

    __device__ int input(int vector) const {
        return input_per_expert ? vector : static_cast<unsigned>(vector) / used;
    }
};

constexpr int kGemmVectors = 128;  // in a tile of the GEMM

// For wide passes: the vectors in the order of their experts, cut into tiles.
struct SortedChoices {
    struct alignas(16) Tile {
        int expert, first, count;  // the first is its place
    };

    Tile* tiles;
    int* tile_count;
    int* vectors;

    static int most_tiles(int experts, int vectors) {
        return std::min(vectors, experts + vectors / kGemmVectors);
    }

    static size_t bytes(int experts, int vectors) {
        return sizeof(Tile) * most_tiles(experts, vectors) + sizeof(int) * (1 + vectors);
    }

    static SortedChoices in(void* memory, int experts, int vectors) {
        Tile* tiles = static_cast<Tile*>(memory);
        int* count = reinterpret_cast<int*>(tiles + most_tiles(experts, vectors));
        return {tiles, count, count + 1};
    }
};

void launch_sort_choices(const Target& target, const Choices& choices, const SortedChoices& sorted);

// For few rows, each block finds its own vectors. Up to 8 that chose the same expert are a group.
struct ExpertGroup {
    int expert, size;
    int member;  // lane i holds the group's vector i % 8, or its first past the group's end
};

// Numbers the groups, so that blocks can be shared among them.
class ExpertGroups {
public:
    static constexpr int kMaxExperts = 2048;

    // By a whole block, which it takes past its PDL wait. `counts` is shared memory, with a place for each
    // expert.
    __device__ __forceinline__ ExpertGroups(const Choices& choices, int vectors, int* counts)
        : choices_(choices), vectors_(vectors), counts_(counts) {
        for (int expert = threadIdx.x; expert < choices.experts; expert += blockDim.x) counts[expert] = 0;
        __syncthreads();
        pdl_wait();
        for (int vector = threadIdx.x; vector < vectors; vector += blockDim.x)
            atomicAdd(counts + choices.expert(vector), 1);
        __syncthreads();

        // A lane looks after every 32nd expert, and the groups are numbered lane by lane.
        for (int expert = lane_id(); expert < choices.experts; expert += 32) end_ += groups_of(expert);
        const int own = end_;
        for (int step = 1; step < 32; step *= 2) {
            const int earlier = __shfl_sync(kAllLanes, end_, lane_id() - step);
            end_ += lane_id() >= step ? earlier : 0;
        }
        begin_ = end_ - own;
    }

    // Both by a whole warp.
    __device__ __forceinline__ int count() const { return __shfl_sync(kAllLanes, end_, 31); }

    __device__ __forceinline__ ExpertGroup at(int index) const {
        const bool owns = begin_ <= index && index < end_;
        int expert = lane_id(), skipped = index - begin_;
        for (; owns && skipped >= groups_of(expert); expert += 32) skipped -= groups_of(expert);
        const int owner = __ffs(__ballot_sync(kAllLanes, owns)) - 1;
        ExpertGroup group{__shfl_sync(kAllLanes, expert, owner), -8 * __shfl_sync(kAllLanes, skipped, owner)};
        for (int first = 0; first < vectors_ && group.size < 8; first += 32) {
            const int vector = first + lane_id();
            const bool same = vector < vectors_ && choices_.expert(vector) == group.expert;
            for (uint32_t left = __ballot_sync(kAllLanes, same); left && group.size < 8; left &= left - 1) {
                if (group.size == 0 || group.size == lane_id() % 8) group.member = first + __ffs(left) - 1;
                group.size++;
            }
        }
        return group;
    }

private:
    __device__ __forceinline__ int groups_of(int expert) const { return (counts_[expert] + 7) / 8; }

    const Choices& choices_;
    const int vectors_;
    const int* const counts_;
    int begin_, end_ = 0;  // of this lane's groups
};

}  // namespace pydflash::cuda
