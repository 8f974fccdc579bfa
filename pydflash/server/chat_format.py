"""A model's chat format, from llama.cpp: how a conversation becomes a prompt, and how the reply is parsed."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from pydflash import _native
from pydflash.errors import BadValueError
from pydflash.generation import Generator

Json = dict[str, Any]


@dataclass(frozen=True)
class Inputs:
    """llama.cpp's `common_chat_templates_inputs`. Messages and tools are in OpenAI's shape."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()
    tool_choice: Literal["auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool | str = False
    reasoning_format: Literal["deepseek", "none"] = "deepseek"
    enable_thinking: bool = True
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)


def make_markup(
    generator: Generator, preserved: Sequence[str], start: str, ends: Sequence[str], budget: int, message: str
) -> _native.Markup:
    """`preserved` tokens count as text. A reasoning of `budget` tokens gets `message` and its first end."""
    markup = _native.Markup()
    markup.shown_tokens = [tokens[0] for tokens in map(generator.tokenize, preserved) if len(tokens) == 1]
    if ends:
        markup.reasoning_start, markup.reasoning_ends, markup.reasoning_budget = start, list(ends), budget
        markup.reasoning_closing = generator.tokenize(message, parse_special=False) + generator.tokenize(
            ends[0]
        )
    return markup


class Turn:
    """A rendered conversation, with the parser and the grammar of the assistant's next turn."""

    def __init__(self, native: _native.ChatTurn) -> None:
        self.grammar, self._parse = native.grammar, native.parse
        described = json.loads(native.description())
        self.prompt: str = described["prompt"]
        self.generation_prompt: str = described["generation_prompt"]
        """The end of the prompt, which opens the turn. The parser and the grammar begin with it."""
        self.own_grammar: str = described["grammar"]
        """The one that llama-server would use. Empty: it would use none."""
        self.triggers: list[dict[str, str]] = described["triggers"]
        """Each `word` or `pattern` with which a tool call begins."""
        self.content_nodes: list[int] = described["content_nodes"]
        self.schema_nodes: list[Json] = described["schema_nodes"]
        self.preserved_tokens: list[str] = described["preserved_tokens"]
        self.stops: list[str] = described["stops"]
        self.reasoning_start: str = described["reasoning_start"]
        self.reasoning_ends: list[str] = described["reasoning_ends"]

    def markup(self, generator: Generator, budget: int, budget_message: str) -> _native.Markup:
        """The reply's tags for the generator, and how to end a reasoning of `budget` tokens."""
        tags = self.preserved_tokens, self.reasoning_start, self.reasoning_ends
        markup = make_markup(generator, *tags, budget, budget_message)
        markup.lead_in = self.generation_prompt
        return markup

    def parse(self, reply: str, partial: bool) -> Json | None:
        """The message, with any text that was left unread as `rest`. None if the reply breaks the format."""
        parsed: Json = json.loads(self._parse(reply, partial))
        return None if "failed" in parsed else parsed


class ChatFormat:
    """What the template can and cannot take is found by rendering it."""

    def __init__(self, source: str, bos: str = "", eos: str = "") -> None:
        self.source = source
        try:
            self._native = _native.ChatFormat(source, bos, eos)
        except BadValueError as error:
            raise BadValueError(f"the model's chat template does not compile: {error}") from None
        self.capabilities: Json = json.loads(self._native.capabilities())

    def apply(self, inputs: Inputs) -> Turn:
        """Raises `BadValueError` if the template rejects the conversation, or fails."""
        inputs = replace(inputs, messages=self._adapted(inputs.messages))
        try:
            if not _references_multiply(inputs.tools):
                return self._apply(inputs)
        except BadValueError:
            if not inputs.tools:
                raise
        # llama.cpp cannot convert every schema. The template still gets them whole.
        variables = {**inputs.chat_template_kwargs, "tools": inputs.tools}
        outlines = [tool | {"function": _outline(tool["function"])} for tool in inputs.tools]
        return self._apply(replace(inputs, tools=outlines, chat_template_kwargs=variables))

    @cached_property
    def parses_calls(self) -> bool:
        turn = self._try(Inputs([_USER], [_TOOL], "required"))
        return bool(turn and turn.own_grammar)

    @cached_property
    def shows_tools(self) -> bool:
        return self._shows(Inputs([_USER], [_TOOL]))

    @cached_property
    def is_bare(self) -> bool:
        """Whether a reply without calls is its content alone."""
        turn = self._try(Inputs([_USER]))
        parsed = turn and not turn.reasoning_ends and turn.parse(_MARK, False)
        return bool(parsed and parsed["content"] == _MARK)

    @cached_property
    def _takes_late_system(self) -> bool:
        """Some templates reject a second system message, and some show only one."""
        system = {"role": "system", "content": _MARK}
        turn = self._try(Inputs([system, _USER, {"role": "assistant", "content": "Hi"}, system, _USER]))
        return turn is not None and turn.prompt.count(_MARK) == 2

    @cached_property
    def _needs_short_ids(self) -> bool:
        """Mistral's templates take only ids of nine letters and digits."""

        def takes(id: str) -> bool:
            call = {"id": id, "type": "function", "function": {"name": _MARK, "arguments": {}}}
            result = {"role": "tool", "tool_call_id": id, "content": "ok"}
            return bool(
                self._try(Inputs([_USER, {"role": "assistant", "tool_calls": [call]}, result], [_TOOL]))
            )

        return not takes("call_0123456789") and takes("012345678")

    def _adapted(self, messages: Sequence[Json]) -> Sequence[Json]:
        if any(message["role"] == "system" for message in messages[1:]) and not self._takes_late_system:
            messages = _with_system_first(messages)
        if any(message.get("tool_calls") for message in messages) and self._needs_short_ids:
            messages = list(map(_with_short_ids, messages))
        return messages

    def _apply(self, inputs: Inputs) -> Turn:
        return Turn(self._native.apply(json.dumps(vars(inputs))))

    def _try(self, inputs: Inputs) -> Turn | None:
        try:
            return self._apply(inputs)
        except BadValueError:
            return None

    def _shows(self, inputs: Inputs) -> bool:
        turn = self._try(inputs)
        return turn is not None and _MARK in turn.prompt


_MARK = "probe_mark"
_USER = {"role": "user", "content": "Hello"}
_PARAMETERS = {
    "type": "object",
    "properties": {"a": {"type": "string", "description": "A."}},
    "required": ["a"],
}
_TOOL = {
    "type": "function",
    "function": {"name": _MARK, "description": "A probe.", "parameters": _PARAMETERS},
}
_MAX_STEPS = 200_000
_JSON_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def _references_multiply(tools: Sequence[Json]) -> bool:
    """llama.cpp follows every path through a schema's references, and there can be exponentially many."""
    steps = 0
    for root in (tool["function"]["parameters"] for tool in tools):
        stack: list[tuple[Any, tuple[str, ...]]] = [(root, ())]
        while stack:
            node, path = stack.pop()
            steps += len(path)
            if steps > _MAX_STEPS:
                return True
            if isinstance(node, dict | list):
                stack += [(part, path) for part in (node.values() if isinstance(node, dict) else node)]
            if isinstance(node, dict) and isinstance(to := node.get("$ref"), str) and to not in path:
                stack.append((_referred(root, to), (*path, to)))
    return False


def _referred(node: Any, reference: str) -> Any:
    for key in reference.split("/")[1:]:
        digits = re.match(r"\s*[+-]?0*([0-9]{1,9})", key)  # as strtoull reads
        if isinstance(node, list) and digits:
            node = node[int(digits[1])] if int(digits[1]) < len(node) else None
        else:
            node = node.get(key) if isinstance(node, dict) else None
    return node


def _outline(function: Json) -> Json:
    """The function, with only the names and the plain types of its parameters."""
    match function["parameters"]:
        case {"properties": dict(properties)}:
            kinds = {name: isinstance(part, dict) and part.get("type") for name, part in properties.items()}
            outlines = {name: {"type": kind} if kind in _JSON_TYPES else {} for name, kind in kinds.items()}
            outline = {"properties": outlines, "required": function["parameters"].get("required")}
        case _:
            outline = {}
    return function | {"parameters": {"type": "object", **outline}}


def _with_system_first(messages: Sequence[Json]) -> list[Json]:
    """Opening system messages become one. A later one is the user's, which keeps the cached prefix."""
    turns: list[list[Json]] = []
    roles: list[str] = []
    for message in messages:
        role = "user" if message["role"] == "system" and roles not in ([], ["system"]) else message["role"]
        if roles[-1:] == [role] and "system" in (message["role"], turns[-1][-1]["role"]):
            turns[-1].append(message)
        else:
            turns.append([message])
            roles.append(role)
    return [
        parts[0] | {"role": role, "content": "\n\n".join(part["content"] for part in parts)}
        for role, parts in zip(roles, turns, strict=True)
    ]


def _with_short_ids(message: Json) -> Json:
    def short(id: object) -> str:
        text = str(id)
        return text if re.fullmatch("[A-Za-z0-9]{9}", text) else hashlib.sha256(text.encode()).hexdigest()[:9]

    calls = [call | {"id": short(call.get("id"))} for call in message.get("tool_calls", ())]
    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    return message | {"tool_calls": calls} if calls else message
