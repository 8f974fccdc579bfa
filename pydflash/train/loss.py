"""The loss, and the drafter's picks. Both hold the logits of only a few rows at a time.

The head learns the target's own distribution at each drafted position, sharpened towards its greedy pick.
The selector learns the same distribution over the head's K candidates, after the chat's true previous token.
"""

import torch
from torch import Tensor

from pydflash.train.model import Drafter

TEACHER_TEMPERATURE = 0.6


def chunk_rows(vocab: int, on_gpu: bool) -> int:
    """How many rows have their logits at once."""
    return max(1, (1 << (26 if on_gpu else 23)) // vocab // 128) * 128


class Loss:
    """`multiplier` and `soft_cap` turn the products of the target's final hidden state into its logits."""

    def __init__(self, model: Drafter, multiplier: float, soft_cap: float) -> None:
        self._model, self._multiplier, self._soft_cap = model, multiplier, soft_cap
        self._rows = chunk_rows(model.shape.vocab, model.head.is_cuda)
        self._chunk = (
            torch.compile(self._head_chunk, dynamic=False) if model.head.is_cuda else self._head_chunk
        )

    def __call__(self, hidden: Tensor, final: Tensor, previous: Tensor, weights: Tensor) -> Tensor:
        """A number that has the gradient of the weighted sum of both cross-entropies.

        Each row is a drafted position. `hidden` [N, H] is the drafter's state there, and `final` [N, H] is
        the target's at the `previous` token [N].
        """
        with torch.no_grad():
            chunks = map(self._chunk, hidden.detach().split(self._rows), final.split(self._rows))
            gradient, logits, candidates, wanted = map(torch.cat, zip(*chunks, strict=True))
        scores = logits + self._model.candidate_selector(hidden, previous, candidates)
        losses = (hidden * gradient).sum(-1) - (wanted * scores.log_softmax(-1)).sum(-1)
        return (losses * weights).sum()

    def _head_chunk(self, hidden: Tensor, final: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The head's gradient for `hidden`; and the K candidates' logits, tokens and wanted probabilities.

        The head is frozen, so no backward pass needs the logits again.
        """
        model, shape = self._model, self._model.shape
        logits = model.logits(hidden)
        wanted = (model.head_logits(final, self._multiplier, self._soft_cap) / TEACHER_TEMPERATURE).softmax(
            -1
        )
        errors = (logits.softmax(-1) - wanted) * shape.output_multiplier
        if shape.soft_cap:
            errors = errors * (1 - (logits / shape.soft_cap).clamp(-1, 1).square())
        best, candidates = model.candidates(logits)
        return errors.to(model.head.dtype) @ model.head, best, candidates, wanted.gather(1, candidates)


def picks(model: Drafter, hidden: Tensor, previous: Tensor) -> Tensor:
    """The token [N] that a greedy chain takes at each row of `hidden` [N, H], after `previous` [N]."""
    rows = chunk_rows(model.shape.vocab, hidden.is_cuda)
    chunks = (model.candidates(model.logits(chunk)) for chunk in hidden.split(rows))
    logits, candidates = map(torch.cat, zip(*chunks, strict=True))
    scores = logits + model.candidate_selector(hidden, previous, candidates)
    return candidates.gather(1, scores.argmax(1, keepdim=True))[:, 0]
