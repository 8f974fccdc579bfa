"""Race pydflash against a stock build of the pinned llama.cpp, and give the floor beside each figure.

Both servers get the same flags and requests, with default settings but for the context and the slots. Flags
after -- go to both too. Most cases use random models, so compare the time of a round and not of a token.
"""

import argparse
import json
import signal
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path

from suite import cases
from suite.cases import Case
from suite.floors import Limits, measure_limits
from suite.runner import Result, Runner, random_files, write_missing
from suite.splits import Split
from suite.worker import Worker

from pydflash.bench.machine import find_device
from pydflash.bench.prompts import PROMPTS
from pydflash.core.hardware import Device
from pydflash.core.text import read_prompts
from pydflash.terminal.values import positive

COLUMNS = "{:15} {:16} {:>8} {:>10} {:>10} {:>6} {:>10}"


def own_measure(text: str) -> cases.Measure:
    measure = cases.Measure.parse(text)
    sizes = {"prompt": 1, "turn": 2, "round": 1, "clients": 1, "stall": 1, "prefix": 2, "restore": 1}
    sizes |= {"fill": 1, "load": 0, "chat": 0}
    if sizes.get(measure.kind) != len(measure.sizes) or min(measure.sizes, default=1) < 1:
        raise argparse.ArgumentTypeError(f"{text} is none of\n{cases.MEASURES}")
    return measure


def share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most 1")
    return float(text)


def parse_arguments() -> argparse.Namespace:
    groups = [
        textwrap.fill(" ".join(names), 100, initial_indent=f"  {group}: ", subsequent_indent="    ")
        for group, names in cases.GROUPS.items()
    ]
    epilog = "\n".join(
        [
            "cases, by group:",
            *groups,
            f"  others: {' '.join(cases.OTHERS)}",
            "",
            "measures, in ms:",
            cases.MEASURES,
        ]
    )
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "cases", nargs="*", default=["main", "types"], metavar="CASE", help="or a group (default: main types)"
    )
    add(
        "--stock",
        type=Path,
        metavar="FOLDER",
        help="holds llama-server, llama-bench and llama-batched-bench (default: measure pydflash alone)",
    )
    add("--folder", type=Path, help="keeps the random models for later runs (default: a temporary one)")
    add("--discard", action="store_true", help="delete each random model after its last case; they are large")
    add(
        "--write-ahead",
        action="store_true",
        help="write the next model during a case, if there are cores to spare",
    )
    add("-o", "--output", type=Path, metavar="FILE", help="append each result to it, as a line of JSON")
    add("--repeats", type=positive, default=3, help="long measures take a third as many (default: 3)")
    add("--timeout", type=positive, default=300, metavar="S", help="for a load or a request (default: 300)")
    add("-dev", "--device", default="auto", help="auto (default), cpu or cuda:N")
    add("-t", "--threads", type=positive, help="default: each side's own")
    add(
        "--bandwidth",
        type=float,
        metavar="GB/S",
        help="for the floors (default: measured; on a GPU, with PyTorch)",
    )
    add("--tflops", type=float, help="of float16 matmuls, likewise")
    add("--tiny", action="store_true", help="tiny models and short prompts, to try the suite itself")
    add = parser.add_argument_group("for the cases own and same-bits").add_argument
    add("-m", "--model", help="default: the default pair")
    add("-md", "--model-draft", help="a drafter, or none")
    add("-f", "--file", help="a prompt a line, or JSON Lines (default: the built-in prompts)")
    add("--measure", nargs="+", type=own_measure, help="default: chat")
    add(
        "--cached-experts",
        type=share,
        metavar="SHARE",
        help="give the GPU room for only this share of the experts",
    )

    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:cut])
    args.flags = sys.argv[cut + 1 :]
    args.cases = [name for given in args.cases for name in cases.GROUPS.get(given, [given])]
    if unknown := [name for name in args.cases if name not in cases.CASES]:
        parser.error(f"there is no case {unknown[0]!r}; --help lists them")
    for program in {cases.CASES[name].peer for name in args.cases} if args.stock else ():
        if program and not (args.stock / program).is_file():
            parser.error(f"{args.stock / program} does not exist; docs/benchmarks.md says how to build it")
    if len(args.measure or ()) > 1 and {"restore", "fill", "load"} & {one.kind for one in args.measure}:
        parser.error("restore, fill and load need processes of their own, so each must be the only --measure")
    args.texts = read_prompts(args.file) if args.file else PROMPTS
    return args


def chosen_case(name: str, args: argparse.Namespace) -> Case:
    case = cases.CASES[name]
    if name == "own" and args.cached_experts:
        case = replace(case, split=Split(cached_experts=args.cached_experts))
    if name == "own" and args.measure:
        peer = None if args.measure[0].kind in ("fill", "load") else case.peer
        return replace(case, measures=tuple(args.measure), peer=peer)
    return case.shrunk() if args.tiny else case


def with_models(chosen: list[Case], args: argparse.Namespace) -> Iterator[Case]:
    """Writes ahead of the case that it yields, and deletes behind it, as the flags ask."""
    with closing(Worker(args.timeout)) as writer:
        ahead: list[Future[None]] = []
        for index, case in enumerate(chosen):
            wait(ahead)  # If that failed, the case itself tries again and reports it.
            later = chosen[index + 1 :]
            own = set(random_files(case, args.folder).values())
            if args.write_ahead and later and own.isdisjoint(random_files(later[0], args.folder).values()):
                ahead = [writer.start(write_missing, later[0], args.folder)]
            yield case
            needed = {path for other in later for path in random_files(other, args.folder).values()}
            for path in own - needed if args.discard else ():
                path.unlink(missing_ok=True)


def device_and_limits(name: str, bandwidth: float | None, tflops: float | None) -> tuple[Device, Limits]:
    device = find_device(name)
    measured = Limits(None, None) if bandwidth else measure_limits(device.name)
    return device, Limits(
        bandwidth * 1e9 if bandwidth else measured.bytes_a_second, tflops * 1e12 if tflops else measured.flops
    )


def report(name: str, result: Result, device: Device, args: argparse.Namespace) -> None:
    ratio = result.ours / result.stock if result.ours and result.stock else None
    figures = [
        "" if x is None else f"{x:.{3 if x < 10 else 2}f}"
        for x in (result.ours, result.stock, ratio, result.floor)
    ]
    print(COLUMNS.format(name, result.measure, result.unit, *figures), flush=True)
    if args.output:
        row = {
            "case": name,
            **asdict(result),
            "ratio": ratio,
            "peer": cases.CASES[name].peer,
            "device": device.description,
        }
        with args.output.open("a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)


def main() -> int:
    args, failed = parse_arguments(), False
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no server is left running
    with ExitStack() as stack:
        if not args.folder:
            args.folder, args.discard = Path(stack.enter_context(tempfile.TemporaryDirectory())), True
        args.folder.mkdir(parents=True, exist_ok=True)
        # This process never touches the GPU, and the worker leaves it before a server starts.
        worker = stack.enter_context(closing(Worker(args.timeout)))
        device, limits = worker.call(device_and_limits, args.device, args.bandwidth, args.tflops)
        worker.close()
        args.device = device.name
        rates = [(limits.bytes_a_second, 1e9, "GB/s"), (limits.flops, 1e12, "TFLOP/s")]
        floors = " and ".join(f"{rate / scale:.0f} {unit}" for rate, scale, unit in rates if rate)
        print(
            f"{device.name} ({device.description}); floors {f'at {floors}' if floors else 'need --bandwidth'}"
        )
        print(
            COLUMNS.format("case", "measure", "unit", "pydflash", "llama.cpp", "ratio", "floor"), flush=True
        )

        chosen = [chosen_case(name, args) for name in args.cases]
        for name, case in zip(
            args.cases, stack.enter_context(closing(with_models(chosen, args))), strict=True
        ):
            start = time.monotonic()
            if case.peer not in ("llama-bench", None):
                worker.close()
            try:
                write_missing(case, args.folder)
                runner = Runner(case, args, worker)
                for result in runner.results(limits):
                    report(name, result, device, args)
                errors = runner.errors
            except Exception as error:
                errors = [f"{type(error).__name__}: {error}"]
            for message in errors:
                print(f"{name} failed: {message}", file=sys.stderr)
            print(f"({name} took {time.monotonic() - start:.0f} s)", file=sys.stderr, flush=True)
            failed |= bool(errors)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
