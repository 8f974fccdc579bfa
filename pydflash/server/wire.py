"""JSON and server-sent events, as bytes."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from fastapi.responses import Response

# ASCII only: some clients end an event at any of Unicode's line breaks.
_dump = json.JSONEncoder(separators=(",", ":")).encode


def load(text: str | bytes) -> Any:
    """JSON without the NaN and Infinity that Python allows. Anything else raises `ValueError`."""

    def reject(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        return json.loads(text, parse_constant=reject, strict=False)
    except RecursionError:
        raise ValueError("it nests too deeply") from None


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_dump(value), status, headers, "application/json")


def event(value: object) -> str:
    return f"data: {_dump(value)}\n\n"
