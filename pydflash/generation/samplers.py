"""The names of llama.cpp's samplers, and the settings that a model's file recommends for them."""

from collections.abc import Mapping, Sequence
from typing import Any

# By their letters.
SAMPLERS = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "y": "typ_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "t": "temperature",
    "i": "infill",
    "a": "adaptive_p",
}
_SPELLINGS = {name.replace("_", ""): name for name in SAMPLERS.values()}
_SPELLINGS |= {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p", "typicalp": "typ_p"}

_FILE_KEYS = {"temp": "temperature", "penalty_last_n": "repeat_last_n", "penalty_repeat": "repeat_penalty"}
_FILE_KEYS |= {name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")}
_FILE_KEYS |= {name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")}


def sampler_names(given: str | Sequence[str]) -> tuple[list[str], list[str]]:
    """The usual names of those that are known, and the rest. A string has a letter for each."""
    found = [
        SAMPLERS.get(name)
        if isinstance(given, str)
        else _SPELLINGS.get(name.strip().lower().replace("_", "").replace("-", ""))
        for name in given
    ]
    unknown = [name for name, usual in zip(given, found, strict=True) if name and not usual]
    return list(filter(None, found)), unknown


def file_defaults(keys: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a GGUF file's `general.sampling` keys set."""
    found = {option: keys.get(f"general.sampling.{key}") for key, option in _FILE_KEYS.items()}
    options: dict[str, Any] = {name: value for name, value in found.items() if isinstance(value, int | float)}
    if isinstance(sequence := keys.get("general.sampling.sequence"), str) and sequence:
        options["samplers"] = sampler_names(sequence.split(";"))[0]
    return options
