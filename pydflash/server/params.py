"""A request's options as llama-server reports them, in /props, /slots and `generation_settings`."""

from typing import Any

from pydflash import _native
from pydflash.generation import Options
from pydflash.generation.options import declared_options


def _defaults() -> dict[str, Any]:
    request = _native.Request()
    names = (name for name, _, _ in declared_options())
    values = {name: getattr(request, name, None) for name in names} | {"seed": -1}
    return {name: round(value, 6) if type(value) is float else value for name, value in values.items()}


_DEFAULTS = _defaults()


def params(options: Options) -> dict[str, Any]:
    """Those that JSON can hold, with the defaults of any that are not set."""
    values = _DEFAULTS | {name: value for name, value in options.items() if value is not None}
    plain = {name: value for name, value in values.items() if isinstance(value, int | float | str | list)}
    return plain | {"n_predict": values["max_tokens"], "n_probs": values["logprobs"] or 0}
