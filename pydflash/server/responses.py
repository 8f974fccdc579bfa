"""OpenAI's Responses API: /v1/responses. Nothing is stored, so each request brings its whole conversation."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator

from pydflash.generation import Output
from pydflash.server.blocks import Block, BlockReply, Translated
from pydflash.server.chat_prompt import Templates
from pydflash.server.conversation import ChatBody
from pydflash.server.errors import ApiError, refuse
from pydflash.server.fields import Fields, expecting, note_ignored
from pydflash.server.reply import Json, timings


class Part(Fields):
    type: Literal["input_text", "output_text", "refusal", "reasoning_text", "summary_text", "text"]
    text: str = ""
    refusal: str = ""

    @classmethod
    def _known(cls, data: dict[str, Any]) -> dict[str, Any]:
        if data.get("type") in ("input_image", "input_file", "input_audio"):
            raise ValueError(f"a part of the type {data['type']} is not supported; only text is")
        return data


def _text(parts: list[Part]) -> str:
    return "\n".join(part.text or part.refusal for part in parts)


class Item(Fields):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: list[Part] = Field(default_factory=list)
    summary: list[Part] = Field(default_factory=list)
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: list[Part] = Field(default_factory=list)

    @field_validator("content", "output", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @property
    def is_the_assistants(self) -> bool:
        return self.type in ("function_call", "reasoning") or (self.type, self.role) == (
            "message",
            "assistant",
        )


def _messages(items: list[Item]) -> Iterator[Json]:
    """The assistant's reasoning, text and calls are items of their own, and one message to a template."""
    for is_the_assistants, run in itertools.groupby(items, lambda item: item.is_the_assistants):
        if not is_the_assistants:
            for item in run:
                result = {"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)}
                yield (
                    {"role": item.role, "content": _text(item.content)} if item.type == "message" else result
                )
            continue
        turn = list(run)
        thoughts = (_text(item.content or item.summary) for item in turn if item.type == "reasoning")
        yield {
            "role": "assistant",
            "content": "\n".join(_text(item.content) for item in turn if item.type == "message"),
            "reasoning_content": "\n".join(thoughts) or None,
            "tool_calls": [
                {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                for item in turn
                if item.type == "function_call"
            ],
        }


class Tool(Fields):
    model_config = ConfigDict(extra="allow")

    type: str

    def as_function(self) -> Json:
        return {"type": self.type, "function": self.model_extra}


class Reasoning(Fields):
    effort: str | None = None


class TextConfig(Fields):
    format: dict[str, Any] | None = None


class ResponsesBody(Translated):
    input: list[Item]
    instructions: str | None = None
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: Annotated[str | Tool, expecting("none, auto, required or a function")] = "auto"
    max_output_tokens: int | None = None
    reasoning: Reasoning = Reasoning()
    text: TextConfig = TextConfig()

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: object) -> object:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def chat_fields(self) -> Json:
        for name in "previous_response_id", "conversation", "prompt", "background":
            if (self.model_extra or {}).get(name):
                raise refuse(name, "nothing is stored here; send the whole input", "unsupported_parameter")
        note_ignored("tool of the type", [tool.type for tool in self.tools if tool.type != "function"])
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = self.tool_choice
        fields = {
            "messages": [*system, *_messages(self.input)],
            "continue_final_message": False,
            "tools": [tool.as_function() for tool in self.tools if tool.type == "function"],
            "tool_choice": choice if isinstance(choice, str) else choice.as_function(),
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "response_format": self.text.format,
        }
        return {name: value for name, value in fields.items() if value is not None}


_STREAMS = {
    "content": "response.output_text",
    "reasoning_content": "response.reasoning_text",
    "call": "response.function_call_arguments",
}
_ID_PREFIXES = {"content": "msg", "reasoning_content": "rs", "call": "fc"}


class ResponsesReply(BlockReply):
    def __init__(self, templates: Templates, body: ChatBody) -> None:
        super().__init__(templates, body)
        self._id, self._created = secrets.token_hex(12), int(time.time())
        self._sequence = itertools.count()

    def failure(self, error: ApiError) -> str:
        failed = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        return self._send([{"type": "response.failed", "response": failed}])

    def _send(self, events: Iterable[Json]) -> str:
        return super()._send(event | {"sequence_number": next(self._sequence)} for event in events)

    def _begin(self) -> Iterator[Json]:
        for kind in "response.created", "response.in_progress":
            yield {"type": kind, "response": self._response("in_progress")}

    def _open(self, block: Block) -> Iterator[Json]:
        item: Json = (
            self._item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        )
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield {"type": "response.content_part.added", **self._place(block), "part": _part(block)}

    def _grow(self, block: Block, text: str) -> Iterator[Json]:
        yield self._stream_event(block, "delta") | {"delta": text}

    def _close(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._stream_event(block, "done") | {"name": block.call.name, "arguments": block.text}
        else:
            yield self._stream_event(block, "done") | {"text": block.text}
            yield {"type": "response.content_part.done", **self._place(block), "part": _part(block)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def _end(self, output: Output) -> Iterator[Json]:
        response = self._answer(output)
        yield {"type": f"response.{response['status']}", "response": response, "timings": response["timings"]}

    def _answer(self, output: Output) -> Json:
        stats, cut = output.stats, output.finish_reason == "length"
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens},
            "output_tokens": stats.tokens,
            "total_tokens": stats.prompt_tokens + stats.tokens,
        }
        return self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "completed_at": int(time.time()),
            "usage": usage,
            "timings": timings(stats),
        }

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": list(map(self._item, self._blocks)),
        }

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "completed"}
        if block.kind == "call":
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        if block.kind == "reasoning_content":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}_{block.index}"

    def _place(self, block: Block) -> Json:
        part = {} if block.kind == "call" else {"content_index": 0}
        return {"item_id": self._item_id(block), "output_index": block.index, **part}

    def _stream_event(self, block: Block, stage: str) -> Json:
        logprobs: Json = {"logprobs": []} if block.kind == "content" else {}
        return {"type": f"{_STREAMS[block.kind]}.{stage}", **self._place(block), **logprobs}


def _part(block: Block) -> Json:
    if block.kind == "reasoning_content":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
