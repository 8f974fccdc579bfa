"""A chat request, and how it crosses to the native renderer."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from pydflash import _native
from pydflash.core.text import well_formed
from pydflash.errors import BadTypeError, BadValueError

Json = dict[str, Any]

InterruptCheck = Callable[[], None]
"""Is called now and then while a long chat is rendered. An exception from it ends the rendering."""


def allow_signals() -> None:
    """Python handles a pending Ctrl-C when any function of its own begins."""


@dataclass(frozen=True)
class Function:
    """What a tool's grammar needs of it."""

    name: str
    parameters: Json
    strict: bool = False

    @classmethod
    def of(cls, tool: Mapping[str, Any]) -> Self:
        function = tool.get("function", tool)
        parameters = {"type": "object", **(function.get("parameters") or {"properties": {}})}
        return cls(function["name"], parameters, bool(function.get("strict")))

    @property
    def properties(self) -> Json:
        properties = self.parameters.get("properties")
        return properties if isinstance(properties, dict) else {}

    def resolved(self, schema: Any) -> Any:
        """A part of the parameters' schema, or the one that it refers to."""
        if isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str):
            schema = self.parameters
            for key in reference.split("/")[1:]:
                schema = schema.get(key) if isinstance(schema, dict) else None
        return schema


@dataclass(frozen=True)
class ChatInputs:
    """Messages and tools are in the shape of OpenAI's chat completions."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    """The template's. As in Transformers, they may also hold the next two fields, which they override."""
    add_generation_prompt: bool = True
    continue_final_message: bool | str | None = None
    """Whether the reply goes on from the last message, or from which of its fields. None: if it can."""
    callable_names: Collection[str] | None = None
    """The tools that the reply may call. None: all. The prompt shows all of them in any case."""
    must_call: bool = False
    parallel_calls: bool | None = None
    """None: if the template can write several calls."""
    extract_reasoning: bool = True
    """False leaves the reasoning in the content."""

    def render(
        self, renderer: _native.ChatRenderer, check: InterruptCheck = allow_signals
    ) -> _native.RenderedChat:
        """Raises `ValueError` if the template rejects the chat, and `ModelError` if it fails."""
        if not isinstance(self.variables, Mapping):
            raise BadTypeError(f"chat_template_kwargs must be a dict, not {type(self.variables).__name__}")
        variables = dict(self.variables)
        opens_turn = variables.pop("add_generation_prompt", None)
        continuation = variables.pop("continue_final_message", self.continue_final_message)
        if opens_turn is False and continuation is None:
            continuation = False
        chat = _native.Chat(
            _messages_json(self.messages),
            _json(self.tools, "tools"),
            _json(variables, "chat_template_kwargs"),
            self.add_generation_prompt if opens_turn is None else bool(opens_turn),
            _native_continuation(continuation),
        )
        shape = _native.ReplyShape(None, self.must_call, self.parallel_calls, self.extract_reasoning)
        return renderer.render(chat, shape, check)


def _native_continuation(given: object) -> _native.Continuation:
    match given:
        case None:
            return _native.Continuation.auto
        case bool():
            return _native.Continuation.message if given else _native.Continuation.none
        case "content" | "reasoning_content":
            return _native.Continuation[str(given)]
    raise BadValueError("continue_final_message must be true, false, content or reasoning_content")


def _messages_json(messages: object) -> str:
    """One message at a time, so that an error can name it."""
    if not isinstance(messages, list | tuple):
        raise BadTypeError(f"messages must be a list, not {type(messages).__name__}")
    return f"[{','.join(_json(message, f'message {place}') for place, message in enumerate(messages))}]"


def _json(value: object, name: str) -> str:
    def as_dict(other: object) -> Json:
        if not isinstance(other, Mapping):
            raise TypeError(f"it holds a {type(other).__name__}")
        return dict(other)

    try:
        return well_formed(json.dumps(value, ensure_ascii=False, allow_nan=False, default=as_dict))
    except TypeError as error:
        raise BadTypeError(f"{name} is not JSON data: {error}") from None
    except (ValueError, RecursionError) as error:
        raise BadValueError(f"{name} is not JSON data: {error}") from None
