"""Time reconstruct_indices_from_tree_mask on random trees, one a lane."""

import argparse
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from head_cases import contest
from head_cases.contest import Case, Contender
from head_cases.report import Report
from pydflash.bench.machine import Call, Machine
from pydflash.heads.tree import TreeIndices, reconstruct_indices_from_tree_mask
from pydflash.terminal.values import positive

LEGEND = {
    "ours": "our kernel",
    "scan": "a thread-a-node scan in CuPy that finds each parent only once, on a GPU",
    "numpy": "whole-array NumPy, on the CPU",
}

_SCAN = """
typedef long long i64;

extern "C" __global__ void scan(const bool * masks, const i64 * lengths, int n,
                                i64 * positions, i64 * index, i64 * child, i64 * sibling) {
    extern __shared__ int parents[];
    const i64 first = (i64) blockIdx.x * n;
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
        const bool * row = masks + (first + i) * n;
        int parent = -1, depth = 0;
        for (int j = 0; j < i; j++) {
            if (row[j]) {
                parent = j;
                depth++;
            }
        }
        parents[i] = parent;
        positions[first + i] = lengths[blockIdx.x] + depth;
        index[first + i] = first + i;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
        const int parent = parents[i];
        int next_child = -1, next_sibling = -1;
        for (int j = n - 1; j > i; j--) {
            if (parents[j] == i) next_child = j;
            if (parents[j] == parent && parent >= 0) next_sibling = j;
        }
        child[first + i] = next_child;
        sibling[first + i] = next_sibling;
    }
}
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nodes", nargs="+", type=positive, default=[64, 1024], metavar="N", help="tree sizes"
    )
    contest.add_arguments(parser, LEGEND)


def run(args: argparse.Namespace) -> Report:
    return contest.run(args, LEGEND, _cases)


def _cases(args: argparse.Namespace, machine: Machine) -> Iterator[Case]:
    for nodes in args.nodes:
        for lanes in args.lanes or [32]:
            inputs = machine.put(_masks(lanes, nodes)), machine.put(np.arange(100, 100 + lanes))
            contenders = [Contender("ours", partial(_ours, machine, *inputs))]
            if machine.has_graphs and find_spec("cupy"):
                contenders.append(Contender("scan", partial(_scan, machine, *inputs)))
            if machine.is_cpu:
                contenders.append(Contender("numpy", partial(_numpy, *inputs)))
            yield Case({"nodes": nodes, "lanes": lanes}, lanes * nodes * (nodes - 1) // 2, contenders)


def _masks(lanes: int, nodes: int) -> np.ndarray:
    rng, trees = np.random.default_rng(0), np.arange(lanes)
    masks = np.tile(np.eye(nodes, dtype=bool), (lanes, 1, 1))
    for node in range(1, nodes):
        masks[:, node] |= masks[trees, rng.integers(node, size=lanes)]
    return masks


def _outputs(machine: Machine, masks: Any) -> TreeIndices:
    lanes, nodes, _ = masks.shape
    shapes = [(lanes * nodes,), *[(lanes, nodes)] * 3]
    return TreeIndices(*(machine.put(np.empty(shape, np.int64)) for shape in shapes))


def _ours(machine: Machine, masks: Any, lengths: Any) -> Call:
    return partial(reconstruct_indices_from_tree_mask, masks, lengths, out=_outputs(machine, masks))


def _scan(machine: Machine, masks: Any, lengths: Any) -> Call:
    import cupy
    import torch

    kernel, out = cupy.RawKernel(_SCAN, "scan"), _outputs(machine, masks)
    lanes, nodes, _ = masks.shape

    def launch() -> Any:
        masks_at, lengths_at, *out_at = (np.uint64(tensor.data_ptr()) for tensor in (masks, lengths, *out))
        arguments = (masks_at, lengths_at, np.int32(nodes), *out_at)
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            kernel((lanes,), (min(nodes, 1024),), arguments, shared_mem=4 * nodes)
        return out

    return launch


def _numpy(masks: np.ndarray, lengths: np.ndarray) -> Call:
    lanes, nodes, _ = masks.shape
    below = np.tri(nodes, k=-1, dtype=bool)

    def first(cells: np.ndarray) -> np.ndarray:
        return np.where(cells.any(1), cells.argmax(1), -1)

    def reconstruct() -> list[np.ndarray]:
        ancestors = masks & below
        depths = np.count_nonzero(ancestors, axis=2)
        parents = np.where(depths, nodes - 1 - ancestors[..., ::-1].argmax(2), -1)
        siblings = (parents[:, :, None] == parents[:, None]) & below
        return [depths + lengths[:, None], np.arange(lanes * nodes), first(ancestors), first(siblings)]

    return reconstruct
