"""Time rounds beside llama.cpp's, on a random pair at a user's size.

Random drafts are rejected, so compare the milliseconds a round. The files take 5 to 18 GB while this runs.
"""

import argparse
import sys
import tempfile
from dataclasses import fields, replace
from pathlib import Path

import versus

from pydflash.bench import pairs
from pydflash.bench.prompts import PROMPTS

SIZES = [field.name for field in fields(pairs.Shape) if field.type is int]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", choices=list(pairs.SHAPES), default="8b", help="default: %(default)s")
    add("--folder", type=Path, help="where to write the files (default: the temporary folder)")
    add(
        "--set",
        nargs=2,
        action="append",
        default=[],
        metavar=("KEY", "N"),
        help=f"change one of {', '.join(SIZES)}",
    )
    versus.add_arguments(parser)
    parser.set_defaults(modes=["off", "chain"], n_predict=64)
    args = parser.parse_args()
    if unknown := dict(args.set).keys() - SIZES:
        parser.error(f"--set does not know {min(unknown)}")
    shape = replace(pairs.SHAPES[args.shape], **{key: int(value) for key, value in args.set})
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        return versus.compare(args, *pairs.write_pair(Path(folder), shape), PROMPTS[:2])


if __name__ == "__main__":
    sys.exit(main())
