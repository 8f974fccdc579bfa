"""Examines a tiny model of every architecture: `python -m tests.architectures.sweep`.

With `--write`, the results replace the table in docs/models.md.
"""

import argparse
import os
import re
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from tests.architectures.examine import Outcome, examine
from tests.architectures.models import Models, NoModelError
from tests.architectures.variants import VARIANTS

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
FAILURES = ("wrong", "no drafts", "aborted")
HEADER = "| Runs on | Why | Architectures |\n|---|---|---|\n"


def _write_and_examine(models, name, device, matrix_type, scales, prompt):
    try:
        path = models.write(name, matrix_type, scales)
    except NoModelError as error:
        if name in VARIANTS:
            raise
        return Outcome("no model", str(error))
    try:
        return examine(path, device, prompt, float32=matrix_type == "F32")
    finally:
        path.unlink()


def sweep(models, only="", device="cpu", matrix_type="F32", scales=False, prompt=40):
    """Each model's name and outcome. It runs in a process of its own, which an abort may end."""
    for name in filter(re.compile(only).search, models.names):
        with ProcessPoolExecutor(1, get_context("fork")) as child:
            work = child.submit(_write_and_examine, models, name, device, matrix_type, scales, prompt)
            try:
                yield name, work.result()
            except (BrokenProcessPool, RuntimeError, ValueError) as error:
                yield name, Outcome("aborted", str(error))


def table(outcomes):
    """Markdown, with the models that run grouped by their outcome."""
    groups = defaultdict(list)
    for name, outcome in outcomes.items():
        if outcome.verdict in ("exact", "fallback"):
            kernels = "pydflash's kernels" if outcome.verdict == "exact" else "ggml's"
            groups[kernels, outcome.reason].append(f"`{name}`")
    rows = sorted(groups.items(), key=lambda row: row[0][1])
    return HEADER + "".join(f"| {kernels} | {why} | {', '.join(names)} |\n" for (kernels, why), names in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the names of the models to run")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--type", default="F32", type=str.upper, help="of the matrices, such as q8_0")
    parser.add_argument("--scales", action="store_true", help="add the scales that NVFP4 and FP8 files have")
    parser.add_argument("--prompt", type=int, default=40, metavar="TOKENS")
    parser.add_argument("--write", action="store_true", help="update the manual")
    args = parser.parse_args()

    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"PYDFLASH_CACHE": folder, "GGML_NO_BACKTRACE": "1"}
        models = Models(Path(folder))
        for name, outcome in sweep(models, args.only, args.device, args.type, args.scales, args.prompt):
            outcomes[name] = outcome
            print(f"{name:24} {outcome.verdict:10} {outcome.reason}", flush=True)
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    if args.write:
        PAGE.write_text(PAGE.read_text().partition(HEADER)[0] + table(outcomes))
    return any(counts[verdict] for verdict in FAILURES)


if __name__ == "__main__":
    sys.exit(main())
