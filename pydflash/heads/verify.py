"""Verifying a draft against the target's results, for callers who run their own target."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pydflash import _native
from pydflash.arrays import on_host, with_axes
from pydflash.arrays.frameworks import Array
from pydflash.core.arguments import whole_number
from pydflash.heads.compiling import graph_break
from pydflash.heads.tree import Tree


class Verified(NamedTuple):
    tokens: list[int]
    """The new text: the accepted tokens, and then the target's own, which is the next anchor."""
    nodes: list[int]
    """The node that each was picked at, the anchor first. The target's cache keeps these rows."""


@graph_break
def verify(
    draft: Tree | Array,
    logits: Array,
    *,
    temperature: float = 0.0,
    seed: int | None = None,
    position: int | None = None,
) -> Verified:
    """Follows a tree, or a chain with its anchor first, as far as the target's `logits` [nodes, V] agree.

    Sampling needs a `seed` and the anchor's `position` in the text. It adds the noise that `sample_chains`
    adds. The text has the target's distribution, and is the same whatever was drafted.
    """
    tokens, parents = _nodes(draft)
    logits = with_axes(logits, "logits", "nodes", "V")
    if len(logits) != len(tokens) or not logits.shape[1]:
        raise ValueError(f"logits has shape {list(logits.shape)}; expected [{len(tokens)}, V]")
    if temperature == 0:
        best = logits.argmax(-1).tolist()
        return _walk(tokens, parents, lambda node, _: best[node])
    if seed is None or position is None:
        raise ValueError("sampling needs a seed, and the anchor's position")
    bits = whole_number(seed, "seed", low=-(2**63), high=2**64 - 1) % 2**64
    first = whole_number(position, "position", low=0) + 1

    def sample(node: int, depth: int) -> int:
        row = np.ascontiguousarray(on_host(logits[node], "logits"), np.float32)
        return _native.sample_token(_native.Array(row), float(temperature), bits, first + depth)

    return _walk(tokens, parents, sample)


@graph_break
def accept(draft: Tree | Array, picks: Array) -> Verified:
    """`verify` for a caller with a sampler of its own: `picks` [nodes] is its token at each node."""
    tokens, parents = _nodes(draft)
    picked = _token_list(picks, "picks")
    if len(picked) != len(tokens):
        raise ValueError(f"picks has {len(picked)} tokens, but the draft has {len(tokens)} nodes")
    return _walk(tokens, parents, lambda node, _: picked[node])


def _nodes(draft: Tree | Array) -> tuple[list[int], list[int]]:
    """Each node's token and parent."""
    if isinstance(draft, Tree):
        return draft.tokens.tolist(), draft.parents.tolist()
    if not (chain := _token_list(draft, "draft")):
        raise ValueError("draft is empty; a chain starts with its anchor")
    return chain, list(range(-1, len(chain) - 1))


def _token_list(tokens: Array, name: str) -> list[int]:
    return [whole_number(token, f"a token in {name}") for token in with_axes(tokens, name, "nodes").tolist()]


def _walk(tokens: list[int], parents: list[int], pick: Callable[[int, int], int]) -> Verified:
    """`pick(node, depth)` is asked only along the path."""
    children = {edge: node for node, edge in enumerate(zip(parents, tokens, strict=True))}
    path = Verified([], [])
    node: int | None = 0
    while node is not None:
        path.tokens.append(token := pick(node, len(path.nodes)))
        path.nodes.append(node)
        node = children.get((node, token))
    return path
