"""Train a drafter for a random model on a card with little free memory, and give the pace and the peak.

A random model writes noise, so this shows that the sizes fit and how fast the steps run, and nothing about
acceptance. Another process holds the rest of the GPU's memory.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

from suite.cases import RandomModel
from suite.crowding import with_free_memory
from suite.worker import Worker

from pydflash.bench import pairs
from pydflash.terminal.values import positive
from pydflash.train import train
from pydflash.train.batches import Batch
from pydflash.train.inputs import choose_device
from pydflash.train.trainer import Trainer

_TIMEOUT = 120  # seconds, for a call in another process


@contextmanager
def timed_steps() -> Iterator[list[tuple[float, int]]]:
    """Collects when each step begins, and its tokens."""
    steps: list[tuple[float, int]] = []
    step = Trainer.step

    def timed(trainer: Trainer, batch: Batch, *others: Any) -> None:
        steps.append((time.perf_counter(), sum(len(chat.tokens) for chat in batch.chats)))
        step(trainer, batch, *others)

    with patch.object(Trainer, "step", timed):
        yield steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", choices=pairs.SHAPES, default="8b", help="of the target, in Q4_K (default: 8b)")
    add("--free", type=positive, default=23, metavar="GIB", help="to leave of the GPU (default: 23)")
    add("--steps", type=positive, default=200, help="the first one also compiles (default: 200)")
    add("--chats", type=positive, default=64, help="that the target writes (default: 64)")
    add("--folder", type=Path, help="for the temporary files, which are large")
    add("-dev", "--device", default="auto", help="auto (default), cpu or cuda:N")
    add("--tiny", action="store_true", help="a tiny model and short chats, to try the script itself")
    add("--json", action="store_true", help="print the figures as one object")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2, since a step is timed until the next begins")

    # This process starts CUDA only once the memory is held, so that it pays for that start as a user does.
    with closing(Worker(_TIMEOUT)) as worker:
        device = worker.call(choose_device, args.device)
    with (
        tempfile.TemporaryDirectory(dir=args.folder) as folder,
        with_free_memory(device, args.free, _TIMEOUT),
        timed_steps() as steps,
    ):
        target = Path(folder, "target.gguf")
        pairs.write_target(target, RandomModel(args.shape, tiny=args.tiny).sizes)
        result = train(
            target,
            Path(folder, "draft.gguf"),
            steps=args.steps,
            chats=args.chats,
            device=device,
            n_ctx=256 if args.tiny else None,
        )

    # In so short a run, compiling and the checkpoints take longer than the steps do.
    paces = [tokens / (end - start) for (start, tokens), (end, _) in pairwise(steps)]
    figures = {
        "weights": result.weights,
        "steps": result.steps,
        "tokens a second": round(result.training_tokens_per_second),
        "tokens a second in the median step": round(statistics.median(paces)),
        "peak MiB": result.peak_bytes >> 20,
    }
    print(json.dumps(figures) if args.json else "\n".join(f"{name}: {x:,}" for name, x in figures.items()))


if __name__ == "__main__":
    main()
