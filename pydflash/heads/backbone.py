"""The DFlash network alone, for callers who run their own target."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pydflash import _native, formats
from pydflash.arrays import Call, Quantized, on_host, weights, with_axes
from pydflash.arrays.frameworks import Array, framework_of
from pydflash.core.arguments import whole_number
from pydflash.formats.resolve import StrPath
from pydflash.heads.compiling import graph_break


class Backbone:
    """Turns a target's features into blocks of hidden states. Each lane holds a text of its own.

    `embedding` [V, H] is the target's table, which is read in place. Arrays may be on the host or on the
    backbone's GPU. A call waits for its inputs and for its results.
    """

    def __init__(
        self,
        draft: StrPath | None,
        embedding: ArrayLike | Quantized,
        *,
        n_ctx: int = 4096,
        n_lanes: int = 1,
        device: str = "auto",
    ) -> None:
        sizes = whole_number(n_ctx, "n_ctx"), whole_number(n_lanes, "n_lanes")
        table = weights(embedding, "embedding", keep=True)
        file = formats.resolve_draft(draft, kinds=["dflash", "dflash2", "dspark"])
        self._backbone = _native.Backbone(file, table, str(device), *sizes)

    @property
    def device(self) -> str:
        return self._backbone.device

    @property
    def block_size(self) -> int:
        return self._backbone.block_size

    @property
    def hidden_size(self) -> int:
        return self._backbone.hidden_size

    @property
    def cache_bytes(self) -> int:
        return self._backbone.cache_bytes

    @property
    def feature_layers(self) -> tuple[int, ...]:
        """The target's layers whose inputs are the features: indices into `transformers`' `hidden_states`."""
        return tuple(self._backbone.feature_layers)

    @property
    def sample_from_anchor(self) -> bool:
        """Whether row 0 of a block drafts too. Otherwise the first drafted token comes from row 1."""
        return self._backbone.sample_from_anchor

    @graph_break
    def append(self, features: ArrayLike, lane: int = 0) -> None:
        """Commits tokens by their features [T, F]: the hidden states at `feature_layers`, side by side."""
        call = Call(features)
        rows = call.input(features, "features", packed=True, dtype="float32")
        call.framework.finish()
        self._backbone.append(whole_number(lane, "lane"), rows)

    @graph_break
    def block(self, anchor: int, lane: int = 0) -> NDArray[np.float32]:
        """The hidden states [block, H] of the block that starts with `anchor`, after the committed tokens."""
        return np.asarray(self.blocks([whole_number(anchor, "anchor")], [whole_number(lane, "lane")])[0])

    @graph_break
    def blocks(self, anchors: Array, lanes: Sequence[int] | Array = None, *, out: Array = None) -> Array:
        """float32 [n, block, H] for n lanes in one pass, in the framework and on the device of `anchors`.

        `lanes` names each anchor's lane; by default they are the first n.
        """
        anchors = with_axes(anchors, "anchors", "n")
        tokens = _integers(anchors, "anchors")
        named = range(len(tokens)) if lanes is None else _integers(lanes, "lanes")
        call = Call(anchors)
        if out is None:
            out = call.framework.empty((len(tokens), self.block_size, self.hidden_size), "float32")
        hidden = call.output(out, "out")
        framework_of(out).finish()
        self._backbone.blocks(named, tokens, hidden)
        return out

    @graph_break
    def length(self, lane: int = 0) -> int:
        """The tokens that have been committed."""
        return self._backbone.length(whole_number(lane, "lane"))

    @graph_break
    def rewind(self, length: int, lane: int = 0) -> None:
        """Keeps the first `length` tokens. With a sliding window, only the newest 64 can be taken back."""
        self._backbone.rewind(whole_number(lane, "lane"), whole_number(length, "length"))

    def reset(self, lane: int = 0) -> None:
        self.rewind(0, lane)


def _integers(values: Array, name: str) -> list[int]:
    return [whole_number(value, name) for value in on_host(with_axes(values, name, "n"), name).tolist()]
