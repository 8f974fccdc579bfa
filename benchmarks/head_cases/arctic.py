"""Time Arctic's LSTM speculator: a hidden state to a chain of tokens."""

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
from pydflash.heads.arctic import ArcticSpeculator
from pydflash.heads.head import Path

SHAPES = {"llama3.1-8b": (4096, 4096, 128256, 3), "smollm2-135m": (576, 128, 49152, 3)}
LEGEND = {
    "ours": "the fused path",
    "ggml": "the path made of ggml's own ops",
    "torch": "PyTorch on the same weights, in bfloat16 on a GPU and float32 on the CPU",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    contest.add_weight_arguments(parser, SHAPES, "HIDDENxWIDTHxVOCABxSTEPS")
    contest.add_arguments(parser, LEGEND)


def run(args: argparse.Namespace) -> Report:
    return contest.run(args, LEGEND, _cases)


def _cases(args: argparse.Namespace, machine: Machine) -> Iterator[Case]:
    default = "smollm2-135m" if machine.is_cpu else "llama3.1-8b"
    for name, (hidden_size, width, vocab, steps) in args.shapes or [(default, SHAPES[default])]:
        projections = [
            Matrix(machine, 4 * width, columns, "bf16", columns**-0.5, seed)
            for seed, columns in enumerate([hidden_size, width][:steps])
        ]
        embedding = Matrix(machine, vocab, width, "bf16", width**-0.5, seed=2)
        for type in args.types or ["bf16", "q8_0"]:
            head = Matrix(machine, vocab, width, type, width**-0.5, seed=3)
            matrices = {f"proj.{i}.weight": matrix for i, matrix in enumerate(projections)}
            matrices |= {"emb.0.weight": embedding, "head.0.weight": head}
            speculator = cache(partial(_speculator, machine, matrices, width, steps))
            floor = steps * head.nbytes + projections[0].nbytes + (steps - 1) * projections[-1].nbytes
            for lanes in contest.lanes(args, machine):
                inputs = machine.random(lanes, hidden_size), machine.put(np.arange(lanes) % vocab)
                contenders = [
                    Contender("ours", partial(_ours, machine, speculator, "fused", inputs)),
                    Contender("ggml", partial(_ours, machine, speculator, "ggml", inputs), capturable=False),
                ]
                if contest.has_torch(machine):
                    contenders.append(
                        Contender("torch", partial(_torch, machine, matrices, width, steps, inputs))
                    )
                yield Case({"shape": name, "type": type, "lanes": lanes}, floor, contenders)


def _norms(width: int) -> dict[str, np.ndarray]:
    parts = {"weight": np.ones(width, np.float32), "bias": np.zeros(width, np.float32)}
    return {f"{norm}.0.{part}": array for norm in ("ln", "cell_ln") for part, array in parts.items()}


def _speculator(
    machine: Machine, matrices: dict[str, Matrix], width: int, steps: int, path: Path
) -> ArcticSpeculator:
    tensors = {name: matrix.host if path == "ggml" else matrix.stored for name, matrix in matrices.items()}
    return ArcticSpeculator(
        tensors | _norms(width), method="lstm", n_predict=steps, device=machine.device.name, path=path
    )


def _ours(machine: Machine, speculator: Any, path: Path, inputs: tuple[Any, Any]) -> Call:
    head = speculator(path)
    out = machine.put(np.empty((len(inputs[0]), head.n_predict), np.int32))
    by_step = out.T

    def propose() -> Any:
        head.propose(*inputs, head.n_predict, out=out)
        return by_step

    return propose


def _torch(
    machine: Machine, matrices: dict[str, Matrix], width: int, steps: int, inputs: tuple[Any, Any]
) -> Call:
    from head_cases import pytorch

    weights = {name: matrix.values for name, matrix in matrices.items()}
    weights |= {name: machine.put(array) for name, array in _norms(width).items()}
    return pytorch.arctic(weights, steps, *inputs)
