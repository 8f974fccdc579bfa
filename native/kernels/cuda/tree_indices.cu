// From tree masks to positions and links: one read of the lower triangle, then one backward sweep a tree.
#include "kernels/cuda/launchers.cuh"

namespace pydflash::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kLanesPerNode = 8;
constexpr int kNodesAtOnce = kThreads / kLanesPerNode;

// Eight lanes read a node's row. The first of them writes its position and index; all return its parent.
__device__ int read_node(const TreeIndices& args, int tree, int node) {
    const int64_t flat = static_cast<int64_t>(tree) * args.nodes + node;
    const uint8_t* row = args.mask + flat * args.nodes;
    const int me = threadIdx.x % kLanesPerNode, end = node < args.nodes ? node : 0;
    const int whole = reinterpret_cast<uintptr_t>(row) % 16 ? 0 : end / 16 * 16;
    int ancestors = 0, parent = -1;
#pragma unroll 4
    for (int first = 16 * me; first < whole; first += 16 * kLanesPerNode) {
        const uint4 cells = *reinterpret_cast<const uint4*>(row + first);
        const uint32_t words[4] = {cells.x, cells.y, cells.z, cells.w};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t set = __vsetne4(words[i], 0);
            ancestors += __popc(set);
            if (set) parent = first + 4 * i + (31 - __clz(set)) / 8;
        }
    }
    for (int i = whole + me; i < end; i += kLanesPerNode) {
        if (row[i]) ancestors++, parent = i;
    }
    for (int step = kLanesPerNode / 2; step; step /= 2) {
        ancestors += __shfl_xor_sync(kAllLanes, ancestors, step);
        parent = max(parent, __shfl_xor_sync(kAllLanes, parent, step));
    }
    if (me == 0 && node < args.nodes) {
        args.positions[flat] = args.lengths[tree] + ancestors;
        args.index[flat] = flat;
    }
    return parent;
}

// For trees that one block would take long to read. The parents wait in next_sibling.
__global__ void __launch_bounds__(kThreads) read_nodes(const TreeIndices args) {
    pdl_wait_and_trigger();
    const int tree = blockIdx.x, node = blockIdx.y * kNodesAtOnce + threadIdx.x / kLanesPerNode;
    const int parent = read_node(args, tree, node);
    if (threadIdx.x % kLanesPerNode == 0 && node < args.nodes) {
        args.next_sibling[static_cast<int64_t>(tree) * args.nodes + node] = parent;
    }
}

__global__ void __launch_bounds__(kThreads) link_nodes(const TreeIndices args) {
    __shared__ int16_t links[kMaxTreeNodes],
        first_child[kMaxTreeNodes];  // a link is a parent, then a sibling
    pdl_wait_and_trigger();
    const int64_t first = static_cast<int64_t>(blockIdx.x) * args.nodes;
    if (args.nodes <= kNodesAtOnce) {
        const int node = threadIdx.x / kLanesPerNode, parent = read_node(args, blockIdx.x, node);
        if (threadIdx.x % kLanesPerNode == 0) links[node] = parent, first_child[node] = -1;
    } else {
        for (int i = threadIdx.x; i < args.nodes; i += kThreads) {
            links[i] = args.next_sibling[first + i], first_child[i] = -1;
        }
    }
    __syncthreads();
    for (int group = (args.nodes - 1) / 32 * 32; group >= 0 && warp_id() == 0; group -= 32) {
        const int node = group + lane_id(), parent = node < args.nodes ? links[node] : -1;
        const unsigned family = __match_any_sync(kAllLanes, parent), later = family & (~1u << lane_id());
        links[node] = parent < 0 ? -1 : later ? group + __ffs(later) - 1 : first_child[parent];
        __syncwarp();
        if (parent >= 0 && lane_id() == __ffs(family) - 1) first_child[parent] = node;
        __syncwarp();
    }
    __syncthreads();
    for (int i = threadIdx.x; i < args.nodes; i += kThreads) {
        args.next_token[first + i] = first_child[i];
        args.next_sibling[first + i] = links[i];
    }
}

}  // namespace

void tree_indices(const Queue& queue, const TreeIndices& args) {
    if (args.nodes > kNodesAtOnce) {
        queue.launch(read_nodes, dim3(args.trees, ceil_div(args.nodes, kNodesAtOnce)), kThreads, 0, args);
    }
    queue.launch(link_nodes, args.trees, kThreads, 0, args);
}

}  // namespace pydflash::cuda
