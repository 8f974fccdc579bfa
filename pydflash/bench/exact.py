"""Check that every mode, alone and in a batch, gives plain decoding's tokens and log-probabilities."""

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pydflash.bench import decoding
from pydflash.bench.prompts import PROMPTS
from pydflash.bench.report import table
from pydflash.core.hardware import build_info
from pydflash.core.text import read_prompts
from pydflash.generation import Generator, Output
from pydflash.terminal import flags
from pydflash.terminal.console import note

_SAMPLINGS = ["greedy", "seeded"]
_DEEPEST_COPY = 7


@dataclass(frozen=True)
class Row:
    sampling: str
    mode: str
    tokens: int
    accepted_tokens: int
    same_texts: int
    same_logprobs: int
    largest_difference: float  # between two log-probabilities, up to where the texts part


@dataclass(frozen=True)
class Summary:
    device: str
    kernels: str
    inexact_reason: str | None
    prompts: int
    options: dict[str, Any]
    rows: list[Row]

    @property
    def failed(self) -> bool:
        return any(row.same_logprobs < self.prompts for row in self.rows)

    def as_dict(self) -> dict[str, Any]:
        return {"benchmark": "exact", "build": build_info(), **asdict(self)}

    def __str__(self) -> str:
        cells = [
            ["sampling", "mode", "tokens", "accepted", "same texts", "same logprobs", "largest difference"]
        ]
        for row in self.rows:
            counts = row.tokens, row.accepted_tokens, row.same_texts, row.same_logprobs
            cells.append([row.sampling, row.mode, *map(str, counts), f"{row.largest_difference:.3g}"])
        title = f"exact on {self.device}: {self.prompts} prompts, up to {self.options['max_tokens']} tokens"
        notes = [
            f"- kernels: {flags.describe_kernels(self.kernels, self.inexact_reason)}",
            "- same texts: how many answers have the tokens of off, run alone",
            f"- same logprobs: and the same bits in each token's own and best {self.options['logprobs']}",
            "- some answers differ" if self.failed else "- all answers are equal",
        ]
        return "\n".join([title, "", table(cells), "", *notes])


class _Copier:
    """Drafts from known texts, so that a target without a drafter has drafts accepted and rejected too."""

    def __init__(self) -> None:
        self.texts: list[list[int]] = []

    def __call__(self, tokens: list[int], budget: int) -> tuple[list[int], list[int]]:
        known = next((text for text in self.texts if text[: len(tokens)] == tokens), [])
        right = known[len(tokens) :][: 1 + hash(tuple(tokens[-4:])) % _DEEPEST_COPY]
        nodes: list[int] = []
        parents: list[int] = []
        tip = -1
        for depth, token in enumerate(right):
            # The right token has a wrong sibling, which comes first at every third depth.
            wrong_first = (len(tokens) + depth) % 3 == 0
            nodes += [abs(token - 1), token] if wrong_first else [token, abs(token - 1)]
            parents += [tip, tip]
            tip = len(nodes) - (1 if wrong_first else 2)
        return nodes[:budget], parents[:budget]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--file", help="a prompt a line, or JSON Lines (default: a dozen built-in prompts)")
    add("--modes", nargs="+", metavar="MODE", help="chain, tree, tree:BUDGET or auto (default: all)")
    add("--sampling", nargs="+", choices=_SAMPLINGS, default=_SAMPLINGS, help="default: both")
    flags.add_model_flags(parser)
    flags.add_sampling_flags(parser)
    parser.epilog = "Here the defaults are -np 8, -c 8192, -n 256, --seed 0 and --logprobs 20."
    parser.set_defaults(n_parallel=8, n_ctx=8192, max_tokens=256, seed=0, logprobs=20)


def run(args: argparse.Namespace) -> Summary:
    texts = read_prompts(args.file) if args.file else PROMPTS
    options, template, asked = decoding.settings(args)
    options["cache_prompt"] = False
    copier, rows = _Copier(), []
    with flags.make_generator(
        args, **{"draft": copier} if args.target and not args.draft else {}
    ) as generator:
        info, prompts = generator.info, decoding.encode(generator, texts, template)
        modes = asked or decoding.possible_modes(info)
        # Each run is a name, the modes that its requests take in turn, and whether they run together.
        runs = [(mode, [mode], False) for mode in modes]
        if info.n_parallel > 1:
            runs.append((f"all, {info.n_parallel} slots", [*modes, "off"], True))
        if not runs:
            raise ValueError(f"there is nothing to compare in one slot, since {info.chain_refusal}")

        for sampling in args.sampling:
            own = options | ({"temperature": 0.0} if sampling == "greedy" else {})
            plain = _answers(generator, prompts, own, ["off"], together=False)
            copier.texts = [prompt + answer.tokens for prompt, answer in zip(prompts, plain, strict=True)]
            for name, taken, together in runs:
                rows.append(
                    _compare(sampling, name, _answers(generator, prompts, own, taken, together), plain)
                )
                note(f"{sampling}, {name}: {rows[-1].same_logprobs} of {len(prompts)} equal")
    device = f"{info.device} ({info.device_description})"
    return Summary(device, info.kernels, info.inexact_reason, len(prompts), options, rows)


def _answers(
    generator: Generator, prompts: decoding.Prompts, options: dict[str, Any], modes: list[str], together: bool
) -> list[Output]:
    requests = []
    for prompt, mode in zip(prompts, itertools.cycle(modes)):
        requests.append(generator.submit(prompt, **options | decoding.mode_options(mode)))
        while not together and generator.step():
            pass
    while generator.step():
        pass
    return [request.result() for request in requests]


def _compare(sampling: str, mode: str, answers: Sequence[Output], plain: Sequence[Output]) -> Row:
    pairs = list(zip(answers, plain, strict=True))
    return Row(
        sampling,
        mode,
        tokens=sum(len(answer.tokens) for answer in answers),
        accepted_tokens=sum(answer.stats.accepted_tokens for answer in answers),
        same_texts=sum(a.tokens == b.tokens for a, b in pairs),
        same_logprobs=sum(a.logprobs == b.logprobs for a, b in pairs),
        largest_difference=max(itertools.starmap(_largest_difference, pairs)),
    )


def _largest_difference(answer: Output, plain: Output) -> float:
    largest = 0.0
    for a, b in zip(answer.logprobs or [], plain.logprobs or [], strict=False):
        first, second = (dict([(own.token, own.logprob), *own.top]) for own in (a, b))
        largest = max(
            [largest, *(abs(first[token] - second[token]) for token in first.keys() & second.keys())]
        )
        if a.token != b.token:
            break
    return largest
