"""JSON schemas as grammars. The native code compiles them, and sets the limits."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from pydflash import _native
from pydflash.core.text import well_formed
from pydflash.errors import BadValueError


def schema_grammar(
    schema: Mapping[str, Any] | str,
    work: _native.SchemaWork | None = None,
    *,
    order_states: int = 0,
    relaxed: bool = False,
) -> str:
    """Schemas that are given the same `work` share one limit.

    With `order_states`, an object's properties may come in any order, and the grammar may spend so many rules
    on counting them. `relaxed` skips what cannot be enforced.
    """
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
