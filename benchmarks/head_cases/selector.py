"""Time DFlash2's selector: hidden states to a chain of tokens."""

import argparse
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from head_cases import contest
from head_cases.contest import Case, Contender
from head_cases.matrix import Matrix
from head_cases.report import Report
from pydflash.bench.machine import Call, Machine
from pydflash.heads.head import Path
from pydflash.heads.selector import Selector

TOP_K = 16
SHAPES = {
    "qwen3.8-27b": (5120, 248320, 256, 8),
    "qwen3-4b": (2560, 151936, 256, 8),
    "muse-glimmer-30b": (6656, 202048, 256, 16),
    "qwen3.6-35b-a3b": (2048, 248320, 256, 8),
    "smollm2-135m": (576, 49152, 64, 8),
}
LEGEND = {
    "ours": "the fused path",
    "screened": "the fused path with screen=True",
    "ggml": "the path made of ggml's own ops",
    "torch": "PyTorch on the same weights, in bfloat16 on a GPU and float32 on the CPU",
    "torch-head": "PyTorch's head product alone",
    "numpy": "NumPy on the same weights in float32, on the CPU",
    "logits": "the fused path from ready logits",
    "torch-logits": "PyTorch from ready logits",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    contest.add_weight_arguments(parser, SHAPES, "HIDDENxVOCABxRANKxBLOCK")
    contest.add_arguments(parser, LEGEND)


def run(args: argparse.Namespace) -> Report:
    return contest.run(args, LEGEND, _cases)


def _cases(args: argparse.Namespace, machine: Machine) -> Iterator[Case]:
    names = ["smollm2-135m"] if machine.is_cpu else ["qwen3.8-27b", "qwen3-4b"]
    for name, (width, vocab, rank, block) in args.shapes or [(name, SHAPES[name]) for name in names]:
        # Logits have deviation 1 and the codebooks' term 0.3, so both take part in a choice.
        rest = [Matrix(machine, rank, width, "bf16", 0.3 * width**-0.5)]
        rest += [Matrix(machine, vocab, rank, "bf16", rank**-0.25, seed) for seed in (1, 2)]
        for type in args.types or ["bf16", "q8_0", *(["q6_k", "q4_k"] if width % 256 == 0 else [])]:
            weights = [Matrix(machine, vocab, width, type, width**-0.5), *rest]
            selector = cache(partial(_selector, machine, weights))
            for lanes in contest.lanes(args, machine):
                hidden, anchors = machine.random(lanes, block, width), machine.put(np.arange(lanes) % vocab)
                contenders = _contenders(machine, weights, selector, hidden, anchors)
                yield Case({"shape": name, "type": type, "lanes": lanes}, weights[0].nbytes, contenders)


def _selector(machine: Machine, weights: list[Matrix], path: Path, screen: bool = False) -> Selector:
    head, projection, pred, succ = (matrix.host if path == "ggml" else matrix.stored for matrix in weights)
    device = machine.device.name
    return Selector(head, projection, pred, succ, TOP_K, device=device, path=path, screen=screen)


def _contenders(
    machine: Machine, weights: list[Matrix], selector: Any, hidden: Any, anchors: Any
) -> list[Contender]:
    lanes, block, width = hidden.shape
    rows = hidden[:, 1:].reshape(-1, width)

    def call(method: Any, *inputs: Any) -> Call:
        out = machine.put(np.empty((lanes, block), np.int32))
        chains = out[:, 1:]

        def select() -> Any:
            method(*inputs, hidden, anchors, out=out)
            return chains

        return select

    def from_logits() -> Call:
        logits = (rows @ weights[0].values.T).reshape(lanes, block - 1, -1)
        return call(selector("fused").select_from_logits, logits)

    def values() -> list[Any]:
        return [rows, anchors, *(matrix.values for matrix in weights)]

    contenders = [
        Contender("ours", lambda: call(selector("fused").select_chains)),
        Contender("screened", lambda: call(selector("fused", screen=True).select_chains)),
        Contender("logits", from_logits),
        Contender("ggml", lambda: call(selector("ggml").select_chains), capturable=False),
    ]
    if contest.has_torch(machine):
        from head_cases import pytorch

        def engine(variant: str, from_logits: bool) -> Call:
            return pytorch.selector(variant, TOP_K, from_logits, *pytorch.tensors(values()))

        contenders.append(Contender("torch-head", lambda: pytorch.product(rows, weights[0].values)))
        for variant in pytorch.selector_variants(machine.is_cpu):
            contenders.append(Contender("torch", partial(engine, variant, False), variant))
            contenders.append(Contender("torch-logits", partial(engine, variant, True), variant))
    if machine.is_cpu:
        contenders.append(Contender("numpy", lambda: partial(_numpy, *values())))
    return contenders


def _numpy(rows: Any, anchors: Any, head: Any, projection: Any, pred: Any, succ: Any) -> Any:
    lanes = np.arange(len(anchors))
    logits = (rows @ head.T).reshape(len(lanes), -1, len(head))
    ids = np.argpartition(logits, -TOP_K)[..., -TOP_K:]
    unary = np.take_along_axis(logits, ids, -1)
    projected = (rows @ projection.T).reshape(len(lanes), -1, len(projection))
    chain = [anchors]
    for i in range(ids.shape[1]):
        scores = unary[:, i] + np.einsum("lr,lkr->lk", pred[chain[-1]] * projected[:, i], succ[ids[:, i]])
        chain.append(ids[lanes, i, scores.argmax(-1)])
    return np.stack(chain[1:], 1)
