"""Time passes on the CPU by weight type, on a few random layers of SmolLM2-1.7B's shape.

A pass of 1 row is a plain step, one of 8 rows verifies a draft, and a longer one reads a prompt. With
--stock, llama-bench runs the same files. The last line is Q4_K with our kernels limited to AVX2.
"""

import argparse
import json
import os
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from suite import passes
from suite.worker import Worker

import pydflash
from pydflash.bench import pairs
from pydflash.bench.weights import TYPES
from pydflash.terminal.values import positive

REFERENCE = "q4_k"
TIMEOUT = 600  # seconds for one side of one line


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--stock",
        type=Path,
        metavar="FOLDER",
        help="holds llama-bench, from a stock build of the pinned llama.cpp",
    )
    add(
        "--types",
        nargs="*",
        choices=TYPES,
        default=["q3_k", "iq3_s", "iq2_xs"],
        metavar="TYPE",
        help="beside q4_k",
    )
    add("--layers", type=positive, default=6, help="of the model's 24; its head is cut down in proportion")
    add("--prompt", type=positive, default=512, help=f"tokens; more than {passes.MOST_DRAFTED_ROWS}")
    add("--repeats", type=positive, default=3)
    add("-t", "--threads", type=positive, default=len(os.sched_getaffinity(0)))
    add("--json", action="store_true")
    args = parser.parse_args()
    if args.prompt <= passes.MOST_DRAFTED_ROWS:
        parser.error(f"--prompt must be more than {passes.MOST_DRAFTED_ROWS}")
    return args


def our_passes(target: Path, limit: str, rows: list[int], repeats: int, threads: int) -> dict[str, Any]:
    """Needs a process of its own, since the kernels are chosen once."""
    if limit:
        os.environ["PYDFLASH_CPU_KERNELS"] = limit
    times = passes.our_passes(target, rows, repeats, "cpu", threads)
    return {"kernels": pydflash.build_info()["kernels"].split(",")[0], "ours_ms": times}


def measure(type: str, limit: str, args: argparse.Namespace) -> dict[str, Any]:
    rows = [1, 8, args.prompt]
    shape = pairs.Shape("qwen3", 2048, 8192, args.layers, 2048 * args.layers, 32, 32, 64)
    with tempfile.TemporaryDirectory() as folder, closing(Worker(TIMEOUT)) as worker:
        target = Path(folder) / "target.gguf"
        pairs.write_target(target, shape, type)
        line = {"type": type} | worker.call(our_passes, target, limit, rows, args.repeats, args.threads)
        if args.stock and not limit:
            command = [args.stock / "llama-bench", "-m", target, "-ngl", 0, "-t", args.threads]
            line["stock_ms"] = passes.llama_bench(list(map(str, command)), rows, args.repeats, TIMEOUT)
    return line


def describe(line: dict[str, Any], reference: dict[str, Any]) -> str:
    ours = line["ours_ms"]
    cells = [f"{time:8.1f}" for time in ours]
    for i, stock in enumerate(line.get("stock_ms", [])):
        cells[i] += f" /{stock:7.1f} ={ours[i] / stock:5.2f}"
    ratios = f"{ours[1] / ours[0]:12.2f}{ours[2] / reference['ours_ms'][2]:15.2f}"
    return f"{line['type']:8}{line['kernels']:12}" + "".join(f"{cell:25}" for cell in cells) + ratios


def main() -> None:
    args = parse_arguments()
    if not args.json:
        sizes = "".join(f"{size:25}" for size in ("   1 row", "  8 rows", f"  prompt of {args.prompt}"))
        print(f"Milliseconds, ours / llama-bench's, for {args.layers} layers on {args.threads} threads")
        print(f"{'':20}{sizes}{'8 rows / 1':>12}{'prompt / Q4_K':>15}", flush=True)
    lines = []
    for type, limit in [(REFERENCE, ""), *((type, "") for type in args.types), (REFERENCE, "avx2")]:
        lines.append(measure(type, limit, args))
        if not args.json:
            print(describe(lines[-1], lines[0]), flush=True)
    if args.json:
        print(json.dumps(lines))


if __name__ == "__main__":
    main()
