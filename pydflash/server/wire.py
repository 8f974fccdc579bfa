"""JSON and server-sent events, as bytes."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from fastapi.responses import Response

from pydflash.core.text import well_formed

MAX_DEPTH = 200  # well below what Python, pydantic and Jinja can recurse through

# ASCII only: some clients end an event at any of Unicode's line breaks.
_dump = json.JSONEncoder(separators=(",", ":")).encode


class TooDeepError(ValueError):
    pass


def load(text: str | bytes) -> Any:
    """JSON without the NaN and Infinity that Python allows. Anything else raises `ValueError`."""

    def reject(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    with contextlib.suppress(RecursionError):
        value = json.loads(text, parse_constant=reject, strict=False)
        if not any(itertools.islice(_levels(value), MAX_DEPTH, None)):
            return _well_formed(value)
    raise TooDeepError(f"it nests too deeply: the limit is {MAX_DEPTH} levels")


def load_object(text: str) -> dict[str, Any] | None:
    """None for any other text."""
    with contextlib.suppress(ValueError):
        if isinstance(value := load(text), dict):
            return value
    return None


def _well_formed(value: Any) -> Any:
    """JavaScript leaves half of a surrogate pair where it cuts a string inside an emoji."""
    spelled = json.dumps(value, ensure_ascii=False)
    mended = well_formed(spelled)
    return value if mended == spelled else json.loads(mended)


def _levels(value: object) -> Iterator[list[Any]]:
    """The arrays and objects of a JSON value, a level of nesting at a time."""
    level: list[Any] = [value]
    while level := [item for item in level if type(item) in (list, dict)]:
        yield level
        level = [item for part in level for item in (part.values() if isinstance(part, dict) else part)]


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_dump(value), status, headers, "application/json")


def event(value: object) -> str:
    return f"data: {_dump(value)}\n\n"
