"""Checks of Python's values on their way to native code, whose own errors would name no argument."""

import operator
from typing import Any

from pydflash.errors import BadTypeError, BadValueError

_INT32 = 2**31


def whole_number(value: Any, name: str, *, low: int = -_INT32, high: int = _INT32 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise BadTypeError(f"{name} must be an integer, not {value!r}") from None
    if not low <= number <= high:
        raise BadValueError(f"{name} must be from {low} to {high}, not {number}")
    return number


def assign(target: object, /, **values: Any) -> None:
    """Sets a native object's fields, leaving those that are None at their defaults."""
    for name, value in values.items():
        try:
            if value is not None:
                setattr(target, name, value)
        except TypeError:
            if type(value) is int and abs(value) >= _INT32:
                raise BadValueError(f"{name} is out of range: {value}") from None
            raise BadTypeError(f"{name} cannot be {value!r:.80}") from None
