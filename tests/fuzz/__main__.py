"""Fuzzes the model loaders: `python -m tests.fuzz --seconds 600`. Repeat a finding with `--seeds N`."""

import argparse
import itertools
import os
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.fuzz.cases import Corpus

WORKED, REFUSED = 0, 10
SECONDS = 60
MEMORY_KB = 1 << 20


def run(corpus, seed):
    """Runs a case in a fork, which may abort. Returns "worked", "refused", or what is wrong."""
    pair, log = corpus.damaged(seed), corpus.folder / "log"
    if (child := os.fork()) == 0:
        try:
            os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
            signal.alarm(SECONDS)
            os._exit(WORKED if corpus.use(pair) else REFUSED)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    _, status, usage = os.wait4(child, 0)
    if (code := os.waitstatus_to_exitcode(status)) not in (WORKED, REFUSED):
        return f"ended with {code}\n{log.read_text(errors='replace')[-1500:]}"
    if usage.ru_maxrss > MEMORY_KB:
        return f"took {usage.ru_maxrss >> 10} MiB"
    return "worked" if code == WORKED else "refused"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="run just these, however long they take")
    options = parser.parse_args()
    os.environ["GGML_NO_BACKTRACE"] = "1"
    deadline, outcomes = time.monotonic() + options.seconds, Counter()
    timed = itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(options.start))
    with tempfile.TemporaryDirectory() as folder:
        corpus = Corpus(Path(folder))
        for seed in options.seeds or timed:
            if (outcome := run(corpus, seed)) not in ("worked", "refused"):
                print(f"seed {seed} {outcome}", flush=True)
                outcome = "findings"
            outcomes[outcome] += 1
    print(", ".join(f"{outcomes[name]} {name}" for name in ("worked", "refused", "findings")))
    return outcomes["findings"] > 0


sys.exit(main())
