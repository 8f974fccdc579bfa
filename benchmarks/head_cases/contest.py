"""What the kernel benchmarks share: their flags, and the loop that times and checks contenders."""

import argparse
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np

from head_cases.report import Report, Result, Row
from pydflash.bench.machine import Call, Machine, open_machine
from pydflash.bench.report import describe
from pydflash.bench.weights import TYPES
from pydflash.core.hardware import build_info
from pydflash.terminal.values import positive


@dataclass(frozen=True)
class Contender:
    """Of several contenders with one name, the table shows the fastest."""

    name: str
    prepare: Callable[[], Call]
    variant: str = ""
    capturable: bool = True


@dataclass(frozen=True)
class Case:
    """A row of the table. The first contender is ours, which the others are checked against."""

    labels: dict[str, str | int]
    floor_bytes: int
    contenders: list[Contender]


def add_arguments(parser: argparse.ArgumentParser, legend: Mapping[str, str]) -> None:
    add = parser.add_argument
    add("-dev", "--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--contenders", nargs="+", choices=list(legend), metavar="NAME", help="of %(choices)s (default: all)")
    add("--lanes", nargs="+", type=positive, metavar="N", help="batch sizes")
    add("--repeats", type=positive, default=7, metavar="N", help="timings to take the median of (default: 7)")
    add("--cache", choices=["cold", "warm"], default="warm", help="warm (default), or emptied before a call")
    add("--no-graph", action="store_true", help="time plain calls on a GPU too")


def add_weight_arguments(parser: argparse.ArgumentParser, shapes: Mapping[str, object], fields: str) -> None:
    """--shapes gives (name, sizes) pairs: a name from `shapes`, or sizes in the form of `fields`."""

    def shape(text: str) -> tuple[str, object]:
        sizes = text.split("x")
        if text not in shapes and len(sizes) != len(fields.split("x")):
            raise argparse.ArgumentTypeError(f"{text!r} is neither {fields} nor one of {', '.join(shapes)}")
        return text, shapes.get(text) or tuple(map(positive, sizes))

    parser.add_argument(
        "--shapes", nargs="+", type=shape, metavar="SHAPE", help=f"{', '.join(shapes)}, or {fields}"
    )
    parser.add_argument(
        "--types", nargs="+", type=str.lower, choices=TYPES, metavar="TYPE", help="of the head: %(choices)s"
    )


def lanes(args: argparse.Namespace, machine: Machine) -> Sequence[int]:
    return args.lanes or ((1, 8) if machine.is_cpu else (1, 8, 32))


def has_torch(machine: Machine) -> bool:
    """Whether PyTorch can compute on the machine's device."""
    return machine.has_graphs or (machine.is_cpu and find_spec("torch") is not None)


def run(
    args: argparse.Namespace,
    legend: Mapping[str, str],
    cases: Callable[[argparse.Namespace, Machine], Iterable[Case]],
) -> Report:
    machine = open_machine(args.device, args.repeats, args.cache == "cold")
    bandwidth = machine.bandwidth()
    wanted = {"ours", *(args.contenders or legend)}
    rows = []
    for case in cases(args, machine):
        contenders = [contender for contender in case.contenders if contender.name in wanted]
        if missing := set(args.contenders or ()) - {contender.name for contender in contenders}:
            name = min(missing)
            raise ValueError(
                f"{name} cannot run on this machine's {machine.device.name}. It is {legend[name]}"
            )
        floor = case.floor_bytes / bandwidth * 1e6 if bandwidth else None
        rows.append(Row(case.labels, floor, _time_contenders(machine, contenders, not args.no_graph)))
        print(rows[-1], file=sys.stderr, flush=True)
    ran = {result.contender for row in rows for result in row.results}
    return Report(
        benchmark=args.benchmark,
        device=f"{machine.device.name} ({machine.device.description})",
        build=build_info(),
        bandwidth=bandwidth,
        cache=args.cache,
        contenders={name: text for name, text in legend.items() if name in ran},
        rows=rows,
    )


def _time_contenders(machine: Machine, contenders: list[Contender], graphs: bool) -> list[Result]:
    results, ours = [], None
    for contender in contenders:
        in_graph = graphs and machine.has_graphs and contender.capturable
        result = Result(contender.name, contender.variant, "graph" if in_graph else "calls")
        results.append(result)
        try:
            seconds, parts = (machine.time_graph if in_graph else machine.time_calls)(contender.prepare())
            answer = np.concatenate([part.ravel() for part in parts]) if parts else None
            if contender is contenders[0]:
                ours = answer
            elif answer is not None and ours is not None:
                result.agreement = float(np.mean(answer == ours))
            result.us = seconds * 1e6
        except Exception as error:  # One contender's fault must not cost the others' figures.
            result.error = describe(error)
    return results
