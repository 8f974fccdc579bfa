"""Time DSpark's greedy Markov chain: base logits to a chain of tokens."""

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
from pydflash.heads.markov import MarkovChain, MarkovSteps

SHAPES = {"qwen3-4b": (151936, 256, 7), "smollm2-135m": (49152, 64, 7)}
LEGEND = {
    "ours": "the fused path",
    "top-k": "the fused path with top_k=16",
    "ggml": "the path made of ggml's own ops",
    "torch": "PyTorch on the same weights, in bfloat16 on a GPU and float32 on the CPU",
    "sglang": "SGLang's markov_greedy_step_triton on the same weights in bfloat16, on a GPU",
    "numpy": "NumPy on the same weights in float32, on the CPU",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    contest.add_weight_arguments(parser, SHAPES, "VOCABxRANKxSTEPS")
    contest.add_arguments(parser, LEGEND)


def run(args: argparse.Namespace) -> Report:
    return contest.run(args, LEGEND, _cases)


def _cases(args: argparse.Namespace, machine: Machine) -> Iterator[Case]:
    default = "smollm2-135m" if machine.is_cpu else "qwen3-4b"
    for name, (vocab, rank, steps) in args.shapes or [(default, SHAPES[default])]:
        w1 = Matrix(machine, vocab, rank, "bf16", 1)
        for type in args.types or ["bf16", "q8_0"]:
            # Base logits have deviation 1 and the Markov term 0.2, so both take part in a choice.
            w2 = Matrix(machine, vocab, rank, type, 0.2 * rank**-0.5, seed=1)
            chain = cache(partial(_chain, machine, w1, w2))
            for lanes in contest.lanes(args, machine):
                base = Matrix(machine, lanes * steps, vocab, "f32", 1).values.reshape(lanes, steps, vocab)
                inputs = base, machine.put(np.arange(lanes) % vocab)
                contenders = _contenders(machine, w1, w2, chain, inputs, rank)
                # w2 counts once, since it may stay in the cache from step to step.
                yield Case({"shape": name, "type": type, "lanes": lanes}, w2.nbytes + base.nbytes, contenders)


def _chain(machine: Machine, w1: Matrix, w2: Matrix, path: Path) -> MarkovChain:
    first, second = (matrix.host if path == "ggml" else matrix.stored for matrix in (w1, w2))
    return MarkovChain(first, second, device=machine.device.name, path=path)


def _contenders(
    machine: Machine, w1: Matrix, w2: Matrix, chain: Any, inputs: tuple[Any, Any], rank: int
) -> list[Contender]:
    lanes, steps, _ = inputs[0].shape

    def ours(path: Path, top_k: int | None = None) -> Call:
        tokens = machine.put(np.empty((lanes, steps), np.int32))
        out = MarkovSteps(tokens, machine.put(np.empty((lanes, steps, rank), np.float32)))
        method, by_step = chain(path).run, tokens.T

        def walk() -> Any:
            method(*inputs, top_k=top_k, out=out)
            return by_step

        return walk

    def values() -> list[Any]:
        return [*inputs, w1.values, w2.values]

    contenders = [
        Contender("ours", partial(ours, "fused")),
        Contender("top-k", partial(ours, "fused", 16)),
        Contender("ggml", partial(ours, "ggml"), capturable=False),
    ]
    if contest.has_torch(machine):
        from head_cases import pytorch

        def sglang() -> Call:
            step = pytorch.sglang("dspark.dspark_draft_model").markov_greedy_step_triton
            return partial(_loop, step, *values())

        contenders.append(Contender("torch", lambda: partial(_loop, _step, *pytorch.tensors(values()))))
        if not machine.is_cpu and pytorch.has_sglang():
            contenders.append(Contender("sglang", sglang))
    if machine.is_cpu:
        contenders.append(Contender("numpy", lambda: partial(_loop, _step, *values())))
    return contenders


def _loop(step: Any, base: Any, anchors: Any, w1: Any, w2: Any) -> list[Any]:
    tokens = [anchors]
    for i in range(base.shape[1]):
        tokens.append(step(base_logits=base[:, i], prev_embeds=w1[tokens[-1]], w2_weight=w2))
    return tokens[1:]


def _step(base_logits: Any, prev_embeds: Any, w2_weight: Any) -> Any:
    return (base_logits + prev_embeds @ w2_weight.T).argmax(-1)
