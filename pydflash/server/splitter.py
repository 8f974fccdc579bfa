"""Parting a model's text into reasoning, content and tool calls, the same however the text is cut."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from pydflash.server.tools import CALL, CALL_END, ToolCall

THINK, THINK_END = "<think>", "</think>"


class Text(NamedTuple):
    field: Literal["content", "reasoning_content"]
    text: str


Part = Text | ToolCall
State = Callable[[bool], Iterator[Part]]


class Splitter:
    """Holds back what may begin a tag, and the white space before it, until later text decides.

    `thinking` says that the prompt has opened the reasoning, and None leaves any reasoning in the content.
    Without `read_call`, calls stay there too, as does one that is malformed or never closed.
    """

    def __init__(self, thinking: bool | None, read_call: Callable[[str], ToolCall | None] | None) -> None:
        self._thinking, self._read_call = thinking, read_call
        self._state: State = self._in_content if thinking is None else self._at_start
        self._held = ""
        self._trimming = False  # whether white space that opens the field is dropped
        self._has_content = False
        self._searched = 0  # how much of a held call has no closing tag that ends it
        self.calls = 0

    def feed(self, text: str, last: bool) -> Iterator[Part]:
        self._held += text
        state = None
        while state != self._state:
            state = self._state
            yield from state(last)

    def _at_start(self, last: bool) -> Iterator[Part]:
        opening = self._held.lstrip()
        if opening.startswith(THINK):
            self._held, self._thinking = opening.removeprefix(THINK), True
        elif THINK.startswith(opening) and not last:
            return iter(())
        self._trimming = bool(self._thinking)
        self._state = self._in_reasoning if self._thinking else self._in_content
        return iter(())

    def _in_reasoning(self, last: bool) -> Iterator[Part]:
        end, found = _find(self._held, THINK_END, last)
        yield from self._release("reasoning_content", end)
        if found:
            self._held = self._held.lstrip().removeprefix(THINK_END)
            self._state, self._trimming = self._in_content, True

    def _in_content(self, last: bool) -> Iterator[Part]:
        end, found = _find(self._held, CALL, last) if self._read_call else (len(self._held), False)
        if last and not found and not self.calls:
            end = len(self._held)
        yield from self._release("content", end)
        if found:
            self._state, self._searched = self._in_call, 0

    def _in_call(self, last: bool) -> Iterator[Part]:
        """An argument may hold the closing tag, so a call ends at the first that makes it well formed."""
        assert self._read_call
        start = self._held.index(CALL) + len(CALL)
        while (end := self._held.find(CALL_END, self._searched)) >= 0:
            self._searched = end + len(CALL_END)
            if call := self._read_call(self._held[start:end]):
                self._held, self._state = self._held[self._searched :], self._in_content
                self._trimming = not self._has_content
                self.calls += 1
                yield call
                return
        if last:
            self._state = self._in_content
            yield from self._release("content", start)

    def _release(self, field: Literal["content", "reasoning_content"], end: int) -> Iterator[Text]:
        text, self._held = self._held[:end], self._held[end:]
        if text := text.lstrip() if self._trimming else text:
            self._trimming = False
            self._has_content |= field == "content"
            yield Text(field, text)


def _find(text: str, tag: str, last: bool) -> tuple[int, bool]:
    """Where the white space before the tag begins, or may yet, and whether the tag is there."""
    place = text.find(tag)
    if not (found := place >= 0):
        place = text.rfind("<")
        if last or place < 0 or not tag.startswith(text[place:]):
            place = len(text)
    return len(text[:place].rstrip()), found
