"""Time a head on random weights, beside other ways to do the same work."""

import sys
from collections.abc import Sequence

from head_cases import arctic, indices, markov, selector

from pydflash import bench
from pydflash.terminal.parser import Parser

BENCHMARKS = {"selector": selector, "markov": markov, "arctic": arctic, "indices": indices}


def main(argv: Sequence[str] | None = None) -> int:
    return bench.run(Parser(prog="heads.py", description=__doc__), BENCHMARKS, argv)


if __name__ == "__main__":
    sys.exit(main())
