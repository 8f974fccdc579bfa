"""The slots as clients see them.

The generator gives a request whichever of its slots suits the prompt. So a client's slot numbers are only
names for its last conversations, and each API key has its own. Each request's caches carry a label, by which
the generator finds them again.
"""

import itertools
from array import array
from collections import defaultdict
from typing import NamedTuple

_MOST_LABELS = 4096  # of one slot


class SlotText(NamedTuple):
    tokens: list[int]
    """A prompt with its images, and the reply."""
    salt: str | None
    label: int
    restored_with_images: bool = False
    """Then `tokens` end before the first image, since a file has no pixels."""

    @classmethod
    def restored(cls, tokens: list[int], salt: str, label: int) -> "SlotText":
        has_images = -1 in tokens
        return cls(tokens[: tokens.index(-1)] if has_images else tokens, salt, label, has_images)


def _common_length(first: list[int], second: list[int]) -> int:
    """By halving, which compares whole slices and not single tokens."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


class _Slot(NamedTuple):
    text: SlotText
    written_at: int
    labels: "array[int]"
    """Of the text and of its earlier versions."""


class SlotTexts:
    """Each client's conversations by slot, the one that has rested longest first."""

    def __init__(self, slots: int) -> None:
        self._count = slots
        self._slots = defaultdict[str | None, dict[int, _Slot]](dict)
        self._clock = itertools.count(1)

    def new_label(self) -> int:
        """Labels rise with time, and none is 0."""
        return next(self._clock)

    def newest_label(self, client: str | None, slot: int) -> int:
        """For an empty slot, one that no cache has."""
        text = self.get(client, slot)
        return text.label if text else self.new_label()

    def choose(self, client: str | None, prompt: list[int], label: int) -> int:
        """The slot whose text the prompt mostly continues. Or else it clears an empty one, or the idlest.

        A request does not continue a text that ended after it began. Those two only share a prefix.
        """
        slots = self._slots[client]
        shares = {
            slot: _common_length(text.tokens, prompt) / max(len(text.tokens), 1)
            for slot, (text, written_at, _) in slots.items()
            if written_at < label
        }
        if shares and max(shares.values()) > 0.5:
            return max(shares, key=shares.__getitem__)
        slot = min(set(range(self._count)) - slots.keys() or [next(iter(slots))])
        self.clear(client, slot)
        return slot

    def get(self, client: str | None, slot: int) -> SlotText | None:
        found = self._slots[client].get(slot)
        return found.text if found else None

    def clear(self, client: str | None, slot: int) -> list[int]:
        """Gives the labels of its text, and of that text's earlier versions."""
        found = self._slots[client].pop(slot, None)
        return list(found.labels) if found else []

    def put(self, client: str | None, slot: int, text: SlotText) -> None:
        before = self._slots[client].pop(slot, None)
        labels = before.labels if before else array("Q")
        labels.append(text.label)
        del labels[:-_MOST_LABELS]
        self._slots[client][slot] = _Slot(text, next(self._clock), labels)
