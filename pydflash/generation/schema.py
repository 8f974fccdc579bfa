"""JSON schemas as grammars. llama.cpp's conversion recurses without a limit, so the limits are set here."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydflash import _native
from pydflash.errors import BadValueError

_MAX_DEPTH = 64
_MAX_ITEMS = 500  # in an object, and characters in a name or a pattern
_MAX_DEPTH_THROUGH_REFS = 4000

# Each choice of a request and each prompt of a batch brings the same schema, and a large one converts slowly.
_convert = functools.lru_cache(maxsize=4)(_native.json_schema_grammar)


def schema_grammar(schema: Mapping[str, Any] | str) -> str:
    try:
        root = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
        objects = list(_objects(root, 0))
    except RecursionError:
        raise BadValueError(f"json_schema nests deeper than {_MAX_DEPTH}") from None
    except json.JSONDecodeError as error:
        raise BadValueError(f"json_schema is not JSON: {error}") from None

    ref_depths: dict[str, int] = {}
    for value, depth in objects:
        if max(map(len, [value, *value, _text(value, "pattern")])) > _MAX_ITEMS:
            raise BadValueError(f"json_schema has an object, a name or a pattern longer than {_MAX_ITEMS}")
        if ref := _text(value, "$ref"):
            ref_depths[ref] = max(depth, ref_depths.get(ref, 1))
    # The conversion follows each reference once, so it goes no deeper than all of them in a row.
    if sum(ref_depths.values()) > _MAX_DEPTH_THROUGH_REFS:
        raise BadValueError(f"json_schema has $refs whose depths add up to over {_MAX_DEPTH_THROUGH_REFS}")
    for ref in ref_depths:
        _check_leads_to_schema(root, ref)
    return _convert(json.dumps(root))


def _objects(value: object, depth: int) -> Iterator[tuple[dict[str, Any], int]]:
    if depth > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        yield value, depth
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _objects(item, depth + 1)


def _text(value: object, key: str) -> str:
    found = value.get(key) if isinstance(value, dict) else None
    return found if isinstance(found, str) else ""


def _check_leads_to_schema(root: Any, first: str) -> None:
    ref = first
    for _ in range(_MAX_DEPTH):
        if not ref.startswith("#/"):  # The end, or a kind that the conversion refuses.
            return
        value = root
        try:
            for key in ref.split("/")[1:]:
                value = value[int(key) if isinstance(value, list) else key]
        except (LookupError, TypeError, ValueError):
            raise BadValueError(f"json_schema has nothing at the $ref {ref!r:.80}") from None
        ref = _text(value, "$ref")
    raise BadValueError(f"json_schema's $ref {first!r:.80} leads only to more references")
