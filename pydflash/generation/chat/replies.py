"""A chat's reply, as a whole and a round at a time."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pydflash.generation.chat.reader import Arguments, Call, Reader, Text, is_json_object
from pydflash.generation.results import Chunk, Output
from pydflash.generation.schema import is_pydantic_model

ChatFinishReason = Literal["stop", "length", "tool_calls"]


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]

    def result(self, content: object) -> dict[str, Any]:
        """The message that answers this call. Anything but a string is written as JSON."""
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": text}


class ToolCallDelta(NamedTuple):
    """What a round adds to a call."""

    number: int
    """The call's place in the reply."""
    id: str
    name: str
    arguments: str
    """The next piece of their JSON."""


@dataclass(frozen=True)
class ChatReply:
    content: str
    reasoning: str
    tool_calls: list[ToolCall]
    """A call that was cut short is left out."""
    finish_reason: ChatFinishReason
    output: Output
    """The text as the model wrote it, with its tokens, log-probabilities and stats."""
    _schema: Any = field(default=None, repr=False, compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the chat's next message."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": id,
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
                }
                for id, name, arguments in self.tool_calls
            ]
        return message

    @property
    def parsed(self) -> Any:
        """The content as an instance of the request's pydantic model, or as the JSON value of its schema.

        None if there was neither, or if the reply calls tools. Raises `ValueError` if the reply was cut
        short, or if the model's own validators refuse it.
        """
        if self._schema is None or self.tool_calls:
            return None
        if self.finish_reason == "length":
            raise ValueError(
                "the reply was cut short by max_tokens or by the context, so its JSON is not whole"
            )
        if is_pydantic_model(self._schema):
            return self._schema.model_validate_json(self.content)
        return json.loads(self.content)


@dataclass(frozen=True)
class ChatChunk:
    """What one round adds to a reply. Text that may be the start of a tag waits for a later chunk."""

    content: str
    reasoning: str
    tool_calls: list[ToolCallDelta]
    reply: ChatReply | None
    """The whole reply, in the last chunk."""
    raw: Chunk | Output
    """The round's text as the model wrote it, with its tokens, log-probabilities and stats."""


class ReplyReader:
    """Reads one reply. A whole output may stand in for its only chunk."""

    def __init__(self, reader: Reader, schema: Any, include_reasoning: bool) -> None:
        self._reader, self._schema, self._include_reasoning = reader, schema, include_reasoning
        self._calls: list[Call] = []
        self._parts: list[Text | Arguments] = []

    def read(self, new: Chunk | Output, output: Output | None) -> ChatChunk:
        """`output` comes with the last chunk."""
        known_calls, known_parts = len(self._calls), len(self._parts)
        for part in self._reader.feed(new.text, last=output is not None):
            if isinstance(part, Call):
                self._calls.append(part)
            else:
                self._parts.append(part)
        content, reasoning, arguments = self._joined(self._parts[known_parts:])
        deltas = [
            ToolCallDelta(*self._calls[number], arguments.get(number, ""))
            for number in sorted({*arguments, *range(known_calls, len(self._calls))})
        ]
        return ChatChunk(content, reasoning, deltas, self._whole(output) if output else None, new)

    def _whole(self, output: Output) -> ChatReply:
        content, reasoning, arguments = self._joined(self._parts)
        calls = [
            ToolCall(id, name, json.loads(arguments[number], strict=False))
            for number, id, name in self._calls
            if is_json_object(arguments.get(number, ""))
        ]
        called = output.finish_reason == "stop" and self._reader.called
        reason: ChatFinishReason = "tool_calls" if called else output.finish_reason
        return ChatReply(content, reasoning, calls, reason, output, self._schema)

    def _joined(self, parts: Iterable[Text | Arguments]) -> tuple[str, str, dict[int, str]]:
        """The content, the reasoning, and each call's arguments by its number."""
        pieces: dict[str | int, list[str]] = {}
        for key, text in parts:
            pieces.setdefault(key, []).append(text)
        content, reasoning = "".join(pieces.get("content", ())), "".join(pieces.get("reasoning_content", ()))
        arguments = {key: "".join(texts) for key, texts in pieces.items() if isinstance(key, int)}
        return content, reasoning if self._include_reasoning else "", arguments
