"""The options of a request."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from pydflash import _native
from pydflash.core.arguments import assign, whole_number
from pydflash.generation.schema import schema_grammar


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
        values["grammar"] = schema_grammar(schema)

    request = _native.Request()
    assign(request, **values)
    return request
