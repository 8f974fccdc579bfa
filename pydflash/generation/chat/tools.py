"""Tools as Python programs have them, turned into the JSON of OpenAI's chat completions."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydflash.errors import BadTypeError
from pydflash.generation.schema import is_pydantic_model

Tool = Mapping[str, Any] | Callable[..., Any]
"""OpenAI's description of a function, a pydantic model of its arguments, or a function with type hints."""


def tool_dicts(tools: Sequence[Tool] | None) -> list[Mapping[str, Any]]:
    if not isinstance(tools, list | tuple | None):
        raise BadTypeError(f"tools must be a list, not {type(tools).__name__}")
    return [_described(tool) if callable(tool) else tool for tool in tools or ()]


def _described(tool: Any) -> dict[str, Any]:
    if not (is_pydantic_model(tool) or inspect.isroutine(tool)):
        raise BadTypeError(f"a tool must be a dict, a function or a pydantic model, not {tool!r:.80}")
    parameters = tool.model_json_schema() if is_pydantic_model(tool) else _arguments_schema(tool)
    description = inspect.cleandoc(tool.__doc__ or "")
    parameters = {key: value for key, value in parameters.items() if key not in ("title", "description")}
    function = {"name": tool.__name__, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _arguments_schema(function: Any) -> dict[str, Any]:
    try:
        import pydantic
    except ModuleNotFoundError:
        raise ImportError("a function as a tool needs pydantic: run pip install pydantic") from None
    try:
        schema = pydantic.TypeAdapter(function).json_schema()
    except pydantic.PydanticUserError as error:
        reason = str(error).splitlines()[0]
        raise BadTypeError(f"the tool {function.__name__} has no JSON schema: {reason}") from None
    if schema.get("type") != "object":
        raise BadTypeError(f"the tool {function.__name__} must take all of its arguments by name")
    return schema
