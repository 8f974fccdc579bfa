"""A chat request as clients send it, reduced to the messages and functions that a template knows."""

import re
from typing import Any, Literal, Self

from pydantic import PrivateAttr

from pydflash.generation.images.prompt import is_image_part
from pydflash.server.conversation import ChatBody
from pydflash.server.custom_tools import CustomTool
from pydflash.server.fields import Fields
from pydflash.server.foreign_fields import unsupported

Json = dict[str, Any]


def media_note(kind: object) -> str | None:
    """What the model reads in place of a tool's result of this type, if it cannot read that.

    To refuse it would end the conversation for good, since each later request holds the result again.
    """
    found = re.search("image|screenshot|audio|video|file|document|browser", str(kind))
    return found and f"[The tool's {found[0]} output is left out, because this model cannot read it.]"


def image_part(url: object) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def with_notes_for_images(message: Json) -> Json:
    """A tool's result as a model without a projector reads it. Other messages stay as they are."""
    if message["role"] != "tool" or not isinstance(parts := message.get("content"), list):
        return message
    note = {"type": "text", "text": media_note("image")}
    return message | {"content": [note if is_image_part(part) else part for part in parts]}


class _AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[Json]


class ChatRequest(ChatBody):
    include_reasoning: bool = True
    _custom_names: frozenset[str] = PrivateAttr(frozenset())

    def is_custom(self, function_name: str) -> bool:
        return function_name in self._custom_names

    @classmethod
    def of(cls, data: object) -> Self:
        if not isinstance(data, dict):
            return super().of(data)
        tools = _items(data.get("tools"))
        customs = {
            i: CustomTool.of(tool.get("custom")) for i, tool in enumerate(tools) if _is(tool, "custom")
        }
        for place, custom in customs.items():
            tools[place] = {"type": "function", "function": custom.as_function()}
        request = super().of(data)
        request._custom_names = frozenset(custom.name for custom in customs.values())
        return request

    @classmethod
    def _known(cls, data: Json) -> Json:
        if data.pop("add_special_tokens", False):
            raise unsupported("add_special_tokens")
        match data.get("tool_choice"):
            case {"type": "custom", "custom": named}:
                data["tool_choice"] = {"type": "function", "function": named}
            case {"type": "allowed_tools", "allowed_tools": given}:
                allowed = _AllowedTools.of(given)
                names = set(map(_name, allowed.tools))
                data["tool_choice"] = allowed.mode
                data["tools"] = [tool for tool in _items(data.get("tools")) if _name(tool) in names]
        for message in _items(data.get("messages")):
            if isinstance(message, dict):
                _reduce(message)
        return super()._known(data)


def _reduce(message: Json) -> None:
    if isinstance(message.get("reasoning"), str):  # vLLM's name
        message["reasoning_content"] = message.get("reasoning_content") or message["reasoning"]
    for call in _items(message.get("tool_calls")):
        match call:
            case {"type": "custom", "custom": {"name": name, "input": text}}:
                call |= {"type": "function", "function": {"name": name, "arguments": {"input": text}}}
    parts = _items(message.get("content")) if message.get("role") == "tool" else []
    for place, part in enumerate(parts):
        if isinstance(part, dict) and not is_image_part(part) and (note := media_note(part.get("type"))):
            parts[place] = {"type": "text", "text": note}


def _items(value: object) -> list[Any]:
    """The list itself. Any other value is left for validation to refuse."""
    return value if isinstance(value, list) else []


def _is(value: object, kind: str) -> bool:
    return isinstance(value, dict) and value.get("type") == kind


def _name(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return name
    return None
