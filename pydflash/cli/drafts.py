"""`--show-drafts`: the text, marked with what the drafter guessed."""

import codecs
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pydflash.generation import Chunk
from pydflash.heads.tree import Tree


class Styles(NamedTuple):
    """Formats for a piece of text."""

    accepted: str
    rejected: str
    corrected: str

    def legend(self) -> str:
        return " ".join(style.format(name) for name, style in self._asdict().items())


COLOURS = Styles("\x1b[32m{}\x1b[0m", "\x1b[31;9m{}\x1b[0m", "\x1b[33m{}\x1b[0m")
MARKS = Styles("[{}]", "{{-{}-}}", "{{+{}+}}")
_PLAIN = "{}"


def has_colour(asked: bool | None) -> bool:
    if asked is not None:
        return asked
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


class _Span(NamedTuple):
    style: str
    length: int
    """In characters of the text."""
    prefix: str = ""
    """What is shown before them, and is no part of the text."""


class DraftView:
    """Marks the chunks of one answer.

    A chunk's text may lag behind its tokens, and never holds a stop string. So the tokens are used only to
    queue spans, each with a style and a length, and the text is cut into those spans as it arrives.
    """

    def __init__(self, token_bytes: Callable[[int, bool], bytes], styles: Styles) -> None:
        self._token_bytes, self._styles = token_bytes, styles
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._spans: deque[_Span] = deque()

    def show(self, chunk: Chunk) -> str:
        self._spans.extend(self._measure(chunk))
        text, shown = chunk.text, ""
        while self._spans and (text or not self._spans[0].length):
            style, length, prefix = self._spans.popleft()
            piece, text = text[:length], text[length:]
            shown += prefix + (style.format(piece) if piece else "")
            if len(piece) < length:
                self._spans.appendleft(_Span(style, length - len(piece)))
        return shown + text

    def _measure(self, chunk: Chunk) -> Iterator[_Span]:
        accepted, own = chunk.tokens[: chunk.accepted], chunk.tokens[chunk.accepted :]
        yield _Span(self._styles.accepted, self._length(accepted))
        rejected = _branch_after(chunk.draft, accepted) if own and chunk.draft else []
        if rejected:
            guess = self._bytes(rejected, special=True).decode(errors="replace")
            yield _Span(
                self._styles.corrected, self._length(own), self._styles.rejected.format(_one_line(guess))
            )
        else:
            yield _Span(_PLAIN, self._length(own))

    def _length(self, tokens: list[int]) -> int:
        return len(self._decoder.decode(self._bytes(tokens, special=False)))

    def _bytes(self, tokens: list[int], special: bool) -> bytes:
        return b"".join(self._token_bytes(token, special) for token in tokens)


def _branch_after(tree: Tree, accepted: list[int]) -> list[int]:
    """The draft's first choices from where the accepted tokens end."""
    children: list[dict[int, int]] = [{} for _ in range(len(tree))]
    for node in range(1, len(tree)):
        children[tree.parents[node]].setdefault(int(tree.tokens[node]), node)
    node, branch = 0, []
    for token in accepted:
        node = children[node][token]
    while children[node]:
        token, node = next(iter(children[node].items()))
        branch.append(token)
    return branch


def _one_line(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
