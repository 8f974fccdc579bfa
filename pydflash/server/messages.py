"""Anthropic's API: /v1/messages."""

import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import Field, field_validator

from pydflash.generation import Output, Stats
from pydflash.server import builtin_tools, wire
from pydflash.server.blocks import Block, BlockReply, Translated
from pydflash.server.chat_request import ChatRequest, image_part, media_note
from pydflash.server.errors import ApiError, refuse
from pydflash.server.fields import Fields, note_ignored
from pydflash.server.foreign_fields import unsupported
from pydflash.server.reply import Json, timings

# Claude Code opens its system prompt with a stamp that differs in each request, which would defeat the cache.
_STAMP = re.compile(r"\A(x-anthropic-billing-header:[^\n]{0,200}?cch=)\w{5};")
# Only the vendor's servers can read these. The assistant's text after them says what came of them.
_BY_THE_VENDOR = re.compile(r"\w+_tool_(use|result|listing)|redacted_thinking|container_upload|fallback")


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ContentBlock(Fields):
    type: Literal["text", "image", "thinking", "tool_use", "tool_result", "skipped"]
    text: str = ""
    url: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: list["ResultBlock"] = Field(default_factory=list)

    _blocks = field_validator("content", mode="before")(_as_blocks)

    @classmethod
    def _known(cls, data: dict[str, Any]) -> dict[str, Any]:
        match data:
            case {"type": str(kind)} if _BY_THE_VENDOR.fullmatch(kind):
                return {"type": "skipped"}
            case {"type": "tool_reference", "tool_name": text} | {"type": "compaction", "content": text}:
                return {"type": "text", "text": text}
            case {"type": "document", "source": {"type": "text", "data": content}}:
                return cls._quoted(data, content)
            case {"type": "document", "source": {"content": content}} | {
                "type": "search_result",
                "content": content,
            }:
                return cls._quoted(data, content)
            case {"type": "image", "source": {"type": "base64", "data": str(encoded)}}:
                return {"type": "image", "url": f"data:;base64,{encoded}"}
            case {"type": "image", "source": {"type": "url", "url": url}}:
                return {"type": "image", "url": url}
            case {"type": kind} if note := media_note(kind):
                return cls._media(kind, note)
        return data

    @classmethod
    def _quoted(cls, data: dict[str, Any], content: object) -> dict[str, Any]:
        """A document as text, below its title and source."""
        headings = [data[name] for name in ("title", "source", "context") if isinstance(data.get(name), str)]
        blocks = ContentBlock.of({"type": "tool_result", "content": content}).content
        body = "\n".join(filter(None, (block.text or media_note(block.type) for block in blocks)))
        return {"type": "text", "text": "\n".join([*headings, body])}

    @classmethod
    def _media(cls, kind: str, note: str) -> dict[str, Any]:
        raise ValueError(
            f"a block of the type {kind} is not supported; only text is, and images by base64 or URL"
        )


class ResultBlock(ContentBlock):
    @classmethod
    def _media(cls, kind: str, note: str) -> dict[str, Any]:
        return {"type": "text", "text": note}


def _text(blocks: Sequence[ContentBlock]) -> str:
    return "\n".join(block.text for block in blocks if block.text)


def _parts(blocks: Sequence[ContentBlock]) -> list[Json]:
    return [
        image_part(block.url) if block.type == "image" else {"type": "text", "text": block.text}
        for block in blocks
        if block.type in ("text", "image")
    ]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: list[ContentBlock]

    _blocks = field_validator("content", mode="before")(_as_blocks)

    def as_messages(self) -> Iterator[Json]:
        """Results come first, since templates expect them right after their calls."""
        results = [block for block in self.content if block.type == "tool_result"]
        for result in results:
            has_image = any(block.type == "image" for block in result.content)
            content = _parts(result.content) if has_image else _text(result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if not results or len(results) < len(self.content):
            uses = (block for block in self.content if block.type == "tool_use")
            yield {
                "role": self.role,
                "content": _parts(self.content) or "",
                "reasoning_content": "".join(block.thinking for block in self.content) or None,
                "tool_calls": [
                    {"id": use.id, "function": {"name": use.name, "arguments": use.input}} for use in uses
                ],
            }


class Tool(Fields):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False

    @classmethod
    def _known(cls, data: dict[str, Any]) -> dict[str, Any]:
        kind = str(data.get("type"))
        builtin_tools.check_supported(kind)
        if function := builtin_tools.ANTHROPIC.get(kind.rpartition("_")[0]):
            own = {"description": function["description"], "input_schema": function["parameters"]}
            return data | own | {"type": "custom"}
        return data

    def as_function(self) -> Json:
        function = self.model_dump(include={"name", "description", "strict"}) | {
            "parameters": self.input_schema
        }
        return {"type": "function", "function": function}


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = None


class OutputConfig(Fields):
    effort: str | None = None
    format: dict[str, Any] | None = None


class MessagesBody(Translated):
    messages: list[Turn] = Field(min_length=1)
    system: list[ContentBlock] = Field(default_factory=list)
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    stop_sequences: list[str] | None = None
    thinking: Thinking = Thinking(type="adaptive")
    output_config: OutputConfig = OutputConfig()
    output_format: dict[str, Any] | None = None

    _blocks = field_validator("system", mode="before")(_as_blocks)

    @classmethod
    def parse_as_chat(cls, data: bytes) -> ChatRequest:
        body = cls.parse(data)
        return body.as_chat(ChatRequest, body._chat_fields())

    def _chat_fields(self) -> Json:
        if (self.model_extra or {}).get("mcp_servers"):
            raise unsupported("mcp_servers")
        note_ignored("tool of the type", [tool.type for tool in self.tools if tool.type != "custom"])
        if any(block.type == "image" for block in self.system):
            raise refuse("system", "it takes only text")
        system = _STAMP.sub(r"\1fffff;", _text(self.system))
        messages = [{"role": "system", "content": system}] if system else []
        messages += [message for turn in self.messages for message in turn.as_messages()]
        choice = self.tool_choice
        named = {"type": "function", "function": {"name": choice.name}}
        return {
            "messages": messages,
            "tools": [tool.as_function() for tool in self.tools if tool.type == "custom"],
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
            "stop": self.stop_sequences,
            "enable_thinking": {"enabled": True, "disabled": False}.get(self.thinking.type),
            "reasoning_budget_tokens": self.thinking.budget_tokens,
            "reasoning_effort": self.output_config.effort,
            "response_format": self.output_config.format or self.output_format,
        }


_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning_content": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    def failure(self, error: ApiError) -> str:
        return self._send([error.as_anthropic_dict()])

    def _begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message(Stats(len(self.jobs[0].prompt)))}

    def _open(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def _grow(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def _close(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, output: Output) -> Iterator[Json]:
        figures = {"usage": _usage(output.stats), "timings": timings(output.stats)}
        yield {"type": "message_delta", "delta": self._ending(output), **figures}
        yield {"type": "message_stop"}

    def _answer(self, output: Output) -> Json:
        return self._message(output.stats) | self._ending(output) | {"timings": timings(output.stats)}

    def _message(self, stats: Stats) -> Json:
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(map(_content, self._blocks)),
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(stats),
        }

    def _ending(self, output: Output) -> Json:
        if output.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if self._reader.called:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        return {"stop_reason": "stop_sequence" if output.stop else "end_turn", "stop_sequence": output.stop}


def _content(block: Block) -> Json:
    if block.kind == "call":
        arguments = wire.load_object(block.text) or {}
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
    if block.kind == "reasoning_content":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _usage(stats: Stats) -> Json:
    return {
        "input_tokens": stats.prompt_tokens - stats.cached_tokens,
        "cache_read_input_tokens": stats.cached_tokens,
        "output_tokens": stats.tokens,
    }
