"""The DFlash network alone, for callers who run their own target."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pydflash import _native, formats
from pydflash.arrays import Call, Quantized, weights
from pydflash.core.arguments import whole_number
from pydflash.formats.resolve import StrPath
from pydflash.heads.compiling import graph_break


class Backbone:
    """Turns a target's features into blocks of hidden states, on NumPy arrays.

    `embedding` [V, H] is the target's table, which is read in place.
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
        self._backbone = _native.Backbone(formats.resolve_draft(draft), table, device, *sizes)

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
        rows = Call(features).input(features, "features", packed=True, dtype="float32")
        self._backbone.append(whole_number(lane, "lane"), rows)

    @graph_break
    def block(self, anchor: int, lane: int = 0) -> NDArray[np.float32]:
        """The hidden states [block, H] of the block that starts with `anchor`, after the committed tokens."""
        values = self._backbone.block(whole_number(lane, "lane"), whole_number(anchor, "anchor"))
        return np.array(values, np.float32).reshape(-1, self._backbone.hidden_size)

    def reset(self, lane: int = 0) -> None:
        self._backbone.reset(whole_number(lane, "lane"))
