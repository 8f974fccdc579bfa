"""Replies that are lists of typed blocks, as in Anthropic's Messages and OpenAI's Responses."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pydantic import ConfigDict

from pydflash.generation import Generator, Output
from pydflash.generation.chat.reader import Call, Field, Text
from pydflash.server import wire
from pydflash.server.chat_prompt import conversation
from pydflash.server.chat_request import ChatRequest
from pydflash.server.errors import refuse
from pydflash.server.fields import Fields
from pydflash.server.reply import Json, Reply
from pydflash.server.settings import Settings
from pydflash.server.worker import Update

Chat = TypeVar("Chat", bound=ChatRequest)


class Translated(Fields):
    """A request of another API, which is answered as a chat. Fields that it does not know go to the chat."""

    model_config = ConfigDict(extra="allow")

    extra_params: dict[str, Any] | None = None

    def as_chat(self, kind: type[Chat], translated: Json) -> Chat:
        given = {name: value for name, value in translated.items() if value is not None}
        fields = {**(self.model_extra or {}), **(self.extra_params or {}), **given}
        for name in "logprobs", "top_logprobs", "n_probs":
            if fields.get(name):
                raise refuse(name, "only chat completions give log-probabilities", "unsupported_parameter")
        chat = kind.of(fields)
        if chat.n != 1:
            raise refuse("n", "this route gives one reply", "unsupported_parameter")
        return chat


@dataclass
class Block:
    index: int
    kind: Field | Literal["call"]
    call: Call
    """Empty, unless that is its kind."""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """Each event has a `type`, which is also its name in the stream."""

    def __init__(self, generator: Generator, settings: Settings, body: ChatRequest) -> None:
        chat = conversation(generator, settings, body)
        super().__init__(generator, settings.model, body, [chat.encode()], chat.options())
        self._reader = chat.part_reader()
        self._blocks: list[Block] = []
        self._reasoning: list[str] = []
        self._shows_reasoning = body.include_reasoning

    @abstractmethod
    def _begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self, output: Output) -> Iterator[Json]: ...

    @abstractmethod
    def _answer(self, output: Output) -> Json: ...

    def opening(self) -> str:
        return self._send(self._begin())

    def events(self, update: Update) -> str:
        return self._send(self._advance(update))

    def whole(self, updates: Sequence[Update]) -> Json:
        [update] = updates
        assert update.output
        list(self._advance(update))
        return self._answer(update.output)

    def _send(self, events: Iterable[Json]) -> str:
        return "".join(f"event: {event['type']}\n{wire.event(event)}" for event in events)

    def _advance(self, update: Update) -> Iterator[Json]:
        blocks = self._blocks
        for part in self._reader.feed(update.new.text, last=update.output is not None):
            kind: Field | Literal["call"] = part.field if isinstance(part, Text) else "call"
            if isinstance(part, Text) and kind == "reasoning_content":
                self._reasoning.append(part.text)
                if not self._shows_reasoning:
                    continue
            if isinstance(part, Call) or not blocks or blocks[-1].kind != kind:
                if blocks:
                    yield from self._close(blocks[-1])
                blocks.append(Block(len(blocks), kind, part if isinstance(part, Call) else Call(0, "", "")))
                yield from self._open(blocks[-1])
            if not isinstance(part, Call):
                blocks[-1].pieces.append(part.text)
                yield from self._grow(blocks[-1], part.text)
        if update.output:
            if blocks:
                yield from self._close(blocks[-1])
            yield from self._end(update.output)
