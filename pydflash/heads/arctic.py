"""The Arctic speculators."""

from collections.abc import Mapping
from typing import Literal, Self

import numpy as np

from pydflash import _native, formats
from pydflash.arrays import Call, Quantized, weights, with_axes
from pydflash.arrays.frameworks import Array
from pydflash.core.arguments import whole_number
from pydflash.formats.resolve import StrPath
from pydflash.heads.compiling import graph_operator
from pydflash.heads.head import Head, Path, Shard, placement


class ArcticSpeculator(Head[_native.ArcticSpeculator]):
    """Proposes a few tokens from the target's newest hidden state, with a small MLP or LSTM.

    `tensors` have the names of our GGUF (docs/drafter-files.md). `head_type` makes a quantised copy of the
    head for batches of up to 32; with `always_quantized` it serves all batches, and is the only one kept.
    """

    def __init__(
        self,
        tensors: Mapping[str, Array | Quantized],
        *,
        method: Literal["mlp", "lstm"] = "mlp",
        n_predict: int,
        scale_input: bool = False,
        head_type: str | None = None,
        always_quantized: bool = False,
        device: str = "auto",
        path: Path = "auto",
        n_threads: int | None = None,
        shard: Shard | None = None,
    ) -> None:
        if method not in ("mlp", "lstm"):
            raise ValueError(f"method must be mlp or lstm, not {method!r}")
        options = _native.ArcticSpeculator.Options(
            head_type,
            bool(always_quantized),
            method == "lstm",
            whole_number(n_predict, "n_predict"),
            bool(scale_input),
        )
        views = {name: weights(array, name) for name, array in tensors.items()}
        self._adopt(
            _native.ArcticSpeculator(views, options, placement(device, path, n_threads, shard)), device, shard
        )

    @classmethod
    def load(
        cls,
        model: StrPath,
        /,
        *,
        head_type: str | None = None,
        always_quantized: bool = False,
        device: str = "auto",
        path: Path = "auto",
        n_threads: int | None = None,
        shard: Shard | None = None,
    ) -> Self:
        """From a Hugging Face folder, a hub name, or our GGUF."""
        options = _native.ArcticSpeculator.Options(head_type, bool(always_quantized))
        where = placement(device, path, n_threads, shard)
        self = cls.__new__(cls)
        self._adopt(
            _native.ArcticSpeculator.load(formats.resolve_draft(model), options, where), device, shard
        )
        return self

    @property
    def n_predict(self) -> int:
        return self._head.n_predict

    @property
    def hidden_size(self) -> int:
        return self._head.hidden_size

    @property
    def vocab_size(self) -> int:
        return self._head.vocab_size

    @graph_operator(lambda hidden, n, **_: [((len(hidden), n), "int32")])
    def propose(self, hidden: Array, last_tokens: Array, n: int, out: Array = None) -> Array:
        """Drafts `n` tokens for each of B sequences, as int32 [B, n].

        `hidden` [B, H] is the target's hidden state after its final norm, from which it picked `last_tokens`.
        """
        hidden = with_axes(hidden, "hidden", "B", "H")
        n = whole_number(n, "n (this drafter's n_predict is the limit)", low=1, high=self.n_predict)
        call, shape = Call(hidden, out), (hidden.shape[0], n)
        if out is None:
            out = call.framework.empty(shape, "int32")
        tokens = call.output(out, "out")
        if tuple(np.shape(out)) != shape:
            raise ValueError(f"out has shape {list(out.shape)}; expected {list(shape)}")
        self._head.propose(
            call.input(hidden, "hidden"), call.input(last_tokens, "last_tokens"), tokens, call.stream
        )
        return out
