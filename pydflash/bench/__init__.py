"""`pydflash bench`: measures generation with a model on this machine."""

import json
from collections.abc import Mapping, Sequence
from types import ModuleType

from pydflash.bench import exact, generate, rounds
from pydflash.terminal.console import explain, note
from pydflash.terminal.parser import Parser

BENCHMARKS = {"generate": generate, "round": rounds, "exact": exact}


def main(argv: Sequence[str] | None = None) -> int:
    return run(
        Parser(prog="pydflash bench", description="Measure pydflash on this machine."), BENCHMARKS, argv
    )


def run(parser: Parser, benchmarks: Mapping[str, ModuleType], argv: Sequence[str] | None) -> int:
    """Runs the benchmark named in `argv`. The status is 1 if it could not start, or a part of it failed."""
    commands = parser.add_subparsers(dest="benchmark", required=True)
    for name, module in benchmarks.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
        module.add_arguments(command)
    args = parser.parse_args(argv)

    try:
        report = benchmarks[args.benchmark].run(args)
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        note(f"{parser.prog}: error: {explain(error)}")
        return 1
    print(json.dumps(report.as_dict()) if args.json else report)
    return int(report.failed)
