"""Measure how memory grows with rounds and loads, and the drafter's cost with the context. Linux only."""

import argparse
import itertools
import json
import os
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pydflash
from pydflash.bench.machine import find_device
from pydflash.bench.prompts import PROMPTS
from pydflash.bench.report import table
from pydflash.terminal.values import positive

Load = Callable[..., pydflash.Generator]
Rows = Iterator[dict[str, float]]

READINGS = 5
GREEDY: dict[str, Any] = {"temperature": 0, "max_tokens": 96, "speculation": "chain", "ignore_eos": True}


def megabytes(device: str) -> dict[str, float]:
    """This process's resident memory, and what is in use on the GPU."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    used = {"host MB": pages * os.sysconf("SC_PAGE_SIZE") / 1e6}
    if device != "cpu":
        gpu = find_device(device)
        used["GPU MB"] = (gpu.memory_total - gpu.memory_free) / 1e6
    return used


def readings(unit: str, total: int, device: str, work: Callable[[int], int]) -> Rows:
    """Memory at even steps until `work`, which takes its turn and returns its units, has done `total`."""
    done = turn = 0
    while done < total:
        before, done, turn = done, done + work(turn), turn + 1
        if done * READINGS // total > before * READINGS // total:
            yield {unit: done} | megabytes(device)


def over_rounds(load: Load, device: str, total: int) -> Rows:
    def answer(turn: int) -> int:
        prompt = PROMPTS[turn // len(modes) % len(PROMPTS)]
        options: Any = GREEDY | {"speculation": modes[turn % len(modes)]}
        return generator.generate(prompt, **options).stats.rounds

    with load() as generator:
        modes = ["chain", "auto", "off"] + ([] if generator.info.tree_refusal else ["tree"])
        yield from readings("rounds", total, device, answer)


def over_loads(load: Load, device: str, total: int) -> Rows:
    def cycle(_: int) -> int:
        with load() as generator:
            generator.generate("Once upon a time", max_tokens=4, temperature=0, speculation="chain")
        return 1

    return readings("loads", total, device, cycle)


def over_context(load: Load, device: str, lengths: list[int]) -> Rows:
    """A generator sized for each length, and its median round. The target's own cache does grow."""
    for length in lengths:
        with load(n_ctx=length + 2 * GREEDY["max_tokens"]) as generator:
            text = generator.tokenize(" ".join(PROMPTS))
            prompt = (text * (length // len(text) + 1))[:length]
            stats = [chunk.stats for chunk in generator.stream(prompt, **GREEDY)]
            rounds = [(a, b) for a, b in itertools.pairwise(stats) if b.rounds > a.rounds]
            yield {
                "context": length,
                "draft ms": statistics.median(b.draft_seconds - a.draft_seconds for a, b in rounds) * 1e3,
                "verify ms": statistics.median(b.verify_seconds - a.verify_seconds for a, b in rounds) * 1e3,
                "draft weights MB": generator.info.draft_weight_bytes / 1e6,
                "draft cache MB": generator.info.draft_cache_bytes / 1e6,
            } | megabytes(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help="any of rounds, loads and context (default: all)")
    add("-m", "--model", help="default: the default target")
    add("-md", "--model-draft", help="default: the bundled drafter")
    add("-dev", "--device", default="auto")
    add("-t", "--threads", type=positive)
    add("--rounds", type=positive, default=10_000, help="default: %(default)s")
    add("--loads", type=positive, default=200, help="default: %(default)s")
    add("--context", nargs="+", type=positive, default=[800, 8000], help="default: %(default)s")
    add("--json", action="store_true")
    args = parser.parse_args()
    parts: dict[str, Callable[..., Rows]] = {
        "rounds": over_rounds,
        "loads": over_loads,
        "context": over_context,
    }
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"{min(unknown)!r} is not one of {', '.join(parts)}")

    warnings.simplefilter("ignore", pydflash.DraftWarning)
    device = find_device(args.device).name
    load = partial(
        pydflash.Generator, args.model, draft=args.model_draft, device=device, n_threads=args.threads
    )
    results = {}
    for part in args.parts or parts:
        rows = results[part] = list(parts[part](load, device, getattr(args, part)))
        if not args.json:
            print(
                table([list(rows[0]), *([f"{round(value, 2):g}" for value in row.values()] for row in rows)]),
                "\n",
                flush=True,
            )
    if args.json:
        print(json.dumps({"device": device, **results}))


if __name__ == "__main__":
    main()
