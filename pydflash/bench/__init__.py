"""`pydflash bench`: times the heads and generation beside other ways to do the same work."""

import json
from collections.abc import Sequence

from pydflash.bench import arctic, exact, generate, indices, markov, rounds, selector
from pydflash.terminal.console import explain, note
from pydflash.terminal.parser import Parser

BENCHMARKS = {
    "selector": selector,
    "markov": markov,
    "arctic": arctic,
    "indices": indices,
    "generate": generate,
    "round": rounds,
    "exact": exact,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one benchmark. The status is 1 if it could not start, or if one of its contenders failed."""
    parser = Parser(prog="pydflash bench", description="Measure pydflash on this machine.")
    commands = parser.add_subparsers(dest="benchmark", required=True)
    for name, module in BENCHMARKS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
        module.add_arguments(command)
    args = parser.parse_args(argv)

    try:
        report = BENCHMARKS[args.benchmark].run(args)
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        note(f"pydflash bench: error: {explain(error)}")
        return 1
    print(json.dumps(report.as_dict()) if args.json else report)
    return int(report.failed)
