"""A request's options as llama-server reports them, in /props, /slots and `generation_settings`."""

from typing import Any

from pydflash import _native
from pydflash.generation import GeneratorInfo, Options
from pydflash.generation.options import declared_options
from pydflash.server.settings import Settings


def _defaults() -> dict[str, Any]:
    request = _native.Request()
    names = (name for name, _, _ in declared_options())
    values = {name: getattr(request, name, None) for name in names} | {"seed": -1}
    return {name: round(value, 6) if type(value) is float else value for name, value in values.items()}


_DEFAULTS = _defaults() | {
    "stream": False,
    "timings_per_token": False,
    "backend_sampling": False,
    "chat_format": "Content-only",
    "reasoning_format": "none",
    "reasoning_in_content": False,
    "generation_prompt": "",
}

# Their values are names of ours, and no client's text.
_NAMES = {"samplers", "chat_format", "reasoning_format", "generation_prompt"}


def params(
    options: Options, info: GeneratorInfo, settings: Settings, *, public: bool = False
) -> dict[str, Any]:
    """Those that JSON can hold, with the defaults of any that are not set.

    The `public` ones hold none of a client's text, so that other clients may see them.
    """
    values = _DEFAULTS | {name: value for name, value in options.items() if value is not None}
    shown = int | float if public else int | float | str | list
    plain = {
        name: value
        for name, value in values.items()
        if (isinstance(value, shown) or name in _NAMES) and name != "cache_salt"
    }
    types = ("ngram-mod" if source == "lookup" else f"draft-{source}" for source in info.draft_sources)
    return plain | {
        "n_predict": values["max_tokens"],
        "n_probs": values["logprobs"] or 0,
        "speculative.types": ",".join(types) or "none",
        "lora": [{"id": id, "scale": scale} for id, (_, scale) in enumerate(settings.lora)],
    }
