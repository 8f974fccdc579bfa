"""The slots as clients see them.

The generator gives a request whichever of its slots suits the prompt. So a client's slot numbers are only
names for its last conversations, and each API key has its own.
"""

from collections import defaultdict
from typing import NamedTuple


class SlotText(NamedTuple):
    tokens: list[int]
    """A prompt with its images, and the reply."""
    salt: str | None
    restored_with_images: bool = False
    """Then `tokens` end before the first image, since a file has no pixels."""

    @classmethod
    def restored(cls, tokens: list[int], salt: str) -> "SlotText":
        has_images = -1 in tokens
        return cls(tokens[: tokens.index(-1)] if has_images else tokens, salt, has_images)


def _common_length(first: list[int], second: list[int]) -> int:
    """By halving, which compares whole slices and not single tokens."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


class SlotTexts:
    """Each client's conversations by slot, the one that has rested longest first."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._texts = defaultdict[str | None, dict[int, SlotText]](dict)

    def choose(self, client: str | None, prompt: list[int]) -> int:
        """The slot whose text the prompt mostly continues, or else an empty one, or else the idlest."""
        texts = self._texts[client]
        shares = {
            slot: _common_length(text.tokens, prompt) / max(len(text.tokens), 1)
            for slot, text in texts.items()
        }
        if shares and max(shares.values()) > 0.5:
            return max(shares, key=shares.__getitem__)
        return min(set(range(self._slots)) - texts.keys() or [next(iter(texts))])

    def get(self, client: str | None, slot: int) -> SlotText | None:
        return self._texts[client].get(slot)

    def pop(self, client: str | None, slot: int) -> SlotText | None:
        return self._texts[client].pop(slot, None)

    def put(self, client: str | None, slot: int, text: SlotText) -> None:
        self.pop(client, slot)
        self._texts[client][slot] = text
