"""The errors and warnings that pydflash adds to Python's own."""

import inspect
import warnings


class BadValueError(ValueError):
    """An argument is refused. The server takes a plain `ValueError` for a fault of its own."""


class OptionError(BadValueError):
    """One option of a request is refused. The server names it in its error's `param`."""

    def __init__(self, option: str, reason: str) -> None:
        super().__init__(option, reason)
        self.option, self.reason = option, reason

    def __str__(self) -> str:
        return f"{self.option}: {self.reason}"


class BadTypeError(TypeError):
    """A request has an argument of the wrong type. The server answers it with status 400."""


class ModelError(ValueError):
    """A model file is broken, unsupported, or does not fit its partner."""


class DraftWarning(UserWarning):
    """The text is right, but drafting is not speeding it up as it should."""


def warn(message: str, category: type[Warning]) -> None:
    """Warns from the line that called into this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("pydflash."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
