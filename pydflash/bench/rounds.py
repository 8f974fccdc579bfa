"""Time the draft and the target's pass by rows, beside stock ggml's kernels and the memory floor."""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pydflash.bench import pairs
from pydflash.bench.machine import open_machine
from pydflash.bench.report import table
from pydflash.core.hardware import build_info
from pydflash.formats.check import checked_header
from pydflash.formats.gguf_file import from_header
from pydflash.formats.model import Model
from pydflash.generation import Generator, GeneratorInfo
from pydflash.terminal import flags
from pydflash.terminal.values import positive

_WARM_UP_ROUNDS = 4  # ggml reaches full speed on a shape's third run.


@dataclass(frozen=True)
class Timing:
    """Median milliseconds."""

    draft_ms: float
    pass_ms: float
    round_ms: float


@dataclass(frozen=True)
class Row:
    mode: str
    rows: int
    floor: Timing | None
    ours: Timing | None  # None where the target cannot verify such a draft
    stock: Timing | None


@dataclass(frozen=True)
class Summary:
    device: str
    kernels: str
    context: int
    bandwidth: float | None
    recurrent_bytes: dict[str, int]
    rows: list[Row]
    failed: bool = False

    def as_dict(self) -> dict[str, Any]:
        return {"benchmark": "round", "build": build_info(), **asdict(self)}

    def __str__(self) -> str:
        parts, sides = ["draft", "pass", "round"], ["floor", "ours", "stock"]
        cells = [["mode", "rows", *(f"{part}: {side}" for part in parts for side in sides)]]
        for row in map(asdict, self.rows):
            times = [row[side] and row[side][f"{part}_ms"] for part in parts for side in sides]
            cells.append([row["mode"], str(row["rows"]), *(f"{ms:.2f}" if ms else "" for ms in times)])
        notes = [f"- ours: {self.kernels}", "- stock: the same rounds with PYDFLASH_KERNELS=off"]
        if self.bandwidth:
            notes.append(
                f"- floor: the weights that one row needs, at the {self.bandwidth / 1e9:.1f} GB/s measured"
            )
        else:
            notes.append("- floor: measuring a GPU's bandwidth needs PyTorch with CUDA")
        if any(self.recurrent_bytes.values()):
            sizes = ", ".join(f"{side} {size / 2**20:.0f} MiB" for side, size in self.recurrent_bytes.items())
            notes.append(f"- recurrent state: {sizes}")
        title = f"round on {self.device}: median milliseconds, after {self.context} tokens, warm"
        return "\n".join([title, "", table(cells), "", *notes])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--shape",
        choices=list(pairs.SHAPES),
        help="a random pair of this shape, written to a temporary folder",
    )
    add("--rows", type=positive, nargs="+", default=[1, 4, 8, 16, 32, 64], help="default: %(default)s")
    add(
        "--context",
        type=positive,
        default=128,
        metavar="N",
        help="tokens in the cache (default: %(default)s)",
    )
    add(
        "--rounds",
        type=positive,
        default=24,
        metavar="N",
        help="to take the median of (default: %(default)s)",
    )
    flags.add_model_flags(parser)


@contextmanager
def _without_our_kernels() -> Iterator[None]:
    before = os.environ.get("PYDFLASH_KERNELS", "on")
    os.environ["PYDFLASH_KERNELS"] = "off"
    try:
        yield
    finally:
        os.environ["PYDFLASH_KERNELS"] = before


def run(args: argparse.Namespace) -> Summary:
    if args.shape and (args.target or args.draft):
        raise ValueError("--shape makes its own pair, so it takes no -m or -md")
    widest = max(args.rows)
    options: dict[str, Any] = {"max_tree_budget": max(widest - 1, 1)}
    options["n_ctx"] = args.context + (args.rounds + _WARM_UP_ROUNDS + 2) * widest
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "the drafter is almost never right")  # The prompt is noise.
        if args.shape:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            args.target, args.draft = pairs.write_pair(folder, pairs.SHAPES[args.shape])
        elif args.target and not args.draft:
            options["draft"] = lambda tokens, budget: [0] * budget

        timings, infos = {}, {}
        for side, switch in ("ours", nullcontext()), ("stock", _without_our_kernels()):
            with switch, flags.make_generator(args, **options) as generator:
                info = infos[side] = generator.info
                prompt = np.random.default_rng(0).integers(info.vocab_size // 2, size=args.context).tolist()
                timings[side] = [_time(generator, prompt, rows, args.rounds) for rows in args.rows]

        info = infos["ours"]
        bandwidth = open_machine(info.device, repeats=5, cold=False).bandwidth()
        rows = [
            Row(_mode(info, count)["speculation"], count, _floor(info, count, bandwidth), ours, stock)
            for count, ours, stock in zip(args.rows, timings["ours"], timings["stock"], strict=True)
        ]
    kernels = flags.describe_kernels(info.kernels, info.inexact_reason)
    recurrent = {side: own.recurrent_bytes for side, own in infos.items()}
    return Summary(
        f"{info.device} ({info.device_description})", kernels, args.context, bandwidth, recurrent, rows
    )


def _mode(info: GeneratorInfo, rows: int) -> dict[str, Any]:
    if rows == 1:
        return {"speculation": "off"}
    if rows - 1 <= info.draft_max:
        return {"speculation": "chain", "draft_max": rows - 1}
    return {"speculation": "tree", "tree_budget": rows - 1}


def _time(generator: Generator, prompt: Sequence[int], rows: int, rounds: int) -> Timing | None:
    mode = _mode(generator.info, rows)
    if rows > 1 and getattr(generator.info, f"{mode['speculation']}_refusal"):
        return None
    stream = generator.stream(
        list(prompt), temperature=0.0, ignore_eos=True, max_tokens=-1, lookup_max=0, **mode
    )
    marks = []
    for _, chunk in zip(range(_WARM_UP_ROUNDS + rounds + 1), stream, strict=False):
        marks.append((chunk.stats.draft_seconds, chunk.stats.verify_seconds, time.perf_counter()))
    del stream  # which ends the request
    return Timing(*(1e3 * statistics.median(column) for column in np.diff(marks[_WARM_UP_ROUNDS:], axis=0).T))


def _floor(info: GeneratorInfo, rows: int, bandwidth: float | None) -> Timing | None:
    if not bandwidth:
        return None
    target = from_header(checked_header(info.target, "target"))
    head = target.tensors.get("output.weight", target.tensors["token_embd.weight"]).nbytes
    verify, draft = _layer_bytes(target) + head, 0.0
    if info.draft and rows > 1:
        drafter = from_header(checked_header(info.draft, "drafter"))
        draft = _layer_bytes(drafter) + (
            drafter.tensors["output.weight"].nbytes if "output.weight" in drafter.tensors else head
        )
    return Timing(*(1e3 * size / bandwidth for size in (draft, verify, draft + verify)))


def _layer_bytes(model: Model) -> float:
    """What one token reads of the layers: of the experts, only those that it chooses."""
    used, experts = (
        model.keys.get(f"{model.architecture}.{key}") for key in ("expert_used_count", "expert_count")
    )
    return sum(
        tensor.nbytes * (used / experts if used and experts and "_exps." in name else 1)
        for name, tensor in model.tensors.items()
        if name.startswith(("blk.", "fc."))
    )
