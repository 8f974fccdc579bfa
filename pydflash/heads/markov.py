"""The DSpark Markov head."""

from typing import NamedTuple

import numpy as np

from pydflash import _native
from pydflash.arrays import NOT_GIVEN, Call, Quantized, one_token, weights, with_axes
from pydflash.arrays.frameworks import Array
from pydflash.core.arguments import whole_number
from pydflash.heads.head import Head, Path, Shard, logit_scale, placement
from pydflash.heads.tree import TreeScores


class MarkovSteps(NamedTuple):
    tokens: Array
    """int32 [rows, steps]"""
    embeddings: Array
    """float32 [rows, steps, R]: w1's row for the token before each step."""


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
        self.top_k = None if top_k is None else whole_number(top_k, "top_k", low=1, high=64)
        if top_k and shard:
            raise ValueError("top_k cannot be used with a shard")
        scale, where = logit_scale(output_multiplier, soft_cap), placement(device, path, n_threads, shard)
        self._adopt(_native.MarkovChain(tensors, scale, w2_type, where), device, shard)

    @property
    def rank(self) -> int:
        return self._head.rank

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
        temperatures: Array = None,
        logits_cache: Array = None,
        top_k: int | None = None,
        out: MarkovSteps | None = None,
    ) -> MarkovSteps:
        """Walks `base_logits` [rows, steps, V] from `prev` [rows], or from `prev[prev_indices]`.

        The gated and rnn heads need `hidden` [rows, steps, H]. Sampling needs `seeds` and `temperatures`
        [slots], and `sample_pos` [rows, steps]. `idx_map` [rows, steps] gives each pick's slot, or -1 for
        padding; without it row r is slot r. `logits_cache` [slots, steps, V] gets the logits before
        temperature. With `top_k`, only that many of the best base logits are scored.
        """
        base_logits = with_axes(base_logits, "base_logits", "rows", "steps", "V")
        call, shape = Call(base_logits, out), tuple(base_logits.shape[:2])
        empty = call.framework.empty
        out = MarkovSteps(*out or (empty(shape, "int32"), empty((*shape, self.rank), "float32")))
        inputs = _native.MarkovChain.Inputs(
            call.input(base_logits, "base_logits"),
            call.input(prev, "prev"),
            call.input(prev_indices, "prev_indices"),
            call.input(hidden, "hidden"),
            call.input(idx_map, "idx_map", packed=True),
            call.input(sample_pos, "sample_pos", packed=True),
            call.input(seeds, "seeds"),
            call.input(temperatures, "temperatures", dtype="float32"),
            call.output(logits_cache, "logits_cache"),
            (self.top_k or 0) if top_k is None else whole_number(top_k, "top_k", low=1),
        )
        views = call.output(out.tokens, "out.tokens"), call.output(out.embeddings, "out.embeddings")
        self._head.run(inputs, _native.MarkovChain.Steps(*views), call.stream)
        return out

    def score_candidates(
        self, base_logits: Array, prev: int | Array, *, hidden: Array = None, top_k: int = 16
    ) -> TreeScores:
        """What `build_tree` needs, over the `top_k` best of `base_logits` [steps, V].

        A gated or rnn head scores each position's candidates after its own greedy chain alone.
        """
        base_logits = with_axes(base_logits, "base_logits", "steps", "V")
        call = Call(base_logits)
        inputs = _native.MarkovChain.Inputs(
            call.input(base_logits[None], "base_logits"),
            call.input(one_token(prev, "prev"), "prev"),
            NOT_GIVEN,
            call.input(None if hidden is None else with_axes(hidden, "hidden", "steps", "H")[None], "hidden"),
            *(NOT_GIVEN, NOT_GIVEN, NOT_GIVEN, NOT_GIVEN, NOT_GIVEN),  # no sampling, and no logits_cache
            whole_number(top_k, "top_k"),
        )
        (scores,) = self._head.score_candidates(inputs, call.stream)
        ids = np.array(scores.ids, np.int32).reshape(scores.positions, scores.k)
        return TreeScores(scores.anchor, ids, lambda: scores)
