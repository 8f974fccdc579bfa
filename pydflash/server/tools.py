"""The Qwen family's two ways to write a tool call between <tool_call> tags: read, and as a grammar."""

import contextlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydflash.server import wire
from pydflash.server.grammar import Grammar, literal

CALL, CALL_END = "<tool_call>", "</tool_call>"

Schema = Mapping[str, Any]


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class CallFormat(ABC):
    @abstractmethod
    def read(self, body: str, tools: Mapping[str, Schema]) -> ToolCall | None:
        """The call that stands between the tags, if it is well formed."""

    @abstractmethod
    def rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        """What may stand there for one tool."""


class JsonCalls(CallFormat):
    """{"name": "add", "arguments": {"a": 1}}, as Qwen2.5 and Qwen3 write it."""

    def read(self, body: str, tools: Mapping[str, Schema]) -> ToolCall | None:
        with contextlib.suppress(ValueError):
            match wire.load(body):
                case {"name": str(name), **rest}:
                    arguments = rest.get("arguments") or {}
                    arguments = wire.load(arguments) if isinstance(arguments, str) else arguments
                    if isinstance(arguments, dict):
                        return ToolCall(name, arguments)
        return None

    def rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
        return f'{literal(opening)} {grammar.schema({"type": "object", **parameters})} "}}"'


class TaggedCalls(CallFormat):
    """<function=add> <parameter=a> 1 </parameter> </function>, as Qwen3-Coder and Qwen3.5 write it.

    A string has no quotes, so only the tool's schema tells "1" from 1.
    """

    _FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
    _PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)

    def read(self, body: str, tools: Mapping[str, Schema]) -> ToolCall | None:
        if not (function := self._FUNCTION.fullmatch(body)):
            return None
        name, rest, arguments = function[1], function[2].strip(), {}
        parameters = tools.get(name, {})
        while parameter := self._PARAMETER.match(rest):
            key, text = parameter.groups()
            arguments[key] = _value(text, _types(_properties(parameters).get(key), parameters))
            rest = rest[parameter.end() :]
        return None if rest else ToolCall(name, arguments)

    def rule(self, grammar: Grammar, name: str, parameters: Schema) -> str:
        required = parameters.get("required")
        parts = [literal(f"<function={name}>\n")]
        for key, schema in _properties(parameters).items():
            opening = literal(f"<parameter={key}>\n")
            times = "" if isinstance(required, list) and key in required else "?"
            parts.append(f'({opening} {self._value_rule(grammar, schema, parameters)} "\\n"){times}')
        return " ".join([*parts, literal("</function>")])

    @staticmethod
    def _value_rule(grammar: Grammar, schema: Any, root: Schema) -> str:
        schema = _resolved(schema, root)
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if choices and isinstance(choices, list):
            texts = (choice if isinstance(choice, str) else json.dumps(choice) for choice in choices)
            value = f"({' | '.join(map(literal, texts))})"
        elif "string" in _types(schema, root):
            return grammar.through("</parameter>")
        else:
            value = grammar.schema(
                {key: root[key] for key in ("$defs", "definitions") if key in root} | schema
            )
        return value + " " + literal("\n</parameter>")


def _properties(parameters: Schema) -> dict[str, Any]:
    properties = parameters.get("properties")
    return properties if isinstance(properties, dict) else {}


def _resolved(schema: Any, root: Schema) -> dict[str, Any]:
    """The schema, or the one in `root` that it refers to."""
    if isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str):
        schema = root
        for key in reference.split("/")[1:]:
            schema = schema.get(key) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def _types(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a schema names. A part is read once, however many references lead to it."""
    types: set[str] = set()
    parts, seen = [schema], dict[int, Schema]()
    while parts:
        part = _resolved(parts.pop(), root)
        if id(part) in seen:
            continue
        seen[id(part)] = part
        match part:
            case {"type": str(name)}:
                types.add(name)
            case {"type": list(names)}:
                types.update(map(str, names))
            case {"anyOf": list(members)} | {"oneOf": list(members)} | {"allOf": list(members)}:
                parts += members
            case {"enum": [str(), *_]} | {"const": str()}:
                types.add("string")
    return types


_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
_PYTHON_WORDS = {
    "True": "true",
    "False": "false",
    "None": "null",
}  # the templates write these in earlier calls


def _value(text: str, types: set[str]) -> Any:
    """JSON, unless the schema takes a string and not the type that the text would have as JSON."""
    try:
        value = wire.load(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    kind = _JSON_TYPES.get(type(value))
    return (
        value if "string" not in types or kind in types or (kind == "integer" and "number" in types) else text
    )
