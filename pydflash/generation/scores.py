"""The log-probabilities of a given text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pydflash.errors import BadValueError
from pydflash.generation.results import Stats, TokenLogprobs
from pydflash.generation.tokenizer import Prompt, Tokenizer

_LARGEST_EXPONENT = 709  # math.exp raises past it


@dataclass(frozen=True)
class Score:
    logprobs: list[TokenLogprobs]
    """Of each token that was scored, given all tokens before it."""
    stats: Stats

    @property
    def logprob(self) -> float:
        """The sum over those tokens."""
        return math.fsum(token.logprob for token in self.logprobs)

    @property
    def perplexity(self) -> float:
        mean_loss = -self.logprob / len(self.logprobs)
        return math.exp(mean_loss) if mean_loss < _LARGEST_EXPONENT else math.inf


def tokens_to_score(
    tokenizer: Tokenizer, prompt: Prompt, continuation: str | Sequence[int] | None
) -> tuple[list[int], int]:
    """All tokens, and the place of the first one to score."""
    context = tokenizer.encode(prompt, None, None)
    if continuation is None:
        tokens, start = context, 1
    elif isinstance(prompt, str) and isinstance(continuation, str):
        # A token may span the border, as " world" does for "Hello " and "world". It is scored too.
        tokens = tokenizer.encode(prompt + continuation, None, None)
        differing = (i for i, (a, b) in enumerate(zip(context, tokens, strict=False)) if a != b)
        start = next(differing, len(context))
    elif isinstance(continuation, str):
        tokens, start = context + tokenizer.tokenize(continuation, False, True), len(context)
    else:
        tokens, start = context + tokenizer.encode(continuation, None, None), len(context)
    if start == 0:
        raise BadValueError(
            "the continuation would hold the text's first token, which has no log-probability"
        )
    if start >= len(tokens):
        reason = (
            "the first token has no log-probability" if continuation is None else "the continuation is empty"
        )
        raise BadValueError(f"there is no token to score: {reason}")
    return tokens, start
