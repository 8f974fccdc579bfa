"""The DSpark Markov head."""

from itertools import starmap
from typing import Any, NamedTuple, Self, overload

import numpy as np

from pydflash import _native, formats
from pydflash.arrays import NOT_GIVEN, Call, Quantized, as_array, one_token, weights, with_axes
from pydflash.arrays.frameworks import Array
from pydflash.core.arguments import whole_number
from pydflash.formats.resolve import StrPath
from pydflash.heads.compiling import Layouts, graph_break, graph_operator
from pydflash.heads.head import Head, Path, Shard, logit_scale, placement
from pydflash.heads.tree import TreeScores


class MarkovSteps(NamedTuple):
    tokens: Array
    """int32 [rows, steps]"""
    embeddings: Array
    """float32 [rows, steps, R]: w1's row for the token before each step."""


def _step_layouts(self: "MarkovChain", base_logits: Array, **_: Any) -> Layouts:
    rows, steps = base_logits.shape[:2]
    return [((rows, steps), "int32"), ((rows, steps, self.rank), "float32")]


class MarkovChain(Head[_native.MarkovChain]):
    """Picks a token a step from `base_logits + w2 @ u`, where u comes from the token before.

    `w1` and `w2` are [V, R]. The gated head has `gate_weight` [R, H + R], and the rnn head `joint_weight`
    [3R, 2R + H]. With a reduced vocabulary, `target_ids` gives the token of each row of `w2`.
    """

    def __init__(
        self,
        w1: Array | Quantized,
        w2: Array | Quantized,
        output_multiplier: float = 1.0,
        soft_cap: float | None = None,
        device: str = "auto",
        *,
        w2_type: str | None = None,
        gate_weight: Array = None,
        gate_bias: Array = None,
        joint_weight: Array = None,
        joint_bias: Array = None,
        target_ids: Array = None,
        top_k: int | None = None,
        path: Path = "auto",
        n_threads: int | None = None,
        shard: Shard | None = None,
    ) -> None:
        tensors = _native.MarkovChain.Weights(
            weights(w1, "w1"),
            weights(w2, "w2"),
            weights(gate_weight, "gate_weight"),
            weights(gate_bias, "gate_bias"),
            weights(joint_weight, "joint_weight"),
            weights(joint_bias, "joint_bias"),
            weights(target_ids, "target_ids"),
        )
        self.top_k = _checked_top_k(top_k, shard)
        scale, where = logit_scale(output_multiplier, soft_cap), placement(device, path, n_threads, shard)
        self._adopt(_native.MarkovChain(tensors, scale, w2_type, where), device, shard)

    @classmethod
    def load(
        cls,
        draft: StrPath,
        *,
        w2_type: str | None = None,
        top_k: int | None = None,
        device: str = "auto",
        path: Path = "auto",
        n_threads: int | None = None,
        shard: Shard | None = None,
    ) -> Self:
        """The Markov head of a DSpark drafter, of any type, with its scale and its reduced vocabulary."""
        self = cls.__new__(cls)
        self.top_k, where = _checked_top_k(top_k, shard), placement(device, path, n_threads, shard)
        self._adopt(
            _native.MarkovChain.load(formats.resolve_draft(draft, kinds=["dspark"]), w2_type, where),
            device,
            shard,
        )
        return self

    @property
    def rank(self) -> int:
        return self._sizes["rank"]

    @graph_operator(_step_layouts, MarkovSteps)
    def run(
        self,
        base_logits: Array,
        prev: Array,
        *,
        hidden: Array = None,
        prev_indices: Array = None,
        idx_map: Array = None,
        sample_pos: Array = None,
        seeds: Array = None,
        temperatures: float | Array = None,
        logits_cache: Array = None,
        top_k: int | None = None,
        out: MarkovSteps | None = None,
    ) -> MarkovSteps:
        """Walks `base_logits` [rows, steps, V] from `prev` [rows], or from `prev[prev_indices]`.

        The gated and rnn heads need `hidden` [rows, steps, H]. Sampling needs `seeds` and `temperatures`
        [slots], and `sample_pos` [rows, steps]. `idx_map` [rows, steps] gives each pick's slot, or -1 for
        padding; without it row r is slot r. `logits_cache` [slots, steps, V] gets the logits before
        temperature. With `top_k`, only that many of the best base logits are scored. One number may stand for
        all temperatures.
        """
        base_logits = with_axes(base_logits, "base_logits", "rows", "steps", "V")
        call = Call(base_logits, out)
        out = MarkovSteps(*out or starmap(call.framework.empty, _step_layouts(self, base_logits)))
        slots = len(base_logits if seeds is None else with_axes(seeds, "seeds", "slots"))
        inputs = _native.MarkovChain.Inputs(
            call.input(base_logits, "base_logits"),
            call.input(prev, "prev"),
            call.input(prev_indices, "prev_indices"),
            call.input(hidden, "hidden"),
            call.input(idx_map, "idx_map", packed=True),
            call.input(sample_pos, "sample_pos", packed=True),
            call.input(seeds, "seeds"),
            call.temperatures(temperatures, slots),
            call.output(logits_cache, "logits_cache"),
            (self.top_k or 0) if top_k is None else whole_number(top_k, "top_k", low=1),
        )
        views = call.output(out.tokens, "out.tokens"), call.output(out.embeddings, "out.embeddings")
        self._head.run(inputs, _native.MarkovChain.Steps(*views), call.stream)
        return out

    @overload
    def score_candidates(
        self, base_logits: Array, prev: int, *, hidden: Array = None, top_k: int = 16
    ) -> TreeScores: ...

    @overload
    def score_candidates(
        self, base_logits: Array, prev: Array, *, hidden: Array = None, top_k: int = 16
    ) -> Any: ...

    @graph_break
    def score_candidates(
        self, base_logits: Array, prev: int | Array, *, hidden: Array = None, top_k: int = 16
    ) -> Any:
        """`TreeScores` for `build_tree`, over the `top_k` best of `base_logits` [steps, V].

        `base_logits` [rows, steps, V] and `prev` [rows] give a list of them. A gated or rnn head scores each
        position's candidates after its own greedy chain alone.
        """
        base_logits = as_array(base_logits, "base_logits")
        if base_logits.ndim == 3:
            return self._score(base_logits, prev, hidden, top_k)
        base_logits = with_axes(base_logits, "base_logits", "steps", "V")[None]
        hidden = None if hidden is None else with_axes(hidden, "hidden", "steps", "H")[None]
        return self._score(base_logits, one_token(prev, "prev"), hidden, top_k)[0]

    def _score(self, base_logits: Array, prev: Array, hidden: Array, top_k: int) -> list[TreeScores]:
        call = Call(base_logits)
        inputs = _native.MarkovChain.Inputs(
            call.input(base_logits, "base_logits"),
            call.input(prev, "prev"),
            NOT_GIVEN,
            call.input(hidden, "hidden"),
            *(NOT_GIVEN, NOT_GIVEN, NOT_GIVEN, NOT_GIVEN, NOT_GIVEN),  # no sampling, and no logits_cache
            whole_number(top_k, "top_k"),
        )
        return [_tree_scores(scores) for scores in self._head.score_candidates(inputs, call.stream)]


def _tree_scores(scores: _native.TreeScores) -> TreeScores:
    ids = np.array(scores.ids, np.int32).reshape(scores.positions, scores.k)
    return TreeScores(scores.anchor, ids, lambda: scores)


def _checked_top_k(top_k: int | None, shard: Shard | None) -> int | None:
    if top_k is not None and shard:
        raise ValueError("top_k cannot be used with a shard")
    return None if top_k is None else whole_number(top_k, "top_k", low=1, high=64)
