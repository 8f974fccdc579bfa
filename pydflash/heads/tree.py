"""Draft trees: their scores, their builder, and the indices that an engine reads from their masks."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pydflash import _native
from pydflash.arrays import Call, as_array, on_host, with_axes
from pydflash.arrays.frameworks import Array, framework_of
from pydflash.core.arguments import whole_number
from pydflash.heads.compiling import Layouts, graph_break, graph_operator

_MAX_POSITIONS, _MAX_CANDIDATES = 256, 64
_ROUNDING = 0.01  # by which a log-probability may lie above 0


class TreeScores:
    """K candidates for each of n positions, and the score of each after every candidate before it."""

    def __init__(self, anchor: int, ids: Array, fetch: Callable[[], _native.TreeScores]) -> None:
        self.anchor = anchor
        self.ids = ids
        """[n, K]. A head gives int32, best logit first."""
        self.n_cand, self.top_k = map(int, ids.shape)
        self._fetch = fetch

    @staticmethod
    @graph_break
    def from_top_k(anchor: int, ids: Array, logprobs: Array, *, normalize: bool = False) -> "TreeScores":
        """From any drafter's candidates `ids` [n, K] for the positions after `anchor`, in any order.

        `logprobs` is [n, K], or [n, K, K] if it depends on the token before: `[i, p, c]` is then for
        candidate c after candidate p of position i - 1, and `[0, 0]` follows the anchor. With `normalize`
        they are logits, and a softmax over the K candidates gives the probabilities.
        """
        anchor, ids = whole_number(anchor, "anchor", low=0), with_axes(ids, "ids", "n", "K")
        n = whole_number(ids.shape[0], "the number of positions in ids", low=1, high=_MAX_POSITIONS)
        k = whole_number(ids.shape[1], "the number of candidates in ids", low=1, high=_MAX_CANDIDATES)
        tokens, scores = on_host(ids, "ids"), on_host(logprobs, "logprobs").astype(np.float64)
        if scores.shape not in ((n, k), (n, k, k)):
            raise ValueError(f"logprobs has shape {list(scores.shape)}; expected {[n, k]} or {[n, k, k]}")
        if tokens.dtype.kind not in "iu":
            raise TypeError(f"ids must hold integers, not {tokens.dtype}")
        for extreme in tokens.min(), tokens.max():
            whole_number(extreme, "a token in ids", low=0)
        if (np.diff(np.sort(tokens)) == 0).any():
            raise ValueError("ids holds a token twice at one position")
        if np.isnan(scores).any():
            raise ValueError("logprobs holds NaN")
        if not normalize and scores.max() > _ROUNDING:
            raise ValueError(f"logprobs holds {scores.max():g}, which is above 0; logits need normalize=True")

        values = scores.ravel().tolist()
        logits, pairs = (values, []) if scores.ndim == 2 else ([0.0] * tokens.size, values)
        lattice = _native.TreeScores(anchor, k, tokens.ravel().tolist(), logits, pairs)
        lattice.normalized = not normalize
        return TreeScores(anchor, ids, lambda: lattice)

    @cached_property
    def _lattice(self) -> _native.TreeScores:
        return self._fetch()

    @graph_break
    def topk(self, prefix: Sequence[int], next_depth: int) -> tuple[Array, Array]:
        """The log-probabilities and ids of the K tokens that may follow `prefix`, best first.

        `prefix` leaves the anchor out, so it has `next_depth - 1` tokens.
        """
        tokens = [whole_number(token, "a token of the prefix") for token in prefix]
        children = self._lattice.topk(tokens, whole_number(next_depth, "next_depth"))
        framework = framework_of(self.ids)
        return (
            framework.from_numpy(np.array([child.logprob for child in children], np.float32)),
            framework.from_numpy(np.array([child.token for child in children], np.int32)),
        )


class Tree:
    """A draft, in NumPy arrays. Node 0 is the anchor, whose parent is -1. Parents precede their children."""

    def __init__(self, tree: _native.Tree) -> None:
        self._tree = tree
        self.tokens = np.array(tree.tokens, np.int32)
        self.parents = np.array(tree.parents, np.int32)
        self.depths = np.array(tree.depths, np.int32)
        self.logprobs = np.array(tree.logprobs, np.float32)
        """Of the path to each node."""

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        """Cell (i, j) is set when j is i or an ancestor of i."""
        return np.frombuffer(self._tree.mask(), np.bool_).reshape(len(self), len(self)).copy()

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"Tree(tokens={self.tokens.tolist()}, parents={self.parents.tolist()})"

    def __str__(self) -> str:
        return self.draw()

    def draw(self, label: Callable[[int], object] = str) -> str:
        """A line for each node, with its path's probability. `label` names a token."""

        def lines(parent: int, indent: str) -> Iterator[str]:
            children = np.flatnonzero(self.parents == parent).tolist()
            for node in children:
                branch, below = ("└─ ", "   ") if node == children[-1] else ("├─ ", "│  ")
                yield f"{indent}{branch}{label(int(self.tokens[node]))}  {math.exp(self.logprobs[node]):.1%}"
                yield from lines(node, indent + below)

        return "\n".join([str(label(int(self.tokens[0]))), *lines(0, "")])


@graph_break
def build_tree(
    scores: TreeScores, budget: int = 31, chain_seed: bool = False, *, threshold: float | None = None
) -> Tree:
    """Builds a draft tree from a head's `score_candidates`, or from `TreeScores.from_top_k`.

    It adds the most probable remaining path until there are `budget` nodes besides the anchor. With
    `chain_seed`, the greedy chain goes in first. Other paths less probable than `threshold` are left out.
    """
    if not isinstance(scores, TreeScores):
        raise TypeError(
            f"scores must come from score_candidates or from_top_k, not be a {type(scores).__name__}"
        )
    budget = whole_number(budget, "budget")
    return Tree(_native.build_tree(scores._lattice, budget, bool(chain_seed), float(threshold or 0)))


class TreeIndices(NamedTuple):
    """All int64, in SGLang's spelling. A missing link is -1."""

    positions: Array
    """[B * N]: the verified length plus the number of ancestors."""
    retrive_index: Array
    """[B, N]: b * N + i."""
    retrive_next_token: Array
    """[B, N]: the first child."""
    retrive_next_sibling: Array
    """[B, N]: the next node with the same parent."""


def _index_layouts(mask: Array, verified_seq_len: Array, **_: Any) -> Layouts:
    trees = len(verified_seq_len)
    nodes = mask.shape[1] if mask.ndim > 1 else int(math.sqrt(len(mask) // trees))
    return [((trees * nodes,), "int64"), *[((trees, nodes), "int64")] * 3]


@graph_operator(_index_layouts, TreeIndices)
def reconstruct_indices_from_tree_mask(
    mask: Array, verified_seq_len: Array, out: Sequence[Array] | None = None
) -> TreeIndices:
    """Positions and links from a bool mask, [B, N, N] or flat, of up to 4,096 nodes a tree.

    Cell (i, j) is set when j is an ancestor of i; only cells below the diagonal count.
    """
    mask, lengths = as_array(mask, "mask"), with_axes(verified_seq_len, "verified_seq_len", "B")
    call, trees = Call(mask, out), lengths.shape[0]
    if mask.ndim == 1 and trees:
        nodes = math.isqrt(mask.shape[0] // trees)
        if trees * nodes * nodes != mask.shape[0]:
            raise ValueError(f"a flat mask of {mask.shape[0]} cells does not hold {trees} square masks")
    else:
        nodes = with_axes(mask, "mask", "B", "N", "N").shape[1]
    if call.framework.on_gpu and isinstance(lengths, np.ndarray) and out is None:
        lengths = call.framework.from_numpy(lengths)

    shape = (trees, nodes)
    if out is None:
        out = list(starmap(call.framework.empty, _index_layouts(mask, lengths)))
    if len(out) != len(TreeIndices._fields):
        raise ValueError(f"out must hold four arrays, not {len(out)}")
    cells = call.input(mask, "mask", packed=True)
    _native.reconstruct_indices_from_tree_mask(
        cells.reshaped((*shape, nodes), "mask") if mask.ndim == 1 else cells,
        call.input(lengths, "verified_seq_len"),
        [call.output(array, name, shape) for name, array in zip(TreeIndices._fields, out, strict=True)],
        call.framework.stream(),
    )
    return TreeIndices(*out)
