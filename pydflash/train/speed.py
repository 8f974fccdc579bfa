"""Measures a new drafter's speed-up in the engine, on held-out prompts."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from math import nan
from pathlib import Path

from pydflash.errors import DraftWarning
from pydflash.generation import Generator, Options
from pydflash.generation.results import Output
from pydflash.train.batches import Chat
from pydflash.train.target import Target


@dataclass(frozen=True)
class Speed:
    """Of greedy decoding, one request at a time. The first three are tokens a second."""

    plain: float
    lookup: float
    """With the lookup alone, in `auto`."""
    drafter: float
    """With the drafter and the lookup, in `auto`."""
    chain_tokens_per_round: float
    """With the drafter's chain alone."""
    same_text: bool
    """Whether all four wrote the same tokens."""

    def describe(self) -> str:
        drafter, lookup = (
            f"{speed:.0f} ({speed / self.plain:.2f} x)" for speed in (self.drafter, self.lookup)
        )
        return (
            f"speed:   {self.plain:.0f} tokens a second plain, {lookup} with the lookup alone, "
            f"{drafter} with the drafter\n"
            f"engine:  {self.chain_tokens_per_round:.2f} tokens a round of a greedy chain; "
            + ("the text is the same" if self.same_text else "the text differs between the modes")
        )


def measure_speed(target: Target, drafter: Path, held_out: Sequence[Chat], n_ctx: int) -> Speed:
    count, longest = (16, 256) if target.on_gpu else (4, 64)
    prompts = [chat.prompt.tolist() for chat in held_out[:count]]

    def answers(generator: Generator, mode: str, options: Options) -> list[Output]:
        """A salt of its own keeps the lookup from copying the answers of another mode, or of the warm-up."""
        generator.defaults = {}
        options = options | Options(temperature=0, max_tokens=longest)
        generator.generate(prompts[0], **options | Options(cache_salt="warm-up", max_tokens=longest // 2))
        return generator.generate_batch(prompts, **options | Options(cache_salt=mode))

    def load(draft: Path | None, spec_type: str | None) -> Generator:
        return Generator(
            target.path,
            draft,
            device=target.device,
            n_ctx=n_ctx,
            n_threads=target.n_threads,
            spec_type=spec_type,
        )

    with load(None, "lookup") as generator:
        plain = answers(generator, "plain", Options(speculation="off"))
        lookup = answers(generator, "lookup", Options())
    # The warning about a poor drafter guesses at a cause that cannot be the one here.
    with load(drafter, None) as generator, warnings.catch_warnings(action="ignore", category=DraftWarning):
        drafted = answers(generator, "drafter", Options())
        chain = answers(generator, "chain", Options(speculation="chain", lookup_max=0))

    def tokens(outputs: list[Output]) -> int:
        return sum(output.stats.tokens - 1 for output in outputs)

    def per_second(outputs: list[Output]) -> float:
        return (
            tokens(outputs) / sum(output.stats.decode_seconds for output in outputs)
            if tokens(outputs)
            else nan
        )

    texts = [[output.tokens for output in outputs] for outputs in (plain, lookup, drafted, chain)]
    per_round = tokens(chain) / max(1, sum(output.stats.rounds for output in chain))
    return Speed(
        per_second(plain), per_second(lookup), per_second(drafted), per_round, texts.count(texts[0]) == 4
    )
