"""JSON settings, with the type and range of each value checked as it is read."""

import json
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from pydflash.core.text import decode_text
from pydflash.errors import ModelError
from pydflash.formats.files import refuse_placeholder

Keys = dict[str, Any]

MAX_INTEGER = 1 << 30
MAX_TEXT_BYTES = 1 << 27


def read_file(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise ModelError(f"{path.name} has {size} bytes; the limit is {MAX_TEXT_BYTES}")
    try:
        return decode_text(path.read_bytes())
    except ValueError as error:
        raise ModelError(f"{path.name} is {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    text = read_file(path)
    refuse_placeholder(path)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path.name} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise ModelError(f"{path.name} must hold a JSON object")
    return values


class Config:
    """Settings in which null means absent. A getter that is given no default requires its key."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def __or__(self, other: "Config") -> "Config":
        return Config(self.values | other.values)

    def section(self, key: str) -> "Config":
        return Config(self._get(key, {}, lambda value: type(value) is dict, "an object"))

    def integer(self, key: str, default: int | None = None, low: int = 1, high: int = MAX_INTEGER) -> int:
        def valid(value: Any) -> bool:
            return type(value) is int and low <= value <= high

        return int(self._get(key, default, valid, f"an integer from {low} to {high}"))

    def number(self, key: str, default: float | None = None) -> float:
        def valid(value: Any) -> bool:
            return type(value) in (int, float) and 1e-30 < value < 1e30

        return float(self._get(key, default, valid, "a positive number"))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return bool(self._get(key, default, lambda value: type(value) is bool, "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, lambda value: type(value) is str, "a string"))

    def choice(self, key: str, *options: str) -> str:
        """One of `options`; the first is the default."""
        return str(self._get(key, options[0], lambda value: value in options, " or ".join(options)))

    def items(self, key: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        def valid(value: Any) -> bool:
            return type(value) is list and all(type(item) is kind for item in value)

        return cast(list[Any], self._get(key, default, valid, f"a list of {kind.__name__}"))

    def only(self, key: str, supported: object) -> None:
        """Refuses a setting that asks for something that is not implemented."""
        if self.values.get(key, supported) != supported:
            raise ModelError(f"{key} = {reprlib.repr(self.values[key])} is not supported, only {supported!r}")

    def _get(self, key: str, default: object, valid: Callable[[Any], bool], expected: str) -> Any:
        value = self.values.get(key, default)
        if value is None:
            raise ModelError(f"the setting {key} is missing")
        if not valid(value):
            raise ModelError(f"{key} must be {expected}, not {reprlib.repr(value)}")
        return value
