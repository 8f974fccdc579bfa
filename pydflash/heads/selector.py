"""The DFlash2 candidate selector."""

from functools import cached_property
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


class SampledChains(NamedTuple):
    tokens: Array
    """int32 [sequences, q_len], each sequence's last token first."""
    ids: Array
    """int32 [sequences, q_len - 1, K]: the candidates."""
    probabilities: Array
    """float32 [sequences, q_len - 1, K]: the distribution over them that each token was drawn from."""


def _chain_layouts(hidden: Array, **_: Any) -> Layouts:
    return [(hidden.shape[:-1], "int32")]


def _sampled_layouts(self: "Selector", hidden: Array, **_: Any) -> Layouts:
    sequences, rows = hidden.shape[:2]
    candidates = (sequences, max(rows - 1, 0), self.top_k)
    return [((sequences, rows), "int32"), (candidates, "int32"), (candidates, "float32")]


class Selector(Head[_native.Selector]):
    """DFlash2's selector, which turns a drafter's block of hidden states into draft tokens.

    It takes the `top_k` best logits of each position as candidates. Going on from the anchor, it then picks
    the candidate c with the best score after the previous pick p:

        logit[c] + sum(predecessor_codebook[p] * (hidden_projection @ hidden) * successor_codebook[c])

    Args:
        lm_head: [V, H], for a vocabulary of V and hidden states of H. With None, the caller gives logits.
        hidden_projection: [R, H], for the rank R.
        predecessor_codebook, successor_codebook: [V, R].
        top_k: The candidates at each position, from 1 to 64.
        output_multiplier, soft_cap: A logit x becomes cap * tanh(multiplier * x / cap).
        head_type, codebook_type: A ggml type such as "q6_k", to which they are quantised at load.
        device: "auto", "cpu", "cuda" or "cuda:N".
        screen: Finds a shortlist with a 2.5-bit copy of `lm_head`, and scores only that exactly.
            Log-probabilities then rest on an approximate sum.
        path: "fused" for pydflash's kernels, or "ggml" for ggml's ops.
        n_threads: For the work on the CPU.
        shard: This rank's part of the vocabulary; see `pydflash.distributed`.
    """

    def __init__(
        self,
        lm_head: Array | Quantized | None,
        hidden_projection: Array | Quantized,
        predecessor_codebook: Array | Quantized,
        successor_codebook: Array | Quantized,
        top_k: int = 16,
        output_multiplier: float = 1.0,
        soft_cap: float | None = None,
        head_type: str | None = None,
        device: str = "auto",
        *,
        codebook_type: str | None = None,
        screen: bool = False,
        path: Path = "auto",
        n_threads: int | None = None,
        shard: Shard | None = None,
    ) -> None:
        tensors = _native.Selector.Weights(
            weights(lm_head, "lm_head"),
            weights(hidden_projection, "hidden_projection"),
            weights(predecessor_codebook, "predecessor_codebook"),
            weights(successor_codebook, "successor_codebook"),
        )
        scale, top_k = logit_scale(output_multiplier, soft_cap), whole_number(top_k, "top_k")
        options = _native.Selector.Options(scale, top_k, head_type, codebook_type, bool(screen))
        self._adopt(
            _native.Selector(tensors, options, placement(device, path, n_threads, shard)), device, shard
        )

    @classmethod
    def load(
        cls,
        target: StrPath | None = None,
        draft: StrPath | None = None,
        *,
        lm_head: Array | Quantized | None = None,
        top_k: int | None = None,
        head_type: str | None = None,
        codebook_type: str | None = None,
        screen: bool = False,
        device: str = "auto",
        path: Path = "auto",
        n_threads: int | None = None,
        shard: Shard | None = None,
    ) -> Self:
        """The selector of a DFlash2 drafter, with its target's `lm_head`. None names the default pair's.

        An `lm_head` [V, H] that is in memory takes the place of `target`. It may be padded with more rows.
        """
        if target is not None and lm_head is not None:
            raise ValueError("give target or lm_head, not both")
        top_k = 0 if top_k is None else whole_number(top_k, "top_k", low=1)
        options = _native.Selector.Options(
            logit_scale(1, None), top_k, head_type, codebook_type, bool(screen)
        )
        where = placement(device, path, n_threads, shard)
        draft = formats.resolve_draft(draft, target=target, kinds=["dflash2"])
        if lm_head is None:
            head = _native.Selector.load(formats.resolve_target(target), draft, options, where)
        else:
            head = _native.Selector.load_with_head(weights(lm_head, "lm_head"), draft, options, where)
        self = cls.__new__(cls)
        self._adopt(head, device, shard)
        return self

    @property
    def top_k(self) -> int:
        return self._sizes["top_k"]

    @property
    def rank(self) -> int:
        return self._sizes["rank"]

    @property
    def hidden_size(self) -> int:
        return self._head.hidden_size

    @property
    def vocab_size(self) -> int:
        return self._head.vocab_size

    @property
    def head_type(self) -> str | None:
        return self._head.head_type

    @property
    def screen_bytes(self) -> int:
        """The size of the screen; 0 without one."""
        return self._head.screen_bytes()

    @graph_operator(_chain_layouts)
    def select_chain(self, hidden: Array, last_token: int | Array, *, out: Array = None) -> Array:
        """The greedy draft for one block of hidden states [q_len, H], whose row 0 belongs to `last_token`.

        Returns int32 [q_len]: `last_token`, and then the drafted tokens.
        """
        return self._select(_one_block(hidden), _one_token(last_token), None, out, single=True)

    @graph_operator(_chain_layouts)
    def select_chains(self, hidden: Array, last_tokens: Array, *, out: Array = None) -> Array:
        """The greedy drafts for blocks [sequences, q_len, H] that follow `last_tokens` [sequences].

        Returns int32 [sequences, q_len], each last token first. It reads `lm_head` once for all of them.
        """
        return self._select(_blocks(hidden), last_tokens, None, out, single=False)

    @graph_operator(_chain_layouts)
    def select_from_logits(
        self, logits: Array, hidden: Array, last_tokens: Array, *, out: Array = None
    ) -> Array:
        """The greedy drafts, int32 [sequences, q_len], for a caller who has multiplied by `lm_head` already.

        `logits` [sequences, q_len or q_len - 1, V] come before the multiplier and the cap, and `hidden` is
        [sequences, q_len, H]. For one sequence, both may leave the first axis out.
        """
        logits, hidden = as_array(logits, "logits"), as_array(hidden, "hidden")
        if hidden.ndim == 2:
            return self._select(hidden[None], _one_token(last_tokens), logits[None], out, single=True)
        return self._select(_blocks(hidden), last_tokens, logits, out, single=False)

    @graph_operator(_sampled_layouts, SampledChains)
    def sample_chains(
        self,
        hidden: Array,
        last_tokens: Array,
        temperatures: float | Array,
        seeds: Array,
        positions: Array,
        *,
        out: SampledChains | None = None,
    ) -> SampledChains:
        """Sampled drafts for blocks [sequences, q_len, H]. The other arguments are [sequences].

        Each pick is the best of score / temperature plus Gumbel noise, and a temperature of 0 is greedy. The
        noise of token i comes from the seed and from `positions` + i, where `positions` are those of the last
        tokens. So it depends on neither the batch nor the device. One number may stand for all temperatures.
        """
        hidden = _blocks(hidden)
        call = Call(hidden, out)
        out = SampledChains(*out or starmap(call.framework.empty, _sampled_layouts(self, hidden)))
        inputs = _native.Selector.Inputs(
            call.input(hidden, "hidden"),
            call.input(last_tokens, "last_tokens"),
            NOT_GIVEN,
            call.temperatures(temperatures, len(hidden)),
            call.input(seeds, "seeds"),
            call.input(positions, "positions"),
        )
        views = [call.output(array, f"out.{name}") for name, array in out._asdict().items()]
        self._head.select_chains(inputs, _native.Selector.Chains(*views), call.stream)
        return out

    @overload
    def score_candidates(
        self, hidden: Array, last_token: int, temperature: float = 1.0
    ) -> "SelectorScores": ...

    @overload
    def score_candidates(self, hidden: Array, last_token: Array, temperature: float = 1.0) -> Any: ...

    @graph_break
    def score_candidates(self, hidden: Array, last_token: int | Array, temperature: float = 1.0) -> Any:
        """Scores the candidates of one block [q_len, H], for `build_tree`.

        `temperature` divides the logits, and not the codebooks' term. Blocks [sequences, q_len, H] with their
        last tokens [sequences] give a list of scores, and read `lm_head` once.
        """
        hidden = as_array(hidden, "hidden")
        if hidden.ndim == 3:
            return self._score(hidden, as_array(last_token, "last_token"), float(temperature))
        return self._score(_one_block(hidden), _one_token(last_token), float(temperature))[0]

    def _score(self, hidden: Array, last_tokens: Array, temperature: float) -> list["SelectorScores"]:
        call, sequences, n, k = Call(hidden), len(hidden), max(hidden.shape[1] - 1, 0), self.top_k
        ids = call.framework.empty((sequences, n, k), "int32")
        logits, pairs, log_sums, hproj = (
            call.framework.empty((sequences, n, *shape), "float32")
            for shape in ((k,), (k, k), (), (self.rank,))
        )
        views = [call.output(array, "out") for array in (ids, logits, pairs, log_sums, hproj)]
        inputs = _inputs(call, hidden, last_tokens, None)
        self._head.score_candidates(inputs, temperature, _native.Selector.Candidates(*views), call.stream)
        with np.errstate(all="ignore"):
            logprobs = logits / temperature - log_sums[..., None]
        by_sequence = zip(last_tokens.tolist(), ids, logprobs, pairs, hproj, strict=True)
        return [SelectorScores(self, *sequence) for sequence in by_sequence]

    def _select(self, hidden: Array, last_tokens: Array, logits: Array, out: Array, *, single: bool) -> Array:
        call, shape = Call(hidden, out), tuple(hidden.shape[:2])
        if out is None:
            out = call.framework.empty(shape[1:] if single else shape, "int32")
        tokens = call.output(out, "out", (1, *np.shape(out)) if single else None)
        chains = _native.Selector.Chains(tokens, NOT_GIVEN, NOT_GIVEN)
        self._head.select_chains(_inputs(call, hidden, last_tokens, logits), chains, call.stream)
        return out

    @graph_break
    def _read_codebook(self, successor: bool, like: Array, ids: list[int]) -> Array:
        call = Call(like)
        rows = call.framework.empty((len(ids), self.rank), "float32")
        self._head.read_codebook(successor, call.input(ids, "ids"), call.output(rows, "out"), call.stream)
        return rows


class SelectorScores(TreeScores):
    """The selector's `TreeScores`, with the factors of its scores. Codebook rows are fetched when read."""

    def __init__(
        self, selector: Selector, anchor: int, ids: Array, logprobs: Array, pairs: Array, hproj: Array
    ) -> None:
        super().__init__(
            anchor, ids, lambda: _native.TreeScores(anchor, ids.shape[1], *map(_flat, (ids, logprobs, pairs)))
        )
        self._selector = selector
        self.rank = selector.rank
        self.logprobs = logprobs
        """float32 [n, K]: of the candidates, over the whole vocabulary."""
        self.hproj = hproj
        """float32 [n, R]: each position's hidden state times `hidden_projection`."""

    @cached_property
    def succ(self) -> Array:
        """float32 [n, K, R]: each candidate's row of the successor codebook."""
        return self._selector._read_codebook(True, self.ids, _flat(self.ids)).reshape(*self.ids.shape, -1)

    @cached_property
    def pred(self) -> Array:
        """float32 [1 + nK, R]: rows of the predecessor codebook: the anchor's, then each candidate's."""
        return self._selector._read_codebook(False, self.ids, [self.anchor, *_flat(self.ids)])


def _inputs(call: Call, hidden: Array, last_tokens: Array, logits: Array) -> _native.Selector.Inputs:
    given = call.input(hidden, "hidden"), call.input(last_tokens, "last_tokens"), call.input(logits, "logits")
    return _native.Selector.Inputs(*given, NOT_GIVEN, NOT_GIVEN, NOT_GIVEN)


def _blocks(hidden: Array) -> Array:
    return with_axes(hidden, "hidden", "sequences", "q_len", "H")


def _one_block(hidden: Array) -> Array:
    return with_axes(hidden, "hidden", "q_len", "H")[None]


def _one_token(token: Array) -> Array:
    return one_token(token, "last_token")


def _flat(array: Array) -> Array:
    return array.reshape(-1).tolist()
