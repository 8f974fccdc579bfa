"""Telling a call in the reasoning from the mere mention of its tags.

Some models call a tool without closing their reasoning, so llama.cpp's parsers end the reasoning at the first
tag that opens a call. Here that holds only if the reply ends with well-formed calls from that tag on.
"""

import re
import secrets
from collections.abc import Callable, Iterable

from pydflash.generation.chat.reader import Parser, is_json_object
from pydflash.generation.chat.request import Json
from pydflash.generation.chat.turn import Turn


class ReasoningParser:
    """Parses one reply as it grows. Tags that are only mentioned are masked while `parse` runs."""

    def __init__(self, turn: Turn, parse: Parser, is_allowed: Callable[[str], bool]) -> None:
        """`is_allowed` says whether a whole reply follows the request's rules for calls."""
        self._turn, self._parse, self._is_allowed = turn, parse, is_allowed
        self._tags, self._ends = _any_of(turn.call_tags), _any_of(turn.reasoning_ends)
        mark = secrets.token_hex(16)
        self._masks = {tag: f"{mark}{number:04}" for number, tag in enumerate(turn.call_tags)}
        self._undecided = 0
        """The tags before this place are known to be mentions."""

    def __call__(self, reply: str, partial: bool) -> Json | None:
        start = self._reasoning_start(reply)
        if start is None:
            return self._parse(reply, partial)
        closing = self._ends.search(reply, start)
        end = closing.start() if closing else len(reply)
        if not self._tags.search(reply, start, end):
            return self._parse(reply, partial)

        if not (closing and reply[closing.end() :].strip()):
            last = end if closing or not partial else self._unfinished_end(reply)
            for tag in self._tags.finditer(reply, max(start, self._undecided), end):
                calls = reply[tag.start() : last]
                if self._are_calls(reply[:start], calls, partial):
                    # Until the reply ends, more reasoning may still show that they are only a draft.
                    return self._parse_masked(reply, start, tag.start(), "" if partial else calls, partial)
                self._undecided = tag.end()
        return self._parse_masked(reply, start, end, reply[end:], partial)

    def _reasoning_start(self, reply: str) -> int | None:
        """Where the reasoning's text begins in the reply, if the reply has any."""
        tag = self._turn.reasoning_start
        _, opened, rest = self._turn.generation_prompt.partition(tag)
        if opened:
            return None if self._ends.search(rest) else 0
        return reply.index(tag) + len(tag) if reply.lstrip().startswith(tag) else None

    def _unfinished_end(self, reply: str) -> int:
        """Where a last piece of the reply begins that may grow into the end of the reasoning."""
        starts = (tag[:length] for tag in self._turn.reasoning_ends for length in range(len(tag)))
        return len(reply) - max(len(start) for start in starts if reply.endswith(start))

    def _are_calls(self, opening: str, text: str, partial: bool) -> bool:
        """Whether the text, in place of the reasoning, is calls and nothing else."""
        message, blank = self._parse(opening + text, partial), self._parse(opening, True) or {}
        if message is None or message["rest"].strip():
            return False
        if any(message.get(field, "").strip() != blank.get(field, "").strip() for field in _TEXT_FIELDS):
            return False
        arguments = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
        return partial or (
            bool(arguments)
            and all(map(is_json_object, arguments))
            and self._is_allowed(opening + self._turn.reasoning_ends[0] + text)
        )

    def _parse_masked(self, reply: str, start: int, end: int, rest: str, partial: bool) -> Json | None:
        masked = self._tags.sub(lambda tag: self._masks[tag[0]], reply[start:end])
        if message := self._parse(reply[:start] + masked + rest, partial):
            for field in message.keys() & _TEXT_FIELDS:
                for tag, mask in self._masks.items():
                    message[field] = message[field].replace(mask, tag)
        return message


_TEXT_FIELDS = {"reasoning_content", "content"}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))
