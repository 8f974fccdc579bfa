"""JSON schemas as grammars. The native code compiles them, and sets the limits."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from pydflash import _native
from pydflash.core.text import well_formed
from pydflash.errors import BadTypeError, BadValueError, OptionError

Schema = Mapping[str, Any] | str | type
"""A JSON schema as a dict or as text, or a pydantic model."""


def is_pydantic_model(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "model_json_schema")


def as_schema(schema: Any) -> Mapping[str, Any] | str:
    """A pydantic model's schema. Any other is left as it is."""
    if isinstance(schema, type) and not is_pydantic_model(schema):
        raise BadTypeError(f"a schema must be a dict, a string or a pydantic model, not {schema.__name__}")
    found: Mapping[str, Any] | str = schema.model_json_schema() if is_pydantic_model(schema) else schema
    return found


def schema_of_format(response_format: Any) -> Any:
    """The schema in OpenAI's `response_format`; None for plain text. A schema stands for itself."""
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_schema" | "json_object"}:
            nested = (response_format.get("json_schema") or {}).get("schema")
            schema = response_format.get("schema") if nested is None else nested
            if schema is None and response_format["type"] == "json_schema":
                raise OptionError("response_format", "the type json_schema needs json_schema.schema")
            return schema or {"type": "object"}
    return response_format


def schema_grammar(
    schema: Schema,
    work: _native.SchemaWork | None = None,
    *,
    order_states: int = 0,
    relaxed: bool = False,
) -> str:
    """Schemas that are given the same `work` share one limit.

    With `order_states`, an object's properties may come in any order, and the grammar may spend so many rules
    on counting them. `relaxed` skips what cannot be enforced.
    """
    schema = as_schema(schema)
    try:
        root = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps(root, ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise BadValueError("json_schema nests too deeply") from None
    except json.JSONDecodeError as error:
        raise BadValueError(f"json_schema is not JSON: {error}") from None
    text = well_formed(text)
    return (
        _native.json_schema_grammar(text, work, order_states, relaxed)
        if work
        else _compile_alone(text, order_states, relaxed)
    )


@functools.lru_cache(maxsize=4)  # Each prompt of a batch brings the same schema.
def _compile_alone(text: str, order_states: int, relaxed: bool) -> str:
    return _native.json_schema_grammar(text, _native.SchemaWork(), order_states, relaxed)
