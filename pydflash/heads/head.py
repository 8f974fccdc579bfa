"""The base class of the heads."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from pydflash import _native
from pydflash.core.arguments import whole_number
from pydflash.core.hardware import warn_of_unused_gpu

Path = Literal["auto", "fused", "ggml"]
Native = TypeVar("Native", bound=_native.Head)

LIVE_HEADS: weakref.WeakValueDictionary[str, "Head[Any]"] = weakref.WeakValueDictionary()
"""By the keys that stand for them in graphs of `torch.compile`."""
_keys = itertools.count()


@dataclass(frozen=True)
class Shard:
    """This process holds the head's rows for the token ids `start` to `stop`.

    After each local top-k, `exchange(ids, values, log_sums)` gets DLPack views of this slice's results,
    [rows, k], [rows, k] and [rows] or None, and overwrites them with those of all slices: best first, ties to
    the lower id. Only the first `stop - start` columns hold anything on entry. `pydflash.distributed` has one
    for PyTorch.
    """

    start: int
    stop: int
    exchange: Callable[[Any, Any, Any], None]


def placement(device: str, path: Path, n_threads: int | None, shard: Shard | None) -> _native.Placement:
    if not isinstance(device, str):
        device = str(device)  # such as a torch.device
    if path not in _native.Path.__members__:
        raise ValueError(f"path must be auto, fused or ggml, not {path!r}")
    threads = 0 if n_threads is None else whole_number(n_threads, "n_threads", low=1)
    return _native.Placement(device, _native.Path[path], threads, _native_shard(shard) if shard else None)


def logit_scale(output_multiplier: float, soft_cap: float | None) -> _native.LogitScale:
    return _native.LogitScale(float(output_multiplier), None if soft_cap is None else float(soft_cap))


def _native_shard(shard: Shard) -> _native.Shard:
    # The garbage collector cannot see a cycle through native code, so the `Head` holds the shard instead.
    held = weakref.proxy(shard)

    def exchange(ids: _native.Array, values: _native.Array, log_sums: _native.Array) -> None:
        held.exchange(ids.dlpack(), values.dlpack(), log_sums.dlpack() if log_sums.shape else None)

    return _native.Shard(whole_number(shard.start, "start"), whole_number(shard.stop, "stop"), exchange)


class Head(Generic[Native]):
    """A head owns its weights, and the graphs and scratch that point into them. Threads may share one."""

    def _adopt(self, head: Native, device: str, shard: Shard | None) -> None:
        self._head, self._shard, self._key = head, shard, str(next(_keys))
        LIVE_HEADS[self._key] = self
        # Results' shapes depend on these, and torch.compile cannot read a native object.
        self._sizes: dict[str, int] = {name: getattr(head, name, 0) for name in ("top_k", "rank")}
        warn_of_unused_gpu(device, self.device)

    @property
    def device(self) -> str:
        return self._head.device()

    @property
    def path(self) -> Literal["fused", "ggml"]:
        """Whether it runs on our own kernels, or on a graph of ggml's own ops."""
        return "fused" if self._head.fused() else "ggml"

    @property
    def weight_bytes(self) -> int:
        """The device memory of its own copies of weights. Arrays that it uses in place do not count."""
        return self._head.weight_bytes()

    @property
    def scratch_bytes(self) -> int:
        return self._head.scratch_bytes()

    @property
    def cached_graphs(self) -> int:
        return self._head.cached_graphs()

    @property
    def generation(self) -> int:
        """Rises whenever graphs and scratch are dropped. A CUDA graph captured before is then stale."""
        return self._head.generation()

    @property
    def parked(self) -> bool:
        return self._head.parked()

    def invalidate(self) -> None:
        """Drops the cached graphs and the scratch."""
        self._head.invalidate()

    def park(self) -> None:
        """Moves its own weights to the host and frees its device memory. It then refuses work."""
        self._head.park()

    def unpark(self) -> None:
        self._head.unpark()
