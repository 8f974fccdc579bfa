"""Parses `spec_type`, and wraps a function that makes drafts."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from pydflash import _native
from pydflash.core.arguments import whole_number
from pydflash.errors import DraftWarning, ModelError, warn
from pydflash.formats.resolve import has_mtp_layer, try_drafter

DraftFunction = Callable[[list[int], int], Sequence[int] | tuple[Sequence[int], Sequence[int]]]
"""Given all tokens so far and a budget, gives a chain, or a tree's tokens and parents (-1: the anchor)."""

TreeFunction = Callable[[Sequence[int], int], _native.Tree]
"""A draft function as the native code calls it."""

LOOKUP_TYPES = ("ngram-mod", "ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-cache", "lookup")
"""llama.cpp's kinds of lookup, which all mean ours."""

_LACKING = {"eagle3": "EAGLE-3", "lilicorr": "LiLiCorr"}


class SpecTypes(NamedTuple):
    """What llama.cpp's list of types asks for."""

    kinds: tuple[str, ...]
    """The drafter must be of one of these. Empty: the list names no drafter."""
    lookup: bool


def parse_spec_type(spec_type: str | Sequence[str]) -> SpecTypes:
    """Takes names with commas between them, or a list of names."""
    text = ",".join(map(str, spec_type)) if isinstance(spec_type, list | tuple) else str(spec_type)
    names = dict.fromkeys(name.strip() for name in text.split(","))
    drafters = [_kinds(name) for name in names if name not in ("none", *LOOKUP_TYPES)]
    if "none" in names:
        return SpecTypes((), False)
    if len(drafters) > 1:
        raise ValueError(f"spec_type may name one drafter beside the lookup, not {text!r}")
    return SpecTypes(drafters[0] if drafters else (), any(name in LOOKUP_TYPES for name in names))


def _kinds(spec_type: str) -> tuple[str, ...]:
    name = spec_type.removeprefix("draft-")
    if name in _LACKING:
        raise ValueError(f"spec_type is {spec_type}, but pydflash cannot run {_LACKING[name]} drafters")
    kinds = _native.drafter_kinds()
    # llama.cpp's name may stand for several of our kinds, as "dflash" does for DFlash2 too.
    allowed = tuple(kind.name for kind in kinds if name in (kind.name, kind.spec_type))
    if not allowed:
        known = ", ".join([*sorted(f"draft-{kind.name}" for kind in kinds), *LOOKUP_TYPES])
        raise ValueError(f"spec_type must be none or a list of {known}, not {spec_type!r}")
    return allowed


def own_mtp_loads(target: Path) -> bool:
    """Whether the target's file holds an MTP layer that llama.cpp has loaded in a child process."""
    if not has_mtp_layer(target):
        return False
    try:
        try_drafter(target, target)
    except ModelError as error:
        warn_of_unused_mtp(str(error))
        return False
    return True


def warn_of_unused_mtp(reason: str) -> None:
    choices = "--spec-type draft-mtp,lookup (spec_type=) insists on it, and --spec-type lookup leaves it out"
    warn(f"the target's MTP layer is not used: {reason}; {choices}", DraftWarning)


def as_tree_function(function: DraftFunction) -> TreeFunction:
    def draft(tokens: Sequence[int], budget: int) -> _native.Tree:
        tree = _native.Tree(tokens[-1])
        drafted: Any = function(cast(list[int], tokens), budget)
        if not hasattr(drafted, "__len__"):
            raise TypeError(f"a draft function must return tokens, or tokens and parents, not {drafted!r}")
        is_tree = isinstance(drafted, tuple) and len(drafted) == 2 and hasattr(drafted[0], "__len__")
        nodes, parents = drafted if is_tree else (drafted, range(-1, len(drafted) - 1))
        if len(nodes) != len(parents):
            raise ValueError(f"the draft has {len(nodes)} tokens but {len(parents)} parents")
        for i, (token, parent) in enumerate(zip(nodes, parents, strict=True)):
            parent = whole_number(parent, f"the parent of drafted node {i}", low=-1, high=i - 1)
            tree.add(parent + 1, whole_number(token, "a drafted token"))
        return tree

    return draft
