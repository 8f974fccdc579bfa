"""What a generator may be told of its drafter besides a file: its kind, or a function that stands for it."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from pydflash import _native
from pydflash.core.arguments import whole_number

DraftFunction = Callable[[list[int], int], Sequence[int] | tuple[Sequence[int], Sequence[int]]]
"""Given all tokens so far and a budget, gives a chain, or a tree's tokens and parents (-1: the anchor)."""


def allowed_kinds(spec_type: str | None) -> tuple[str, ...] | None:
    """None allows any kind, and an empty tuple no drafter."""
    if spec_type in (None, "none"):
        return None if spec_type is None else ()
    name = str(spec_type).removeprefix("draft-")
    kinds = _native.drafter_kinds()
    # llama.cpp's name may stand for several of our kinds, as "dflash" does for DFlash2 too.
    allowed = tuple(kind.name for kind in kinds if name in (kind.name, kind.spec_type))
    if not allowed:
        known = ", ".join(sorted(f"draft-{kind.name}" for kind in kinds))
        raise ValueError(f"spec_type must be none or one of {known}, not {spec_type!r}")
    return allowed


def as_tree_function(function: DraftFunction) -> Callable[[Sequence[int], int], _native.Tree]:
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
