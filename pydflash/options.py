"""The options of a request, and how Python's values become native ones."""

import json
import operator
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from pydflash import _native

_INT32 = 2**31
_MAX_SCHEMA_DEPTH = 64
_MAX_SCHEMA_ITEMS = 500  # and characters in a name or a pattern; llama.cpp's conversion recurses on both


class Options(TypedDict, total=False):
    """The keywords of `generate`, `stream`, `generate_batch` and `submit`. None gives an option its default.

    The sampling options have llama.cpp's meanings and defaults.
    """

    max_tokens: int | None
    """Default -1: until an end token, or until the context is full."""
    stop: str | Sequence[str] | None
    """The text ends before the first of these."""
    temperature: float | None
    """Default 0.8; 0 is greedy."""
    top_k: int | None
    """Default 40; 0 is off."""
    top_p: float | None
    """Default 0.95; 1 is off."""
    min_p: float | None
    """Default 0.05; 0 is off."""
    repeat_penalty: float | None
    """Default 1: off."""
    repeat_last_n: int | None
    """How many tokens the penalties look back, into the prompt too. Default 64; -1 is all."""
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    """Default -1: a random one. A seed gives the same text in every mode, lane and batch."""
    grammar: str | None
    """GBNF, with a rule called root."""
    json_schema: Mapping[str, Any] | str | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    logprobs: int | None
    """Asks for each token's log-probability, and for this many of the most probable ones."""
    speculation: Literal["auto", "chain", "tree", "off"] | None
    """Default "auto": the width that gives the most tokens a second, down to no drafting."""
    draft_max: int | None
    """The most tokens on a draft's path. Default: the drafter's whole block."""
    draft_p_min: float | None
    """A draft ends where the drafter's confidence in its next token is below this."""
    tree_budget: int | None
    """The most tokens in a tree. Default 31 for "tree", and `max_tree_budget` for "auto"."""
    cache_prompt: bool | None
    """Default True: reuse the cache of a prefix that the prompt shares with an earlier one."""
    tools: Sequence[Mapping[str, Any]] | None
    """For the chat template."""
    chat_template_kwargs: Mapping[str, Any] | None


def whole_number(value: Any, name: str, *, low: int = -_INT32, high: int = _INT32 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {number}")
    return number


def assign(target: object, values: Mapping[str, Any]) -> None:
    """Sets a native object's fields, leaving those that are None at their defaults."""
    for name, value in values.items():
        try:
            if value is not None:
                setattr(target, name, value)
        except TypeError:
            if type(value) is int and abs(value) >= _INT32:
                raise ValueError(f"{name} is out of range: {value}") from None
            raise TypeError(f"{name} cannot be {value!r:.80}") from None


def native_request(options: Options) -> _native.Request:
    """All of a request but its prompt."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"there is no option {min(unknown)!r}")
    values: dict[str, Any] = dict(options) | {"tools": None, "chat_template_kwargs": None}

    seed = values.get("seed")
    seed = -1 if seed is None else whole_number(seed, "seed", low=-(2**63), high=2**64 - 1)
    values["seed"] = secrets.randbits(32) if seed == -1 else seed % 2**64
    if isinstance(values.get("stop"), str):
        values["stop"] = [values["stop"]]
    if (mode := values.get("speculation")) is not None:
        if not isinstance(mode, str) or mode not in _native.Speculation.__members__:
            raise ValueError(f"speculation must be auto, chain, tree or off, not {mode!r}")
        values["speculation"] = _native.Speculation[mode]
    if (schema := values.pop("json_schema", None)) is not None:
        if values.get("grammar"):
            raise ValueError("give grammar or json_schema, not both")
        values["grammar"] = _schema_grammar(schema)

    request = _native.Request()
    assign(request, values)
    return request


def _schema_grammar(schema: Mapping[str, Any] | str) -> str:
    def check_size(value: object, depth: int) -> None:
        if depth > _MAX_SCHEMA_DEPTH:
            raise RecursionError
        if isinstance(value, dict):
            texts = [*value, *(text for text in [value.get("pattern")] if isinstance(text, str))]
            if max(map(len, [value, *texts])) > _MAX_SCHEMA_ITEMS:
                raise ValueError(
                    f"json_schema has an object, a name or a pattern longer than {_MAX_SCHEMA_ITEMS}"
                )
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                check_size(item, depth + 1)

    try:
        parsed = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
        check_size(parsed, 0)
    except RecursionError:
        raise ValueError(f"json_schema nests deeper than {_MAX_SCHEMA_DEPTH}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"json_schema is not JSON: {error}") from None
    return _native.json_schema_grammar(json.dumps(parsed))
