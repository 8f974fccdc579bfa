"""Chats as tokens, and how they are packed into the batch of a step.

A batch is one row of chats, end to end. It is cut into tiles. A fixed share of them get a fixed number of
anchors each, so every step has the same shapes.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np
from numpy.typing import NDArray

# Blocks that overlap teach much the same, so a step learns more from few anchors in much text.
TILE = 128
ANCHORS_PER_TILE = 32


def tiles_with_anchors(batch_size: int) -> int:
    """Some tiles lie within a prompt, where anchors would be wasted."""
    tiles = batch_size // TILE
    return tiles - tiles // 4


@dataclass(frozen=True)
class Chat:
    number: int
    """Its place in the corpus."""
    tokens: NDArray[np.int32]
    in_answer: NDArray[np.bool_]
    """Which tokens the assistant wrote. The first token is never one of them."""

    @property
    def prompt(self) -> NDArray[np.int32]:
        """The tokens before the first answer."""
        return self.tokens[: self.in_answer.argmax()]

    def cut(self, length: int) -> "Chat":
        return Chat(self.number, self.tokens[:length], self.in_answer[:length])

    def has_anchor(self) -> bool:
        return bool(anchor_mask(self.in_answer).any())


def anchor_mask(in_answer: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Where a round can start: at any token of an answer but its last."""
    return np.append(in_answer[:-1] & in_answer[1:], False)[: len(in_answer)]


class Batch:
    """`size` tokens, which is a multiple of `TILE`. Padding follows the last chat."""

    def __init__(self, chats: Sequence[Chat], size: int, number: int = 0) -> None:
        def joined(parts: list[NDArray[np.generic]]) -> NDArray[np.generic]:
            return np.pad(row := np.concatenate(parts), (0, size - len(row)))

        self.chats = chats
        self.number = number
        """Its place among a run's training batches."""
        self.tokens = joined([chat.tokens for chat in chats]).astype(np.int64)
        self.in_answer = joined([chat.in_answer for chat in chats]).astype(np.bool_)
        self.positions = joined([np.arange(len(chat.tokens)) for chat in chats]).astype(np.int64)
        """Of each token in its own chat."""

    def random_anchors(self, random: np.random.Generator) -> NDArray[np.int64]:
        """[tiles, ANCHORS_PER_TILE] places in the row, in the tiles that have the most of them in answers."""
        priority = (anchor_mask(self.in_answer) + random.random(len(self.tokens)) / TILE).reshape(-1, TILE)
        places = np.argsort(-priority)[:, :ANCHORS_PER_TILE]
        tiles = np.argsort(-np.take_along_axis(priority, places, 1).sum(1))
        return (places + TILE * np.arange(len(priority))[:, None])[tiles[: tiles_with_anchors(priority.size)]]

    def all_anchors(self) -> NDArray[np.int64]:
        """Every place once, as a few arrays of the same shape as `random_anchors`."""
        return (
            np.arange(len(self.tokens)).reshape(-1, TILE // ANCHORS_PER_TILE, ANCHORS_PER_TILE).swapaxes(0, 1)
        )

    def blocks(self, anchors: NDArray[np.int64], rows: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The places [..., rows] of each block, and which of those after the anchor are in its answer."""
        places = anchors[..., None] + np.arange(rows)
        inside = np.logical_and.accumulate(np.pad(self.in_answer, (0, rows))[places], axis=-1)
        return np.minimum(places, len(self.tokens) - 1), inside[..., 1:]


def training_batches(chats: Sequence[Chat], size: int, seed: Sequence[int]) -> Iterator[list[Chat]]:
    """Goes through the chats for ever, in a new order each time. A batch's last chat is cut to fit."""
    packed: list[Chat] = []
    room = size
    for epoch in count():
        for place in np.random.default_rng([*seed, epoch]).permutation(len(chats)):
            chat = chats[place]
            if len(chat.tokens) > room:
                start = chat.cut(room)
                yield [*packed, start] if start.has_anchor() else packed
                packed, room = [], size
            packed.append(chat)
            room -= len(chat.tokens)


def replayed(batches: Iterator[Batch], gaps: Sequence[int]) -> Iterator[tuple[Batch, Batch]]:
    """Each step's batch, and the next new one, which the target can read meanwhile.

    A batch comes again when each of `gaps` new ones have followed it. Its features stay in memory until
    then, so those steps cost the target nothing.
    """
    newest_first: deque[Batch] = deque(maxlen=1 + max(gaps, default=0))
    for batch, upcoming in pairwise(batches):
        newest_first.appendleft(batch)
        yield from ((newest_first[gap], upcoming) for gap in (0, *gaps) if gap < len(newest_first))


def whole_batches(chats: Sequence[Chat], size: int) -> Iterator[list[Chat]]:
    """Each chat once, and uncut."""
    packed: list[Chat] = []
    for chat in chats:
        if sum(len(other.tokens) for other in packed) + len(chat.tokens) > size:
            yield packed
            packed = []
        packed.append(chat)
    yield packed
