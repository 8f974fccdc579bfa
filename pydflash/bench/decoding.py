"""Runs ways of generating over the same prompts, and sums up what each achieved."""

import argparse
import itertools
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from pydflash.bench.report import describe, table
from pydflash.core.hardware import build_info
from pydflash.generation import Generator, GeneratorInfo
from pydflash.terminal import flags
from pydflash.terminal.console import note
from pydflash.terminal.progress import progress_bar

Prompts = Sequence[list[int]]


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    rounds: int
    decode_seconds: float | None  # None in a batch, where requests share their time
    prompt_seconds: float | None = None


Decoder = Callable[[Prompts], list[Answer]]


@dataclass(frozen=True)
class Figures:
    """An answer's first token comes from the prompt, so it counts only in `overall_tokens_per_second`."""

    mode: str
    tokens: int | None = None
    rounds: int | None = None
    tokens_per_round: float | None = None
    round_ms: float | None = None
    tokens_per_second: float | None = None
    overall_tokens_per_second: float | None = None
    same_texts: int | None = None
    error: str | None = None
    prompt_ms: float | None = None
    speed_up: float | None = None


_COLUMNS = {
    "mode": ("mode", ""),
    "tokens": ("tokens", ""),
    "tokens_per_round": ("a round", ".2f"),
    "round_ms": ("ms a round", ".2f"),
    "tokens_per_second": ("a second", ".1f"),
    "speed_up": ("speed-up", ".2f"),
    "overall_tokens_per_second": ("with prompts", ".1f"),
    "prompt_ms": ("ms a prompt", ".1f"),
    "same_texts": ("same texts", ""),
}


@dataclass(frozen=True)
class Summary:
    device: str
    prompts: int
    options: dict[str, Any]
    rows: list[Figures]

    def as_dict(self) -> dict[str, Any]:
        return {"benchmark": "generate", "build": build_info(), **asdict(self)}

    @property
    def failed(self) -> bool:
        return any(row.error for row in self.rows)

    def __str__(self) -> str:
        cells = [[header for header, _ in _COLUMNS.values()]]
        for row in map(asdict, self.rows):
            cells.append(
                ["" if row[key] is None else format(row[key], spec) for key, (_, spec) in _COLUMNS.items()]
            )
        title = (
            f"generate on {self.device}: {self.prompts} prompts, up to {self.options['max_tokens']} tokens, "
            f"temperature {self.options['temperature']:g}, warm"
        )
        notes = [
            "- a round, a second: the tokens after each answer's first, over their rounds and their time",
            "- speed-up: how many times as fast as off it generates; for a batch, by the figure with prompts",
            "- with prompts: all tokens, over the whole time on the clock",
            "- ms a prompt: until an answer's first token",
            f"- same texts: how many answers equal those of {self.rows[0].mode}",
            *(f"- {row.mode} failed: {row.error}" for row in self.rows if row.error),
        ]
        return "\n".join([title, "", table(cells), "", *notes])


def mode_options(mode: str) -> dict[str, Any]:
    """The options of "off", "chain", "tree", "auto", or "tree:N" for a budget of N."""
    name, colon, budget = mode.partition(":")
    if name == "tree" and budget.isdecimal():
        return {"speculation": name, "tree_budget": int(budget)}
    if colon or name not in ("off", "chain", "tree", "auto"):
        raise ValueError(f"the mode {mode!r} is not off, chain, tree, tree:N or auto")
    return {"speculation": name}


def possible_modes(info: GeneratorInfo) -> list[str]:
    if info.chain_refusal:
        return []
    return ["chain", "auto"] if info.tree_refusal else ["chain", "tree", "auto"]


def settings(args: argparse.Namespace) -> tuple[dict[str, Any], Mapping[str, Any] | None, list[str]]:
    """The options that all modes share, the chat template's variables, and the modes that were asked for."""
    if args.reasoning_budget not in (None, -1):
        raise ValueError("a benchmark takes no --reasoning-budget")
    options: dict[str, Any] = dict(flags.request_options(args))
    if options["seed"] == -1:
        raise ValueError("--seed -1 would give each mode another text; name a seed")
    template = options.pop("chat_template_kwargs", None)
    asked = [*(args.modes or []), *([options.pop("speculation")] if args.speculation else [])]
    budgets = [(options | mode_options(mode)).get("tree_budget", 0) for mode in asked]
    args.tree_budget = max(budgets, default=args.tree_budget)  # The generator makes room for it.
    return options, template, asked


def encode(
    generator: Generator, texts: Sequence[str], template_kwargs: Mapping[str, Any] | None = None
) -> Prompts:
    """Each text as a user's message, or as it is if the target has no chat template."""
    if not generator.info.has_chat_template:
        return [generator.encode(text) for text in texts]
    return [generator.encode([{"role": "user", "content": text}], None, template_kwargs) for text in texts]


def ours(generator: Generator, options: Mapping[str, Any], batched: bool = False, label: str = "") -> Decoder:
    """Each pass starts with no memory of earlier ones, whose answers the lookup would otherwise know.

    A terminal shows a pass's progress under the `label`.
    """
    own = {**options, "cache_prompt": False}

    def alone(prompt: list[int]) -> Answer:
        start = time.perf_counter()
        out = generator.generate(prompt, **own)
        # Not stats.decode_seconds, which leaves out what Python spends between rounds.
        decode_seconds = time.perf_counter() - start - out.stats.prompt_seconds
        return Answer(out.tokens, out.stats.rounds, decode_seconds, out.stats.prompt_seconds)

    def together(prompts: Prompts) -> list[Answer]:
        requests = []
        try:
            for prompt in prompts:
                requests.append(generator.submit(prompt, **own))
            for request in progress_bar(label, "prompts", requests):
                while not request.done:
                    generator.step()
            outputs = [request.result() for request in requests]
        finally:
            for request in requests:
                request.cancel()
        return [Answer(out.tokens, out.stats.rounds, None) for out in outputs]

    def decode(prompts: Prompts) -> list[Answer]:
        own["cache_salt"] = uuid.uuid4().hex
        return together(prompts) if batched else list(map(alone, progress_bar(label, "prompts", prompts)))

    return decode


def race(decoders: Mapping[str, Decoder], prompts: Prompts, repeats: int, warm_up: int = 2) -> list[Figures]:
    """Each decoder's median pass over the prompts. They take turns, so that a drift affects all alike."""
    passes: dict[str, list[Figures]] = {mode: [] for mode in decoders}
    reference: list[Answer] = []
    count = itertools.count(1)
    for _ in range(repeats):
        for mode, decode in decoders.items():
            try:
                decode(prompts[:warm_up])
                start = time.perf_counter()
                answers = decode(prompts)
                seconds = time.perf_counter() - start
                if mode == next(iter(decoders)):
                    reference = answers
                figures = _figures(mode, answers, seconds, reference)
                progress = f"{figures.tokens} tokens in {seconds:.2f} s"
            except Exception as error:  # One mode's fault must not cost the others' figures.
                progress = describe(error)
                figures = Figures(mode, error=progress)
            note(f"[{next(count)}/{repeats * len(decoders)}] {mode}: {progress}")
            passes[mode].append(figures)
    return _with_speed_ups([_median(figures) for figures in passes.values()])


def _with_speed_ups(rows: list[Figures]) -> list[Figures]:
    """A mode is compared with "off", and its batch, such as "tree, 8 slots", with "off, 8 slots"."""
    by_mode, compared = {row.mode: row for row in rows}, []
    for row in rows:
        _, comma, batch = row.mode.partition(",")
        rate = "overall_tokens_per_second" if batch else "tokens_per_second"
        own, plain = getattr(row, rate), getattr(by_mode.get(f"off{comma}{batch}"), rate, None)
        compared.append(replace(row, speed_up=own / plain if own and plain else None))
    return compared


def _figures(mode: str, answers: list[Answer], seconds: float, reference: list[Answer]) -> Figures:
    tokens, rounds = sum(len(answer.tokens) for answer in answers), sum(answer.rounds for answer in answers)
    decoded, decode_seconds = tokens - len(answers), sum(answer.decode_seconds or 0 for answer in answers)
    timed = rounds and decode_seconds
    return Figures(
        mode,
        tokens,
        rounds,
        tokens_per_round=decoded / rounds if rounds else None,
        round_ms=decode_seconds / rounds * 1e3 if timed else None,
        tokens_per_second=decoded / decode_seconds if timed else None,
        overall_tokens_per_second=tokens / seconds,
        prompt_ms=sum(answer.prompt_seconds or 0 for answer in answers) / len(answers) * 1e3 or None,
        same_texts=sum(a.tokens == b.tokens for a, b in zip(answers, reference, strict=True))
        if reference
        else None,
    )


def _median(passes: list[Figures]) -> Figures:
    """A failed pass if there is one, else the middle one."""
    ranked = sorted(passes, key=lambda figures: figures.overall_tokens_per_second or 0)
    return ranked[0] if ranked[0].error else ranked[(len(ranked) - 1) // 2]
