"""The loss, and the drafter's picks. Both hold the logits of only a few rows at a time.

The head learns the target's K best tokens at each drafted position, sharpened towards its greedy pick.
The selector learns the same distribution over the head's K candidates, after the chat's true previous token.
Its scores include the head's logits, so the head also learns to leave to it what that token decides.
With a small corpus, the drafter also learns to predict the target's deepest features.
"""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pydflash.train.model import Drafter, soft_capped

TEACHER_TEMPERATURE = 0.6
_LEAST_CHANCE = 0.3  # that a position is taken to have, so that those after a mistake still learn


def chunk_rows(vocab: int, on_gpu: bool) -> int:
    """The most rows that have their logits at once."""
    return max(128, (1 << (27 if on_gpu else 23)) // vocab)


class Labels(NamedTuple):
    """The target's K best tokens [T, K] after each place of a batch, and their sharpened probabilities."""

    tokens: Tensor
    shares: Tensor


class Loss:
    """`multiplier` and `soft_cap` turn the products of the target's final hidden state into its logits."""

    def __init__(self, model: Drafter, multiplier: float, soft_cap: float) -> None:
        self._model, self._multiplier, self._soft_cap = model, multiplier, soft_cap
        self._wanted, self._head = (
            torch.compile(part, dynamic=False, disable=not model.head.is_cuda)
            for part in (self._wanted_tokens, self._head_gradient)
        )

    @torch.no_grad()
    def labels(self, final: Tensor) -> Labels:
        """From the target's states [T, H] after its final norm."""
        return Labels(*_in_chunks(self._model, self._wanted, final))

    def __call__(
        self, hidden: Tensor, labels: Labels, tokens: Tensor, before: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Numbers with the gradient of both cross-entropies, and the probabilities of the chat's own tokens.

        `labels` and `tokens` [T] are a batch's. `hidden` [N, H] are the drafter's states at the positions
        that follow the places `before` [N].
        """
        model = self._model
        with torch.no_grad():
            wanted, shares = labels.tokens[before], labels.shares[before]
            gradient, logits, candidates = _in_chunks(model, self._head, hidden.detach(), wanted, shares)
            candidate_shares = ((candidates[..., None] == wanted[:, None]) * shares[:, None]).sum(-1)
        scores = (logits + model.candidate_selector(hidden, tokens[before], candidates)).log_softmax(-1)
        with torch.no_grad():
            probabilities = scores.exp()
            chances = (probabilities * (candidates == tokens.roll(-1)[before, None])).sum(-1)
            errors = probabilities * candidate_shares.sum(-1, keepdim=True) - candidate_shares
            gradient += self._through_head(errors, logits, candidates)
        return (hidden * gradient).sum(-1) - (candidate_shares * scores).sum(-1), chances

    def _wanted_tokens(self, final: Tensor) -> tuple[Tensor, Tensor]:
        """Their logits are worked out again in float32, since bfloat16 often gives the best two the same."""
        model = self._model
        _, tokens = model.candidates(model.products(final))
        logits = soft_capped((final[:, None] * model.head[tokens]).sum(-1) * self._multiplier, self._soft_cap)
        return tokens, (logits / TEACHER_TEMPERATURE).softmax(-1)

    def _head_gradient(self, hidden: Tensor, wanted: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The head's gradient for `hidden`; and the K candidates' logits and tokens.

        The head is frozen, so no backward pass needs the logits again.
        """
        model = self._model
        logits = model.logits(hidden)
        expected = self._through_cap(logits.softmax(-1), logits).to(model.head.dtype) @ model.head
        aimed = (self._through_cap(shares, logits.gather(1, wanted))[..., None] * model.head[wanted]).sum(1)
        return (expected - aimed) * model.shape.output_multiplier, *model.candidates(logits)

    def _through_head(self, gradient: Tensor, logits: Tensor, tokens: Tensor) -> Tensor:
        """Turns the gradient for the logits of `tokens` [N, K] into that for the hidden states."""
        head = self._model.head
        weights = self._through_cap(gradient, logits).to(head.dtype)
        rows = functional.embedding_bag(tokens, head, mode="sum", per_sample_weights=weights)
        return rows * self._model.shape.output_multiplier

    def _through_cap(self, gradient: Tensor, logits: Tensor) -> Tensor:
        cap = self._model.shape.soft_cap
        return gradient * (1 - (logits / cap).clamp(-1, 1).square()) if cap else gradient


def feature_errors(model: Drafter, hidden: Tensor, features: Tensor) -> Tensor:
    """How far `hidden` [N, H] is from predicting the target's `features` [N, H], in their own variance."""
    spread, mean = torch.std_mean(features.float(), 0)
    predicted = model.feature_head(functional.rms_norm(hidden, hidden.shape[-1:]))
    return (predicted - (features - mean) / spread.clamp(min=1e-6)).square().mean(-1)


def position_weights(chances: Tensor, inside: Tensor) -> Tensor:
    """Each position's share of the tokens that the blocks are expected to have accepted.

    Both are [blocks, positions]. A position counts only if it and all before it are accepted, so little is
    spent on those after a likely mistake.
    """
    reached = (_LEAST_CHANCE + (1 - _LEAST_CHANCE) * chances).cumprod(-1) * inside
    weights = reached.flip(-1).cumsum(-1).flip(-1)
    return weights / weights.sum().clamp(min=1)


def picks(model: Drafter, hidden: Tensor, previous: Tensor) -> Tensor:
    """The token [N] that a greedy chain takes at each row of `hidden` [N, H], after `previous` [N]."""
    logits, candidates = _in_chunks(model, lambda rows: model.candidates(model.logits(rows)), hidden)
    scores = logits + model.candidate_selector(hidden, previous, candidates)
    return candidates.gather(1, scores.argmax(1, keepdim=True))[:, 0]


def _in_chunks(model: Drafter, function: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> list[Tensor]:
    """The chunks are of one size, so a function is compiled once."""
    rows, most = len(inputs[0]), chunk_rows(model.shape.vocab, model.head.is_cuda)
    chunks = next(number for number in count(-(-rows // most)) if rows % number == 0)
    results = map(function, *(each.chunk(chunks) for each in inputs))
    return [torch.cat(parts) for parts in zip(*results, strict=True)]
