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

// For few rows, each block finds its own vectors.
struct ExpertGroup {
    int expert;
    int size;    // 0 if another leader has this vector in its group
    int member;  // lane i holds the group's vector i % 8, or the leader past the group's end
};

// Every eighth vector that chose an expert leads a group. A whole warp finds that of `leader`.
__device__ __forceinline__ ExpertGroup find_group(const Choices& choices, int vectors, int leader) {
    ExpertGroup group{choices.expert(leader), 0, leader};
    int before = 0;
    for (int first = 0; first < vectors && group.size < 8; first += 32) {
        const int vector = first + lane_id();
        const bool same = vector < vectors && choices.expert(vector) == group.expert;
        before += __popc(__ballot_sync(kAllLanes, same && vector < leader));
        for (uint32_t left = __ballot_sync(kAllLanes, same && vector >= leader); left && group.size < 8;
             left &= left - 1) {
            if (lane_id() % 8 == group.size++) group.member = first + __ffs(left) - 1;
        }
    }
    if (before % 8) group.size = 0;
    return group;
}

}  // namespace pydflash::cuda
