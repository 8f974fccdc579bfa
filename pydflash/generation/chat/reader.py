"""Turning a reply, as it comes, into pieces of reasoning, content and tool calls."""

import json
import secrets
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from pydflash.generation.chat.request import Json

Field = Literal["content", "reasoning_content"]
Parser = Callable[[str, bool], Json | None]
"""Reads a whole reply, or if the flag is true a partial one. None says that it breaks the format."""

# A parser reads the reply from its start, so it runs only when the reply has grown by this share.
_GROWTH = 1 / 1024


class Text(NamedTuple):
    field: Field
    text: str


class Call(NamedTuple):
    """A call begins."""

    number: int
    id: str
    name: str


class Arguments(NamedTuple):
    """A piece of a call's JSON."""

    number: int
    text: str


Part = Text | Call | Arguments


def is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text, strict=False), dict)
    except (ValueError, RecursionError):
        return False


class Reader:
    """Gives what each parse of the reply has more than the last."""

    def __init__(self, parse: Parser, *, may_call: bool = False, echo: bool = False) -> None:
        """The parser's message begins with what the prompt holds of it, which only `echo` gives again."""
        self._parse, self._may_call = parse, may_call
        self._pieces: list[str] = []
        self._length = self._parsed_length = 0
        self._broken = False
        prefill = {} if echo else parse("", False) or parse("", True) or {}
        self._given: dict[Field, str] = {
            "reasoning_content": prefill.get("reasoning_content", ""),
            "content": prefill.get("content", ""),
        }
        self._arguments: list[str] = []

    @property
    def called(self) -> bool:
        """Whether there were calls, and none was cut short."""
        return bool(self._arguments) and all(map(is_json_object, self._arguments))

    def feed(self, text: str, last: bool) -> list[Part]:
        if self._broken:
            return [Text("content", text)] if text else []
        self._pieces.append(text)
        self._length += len(text)
        if not last and self._length <= self._parsed_length * (1 + _GROWTH):
            return []
        reply, self._parsed_length = "".join(self._pieces), self._length
        self._pieces = [reply]
        if (message := self._parse(reply, not last)) is None:
            return self._give_up(reply)
        return [*self._texts(message, last), *self._calls(message.get("tool_calls", []), last)]

    def _texts(self, message: Json, last: bool) -> Iterator[Text]:
        """White space before a call, or at the reasoning's end, belongs to the markup."""
        for field, given in self._given.items():
            text = message.get(field, "")
            if field != "content" or (self._may_call and (not last or "tool_calls" in message)):
                text = text.rstrip()
            if len(text) > len(given) and text.startswith(given):
                self._given[field] = text
                yield Text(field, text[len(given) :])

    def _calls(self, calls: list[Json], last: bool) -> Iterator[Part]:
        for number, call in enumerate(calls):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if number == len(self._arguments):
                if len(arguments) < 2 and call is calls[-1] and not last:  # Its name may still grow.
                    return
                self._arguments.append("")
                yield Call(number, call.get("id") or f"call_{secrets.token_hex(12)}", name)
            given = self._arguments[number]
            if len(arguments) > len(given) and arguments.startswith(given):
                self._arguments[number] = arguments
                yield Arguments(number, arguments[len(given) :])

    def _give_up(self, reply: str) -> list[Part]:
        """From the end of what has been given, the reply is content as it stands."""
        self._broken = True
        given = self._given["content"] or self._given["reasoning_content"]
        return self.feed(reply.partition(given)[2] if given and given in reply else reply, False)
