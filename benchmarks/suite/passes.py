"""Measures without a server: ours through the Python API, and those of llama.cpp's own benchmarks."""

import json
import random
import statistics
import subprocess
from collections.abc import Sequence
from itertools import cycle, islice, pairwise
from pathlib import Path

import pydflash

from .cases import CLIENT_PROMPT, CLIENT_REPLY

MOST_DRAFTED_ROWS = 32


def our_passes(
    target: Path, rows: Sequence[int], repeats: int, device: str, threads: int | None
) -> list[float]:
    """Milliseconds for a pass of each size. Few rows are a round, with logits for all. Many are a prompt."""

    def draft(tokens: Sequence[int], budget: int) -> list[int]:
        return list(range(300, 300 + budget))

    def prompt(size: int) -> float:
        tokens = [random.randrange(300, 2000) for _ in range(size)]
        return generator.generate(tokens, max_tokens=1, temperature=0).stats.prompt_seconds

    def step(size: int) -> float:
        mode = {"speculation": "chain", "draft_max": size - 1} if size > 1 else {"speculation": "off"}
        stream = generator.stream([300] * 8, max_tokens=-1, temperature=0, ignore_eos=True, **mode)
        times = [chunk.stats.decode_seconds for chunk in islice(stream, 4 * repeats)]
        stream.close()
        return statistics.median(after - before for before, after in pairwise(times))

    with pydflash.Generator(
        target, draft, device=device, n_threads=threads, n_ctx=max(rows) + 824
    ) as generator:
        return [
            1e3 * (step(size) if size <= MOST_DRAFTED_ROWS else min(prompt(size) for _ in range(repeats)))
            for size in rows
        ]


def llama_bench(command: list[str], rows: Sequence[int], repeats: int, timeout: float) -> list[float]:
    """Milliseconds for a pass of each size. llama-bench computes the logits of the last row alone."""
    prompts = ",".join(str(size) for size in rows if size > 1)
    results = json.loads(
        _output([*command, "-p", prompts, "-n", "8", "-r", str(repeats), "-o", "json"], timeout)
    )
    times = {row["n_prompt"] or 1: min(row["samples_ns"]) / 1e6 / (row["n_gen"] or 1) for row in results}
    return [times[size] for size in rows]


def llama_batched_bench(command: list[str], clients: int, timeout: float) -> float:
    """Milliseconds for the work of `clients`, with no server and no sampler. The first run warms up."""
    flags = [
        "-npp",
        CLIENT_PROMPT,
        "-ntg",
        CLIENT_REPLY,
        "-npl",
        f"{clients},{clients}",
        "--output-format",
        "jsonl",
    ]
    lines = _output([*command, *map(str, flags)], timeout).splitlines()
    return 1e3 * min(json.loads(line)["t"] for line in lines if line.startswith("{"))


def same_bits(
    target: Path, draft: Path | None, texts: Sequence[str], device: str, threads: int | None, chats: int
) -> int:
    """Counts the later turns, two in each chat, that have the log-probabilities of a run with no cache."""

    def text(first: int, count: int) -> list[str]:
        return list(islice(cycle(texts), first, first + count))

    options, same = {"max_tokens": 200, "temperature": 0, "logprobs": 1}, 0
    with (
        pydflash.Generator(target, draft, device=device, n_threads=threads, n_ctx=4096) as warm,
        pydflash.Generator(target, draft, device=device, n_threads=threads, n_ctx=4096) as cold,
    ):
        for first in range(0, 3 * chats, 3):
            chat = [{"role": "system", "content": "\n".join(["Examples of tasks:", *text(first + 10, 6)])}]
            for turn, question in enumerate(text(first, 3)):
                chat.append({"role": "user", "content": question})
                cached = warm.generate(chat, **options)
                if turn:
                    same += cached.logprobs == cold.generate(chat, cache_prompt=False, **options).logprobs
                chat.append({"role": "assistant", "content": cached.text})
    return same


def _output(command: list[str], timeout: float) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with status {done.returncode}\n{done.stderr[-800:]}")
    return done.stdout
