"""Anthropic's API: /v1/messages."""

import re
import secrets
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, field_validator

from pydflash.generation import Output, Stats
from pydflash.server import wire
from pydflash.server.blocks import Block, BlockReply, Translated
from pydflash.server.errors import ApiError, refuse
from pydflash.server.fields import Fields, note_ignored
from pydflash.server.reply import Json, timings

# Claude Code opens its system prompt with a stamp that differs in each request, which would defeat the cache.
_STAMP = re.compile(r"\A(x-anthropic-billing-header:[^\n]{0,200}?cch=)\w{5};")


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ContentBlock(Fields):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result", "tool_reference"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    tool_name: str = ""
    content: list["ContentBlock"] = Field(default_factory=list)

    _blocks = field_validator("content", mode="before")(_as_blocks)

    @classmethod
    def _known(cls, data: dict[str, Any]) -> dict[str, Any]:
        if data.get("type") in ("image", "document"):
            raise ValueError(f"a block of the type {data['type']} is not supported; only text is")
        return data


def _text(blocks: list[ContentBlock]) -> str:
    return "\n".join(block.text or block.tool_name for block in blocks if block.text or block.tool_name)


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: list[ContentBlock]

    _blocks = field_validator("content", mode="before")(_as_blocks)

    def as_messages(self) -> Iterator[Json]:
        """Results come first, since templates expect them right after their calls."""
        results = [block for block in self.content if block.type == "tool_result"]
        for result in results:
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": _text(result.content)}
        if not results or len(results) < len(self.content):
            uses = (block for block in self.content if block.type == "tool_use")
            yield {
                "role": self.role,
                "content": _text(self.content),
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
    type: Literal["enabled", "disabled", "adaptive"]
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

    _blocks = field_validator("system", mode="before")(_as_blocks)

    def chat_fields(self) -> Json:
        if (self.model_extra or {}).get("mcp_servers"):
            raise refuse("mcp_servers", "it is not supported; leave it out", "unsupported_parameter")
        note_ignored("tool of the type", [tool.type for tool in self.tools if tool.type != "custom"])
        system = _STAMP.sub(r"\1fffff;", _text(self.system))
        messages = [{"role": "system", "content": system}] if system else []
        messages += [message for turn in self.messages for message in turn.as_messages()]
        choice = self.tool_choice
        named = {"type": "function", "function": {"name": choice.name}}
        fields = {
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"],
            "tools": [tool.as_function() for tool in self.tools if tool.type == "custom"],
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
            "stop": self.stop_sequences,
            "enable_thinking": {"enabled": True, "disabled": False}.get(self.thinking.type),
            "reasoning_budget_tokens": self.thinking.budget_tokens,
            "reasoning_effort": self.output_config.effort,
            "response_format": self.output_config.format,
        }
        return {name: value for name, value in fields.items() if value is not None}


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
