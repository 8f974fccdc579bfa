"""Heads whose vocabulary is split across the ranks of a `torch.distributed` group.

Each class is its namesake in `pydflash` with two more keywords: `ids`, the range of token ids that this rank
holds, and `group`. The ranges must follow each other in the order of the ranks; they may be uneven or empty.
Every rank makes the same calls with the same inputs, and gets the whole head's result.

A pick costs one all-gather. The first one of a call also carries a checksum of its arguments, so that a rank
that disagrees or fails raises an error on all of them. Reading it makes the host wait once a call. Inside a
CUDA graph's capture nothing is compared, and nothing waits.
"""

import contextlib
import functools
import inspect
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar, cast

import numpy as np

from pydflash.arrays import Quantized, as_array
from pydflash.arrays.frameworks import framework_of
from pydflash.heads import arctic, markov, selector
from pydflash.heads.compiling import graph_break
from pydflash.heads.head import Shard

try:
    import torch
    import torch.distributed as dist
except ImportError as error:
    raise ImportError("pydflash.distributed needs PyTorch: pip install torch") from error

__all__ = ["ArcticSpeculator", "MarkovChain", "Selector", "vocab_slice"]

_CallDescription = dict[str, str]
_Method = TypeVar("_Method", bound=Callable[..., Any])

# Arguments that may differ between ranks. File names may too, so a loaded head is compared by its sizes.
_OWN_ARGUMENTS = ("self", "device", "path", "n_threads", "out", "logits_cache", "target", "draft", "model")
_SIZES = ("hidden_size", "vocab_size", "rank", "top_k", "n_predict")

# A collective hangs or aborts unless all ranks send the same size, and ranks that disagree might not.
# So a call's first message is padded to a size that all of them know: the largest that the group has sent.
_message_capacity: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def vocab_slice(vocab_size: int, group: Any = None) -> range:
    """This rank's token ids when each takes the same number, and the last take what is left."""
    size = -(-vocab_size // dist.get_world_size(group))
    start = dist.get_rank(group) * size
    return range(vocab_size)[start : start + size]


class _Communicator:
    """The collectives of one head, which also check that all ranks are making the same call."""

    def __init__(self, group: Any) -> None:
        if not dist.is_initialized():
            raise RuntimeError("call torch.distributed.init_process_group before making a sharded head")
        self.group = dist.group.WORLD if group is None else group
        nccl = "nccl" in dist.get_backend_config(self.group)
        self.device = f"cuda:{torch.cuda.current_device()}" if nccl else "cpu"
        self.slices: list[range] = []
        self.unchecked: _CallDescription | None = None
        self.lock = threading.Lock()

    @contextlib.contextmanager
    def collective_call(self) -> Iterator[_CallDescription]:
        """Wraps a call that every rank makes. The caller describes its arguments in the yielded dict.

        Their checksum goes with the call's first all-gather. If the call ends or fails without making one,
        an empty one is made here, so that the other ranks do not wait forever.
        """
        with self.lock:
            nothing = torch.empty(0, dtype=torch.int32)
            self.unchecked = {}
            try:
                yield self.unchecked
            except Exception as error:
                if self.unchecked is not None:
                    self.unchecked = {"error": f"{type(error).__name__}: {error}"}
                    with contextlib.suppress(ValueError):
                        self.gather(nothing)
                raise
            if self.unchecked is not None:
                self.gather(nothing)

    def build(self, make: Callable[..., Any], ids: range, args: Any, options: dict[str, Any]) -> Any:
        """Calls a head's constructor or loader for the slice `ids`, and learns the other ranks' slices."""
        if self.device != "cpu" or not torch.cuda.is_available():
            options = {"device": self.device} | options
        with self.collective_call() as description:
            if not isinstance(ids, range) or ids.step != 1:
                raise TypeError(f"ids must be a range with a step of 1, not {ids!r:.40}")
            loaded = make(*args, shard=Shard(ids.start, ids.stop, self.exchange), **options)
            description |= _describe_call(_arguments(make, *args, **options))
            description |= {name: str(getattr(loaded, name)) for name in _SIZES if hasattr(loaded, name)}
        self.slices = self.gather_objects(ids)
        if [part.start for part in self.slices] != [0, *(part.stop for part in self.slices[:-1])]:
            raise ValueError(f"the ranks' ids must follow each other from 0, but they are {self.slices}")
        return loaded

    def exchange(self, ids: Any, values: Any, log_sums: Any) -> None:
        """Replaces this rank's best candidates, and its log-sum-exp, with those of the whole vocabulary."""
        ids, values = torch.from_dlpack(ids), torch.from_dlpack(values)
        sums = values[:, :0] if log_sums is None else torch.from_dlpack(log_sums)[:, None]
        rows, k = ids.shape
        # One int32 message holds each row's k ids, k values and log-sum-exp.
        packed = torch.cat([ids, torch.cat([values, sums], 1).view(torch.int32)], 1)
        table = self.gather(packed.flatten()).to(ids.device).unflatten(1, (rows, -1))
        if k > self.slices[-1].stop:
            raise ValueError(f"top_k is {k}, but the ranks hold only {self.slices[-1].stop} tokens")

        def columns(first: int, most: int) -> Any:
            """All ranks' columns side by side. A rank with few tokens has filled only that many."""
            parts = zip(table, self.slices, strict=True)
            return torch.cat([part[:, first : first + min(most, len(held))] for part, held in parts], 1)

        # Ranks are in the order of their ids, so a stable sort gives a tie to the lower id.
        best, places = columns(k, k).view(torch.float32).sort(dim=1, descending=True, stable=True)
        values.copy_(best[:, :k])
        ids.copy_(columns(0, k).gather(1, places[:, :k]))
        if log_sums is not None:
            sums.copy_(columns(2 * k, 1).view(torch.float32).logsumexp(1, keepdim=True))

    def gather(self, words: Any) -> Any:
        """All-gathers int32 `words` as [ranks, len(words)]. A call's first one also compares checksums."""
        description, self.unchecked = self.unchecked, None
        if description is None:
            return self.all_gather(words)
        capacity, count = _message_capacity.get(self.group, 0), len(words)
        checksum = zlib.crc32(repr((description, count)).encode()) >> 1
        message = torch.full((1 + capacity,), checksum, dtype=torch.int32, device=self.device)
        if count <= capacity:
            message[1 : 1 + count] = words
        table = self.all_gather(message)
        if set(table[:, 0].tolist()) != {checksum}:
            raise ValueError(_disagreement(self.gather_objects(description)))
        if count <= capacity:
            return table[:, 1 : 1 + count]
        _message_capacity[self.group] = count
        return self.all_gather(words)

    def all_gather(self, words: Any) -> Any:
        table = words.new_empty((self.group.size(), len(words)), device=self.device)
        dist.all_gather(list(table), words.to(self.device), self.group)
        return table

    def gather_objects(self, value: Any) -> list[Any]:
        values = [None] * self.group.size()
        dist.all_gather_object(values, value, self.group)
        return values


def _disagreement(ranks: list[_CallDescription]) -> str:
    for rank, description in enumerate(ranks):
        if "error" in description:
            return f"rank {rank} failed with {description['error']}"
    for name in dict.fromkeys(name for description in ranks for name in description):
        views = [description.get(name, "none") for description in ranks]
        if len(set(views)) > 1:
            listing = ", ".join(f"rank {rank} has {view}" for rank, view in enumerate(views))
            return f"the ranks disagree on {name}: {listing}"
    return "the ranks' heads exchange different numbers of candidates"


def _describe(name: str, value: Any) -> str:
    """What must be equal on every rank in the argument `name`."""
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_describe(key, value[key])}" for key in sorted(value))
    if value is None or isinstance(value, str):
        return repr(value)
    value = as_array(value.data if isinstance(value, Quantized) else value, name)
    shape = tuple(value.shape)
    if name in ("lm_head", "w2"):
        return f"rows of {shape[1:]}"
    if name in ("logits", "base_logits"):
        return f"shape {shape[:-1]} before the vocabulary"
    if name == "hidden":  # Ranks that compute it themselves may differ in the last bits.
        return f"shape {shape}"
    if len(shape) == 2 and name not in ("idx_map", "sample_pos"):  # A few rows tell checkpoints apart.
        value = value[:: 1 + len(value) // 4]
    values = np.asarray(value.tolist())
    values = values.astype(np.float32) if values.dtype == np.float64 else values
    return (
        str(values) if values.size <= 8 else f"shape {shape} with checksum {zlib.crc32(values.tobytes()):x}"
    )


def _arguments(function: Callable[..., Any], /, *args: Any, **options: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **options)
    bound.apply_defaults()
    return {"the call": function.__qualname__} | bound.arguments


def _describe_call(arguments: dict[str, Any]) -> _CallDescription:
    return {name: _describe(name, value) for name, value in arguments.items() if name not in _OWN_ARGUMENTS}


def _stream_for(main_input: Any, device: str) -> Any:
    """A context in which PyTorch works on the stream that a head takes for this input."""
    framework = framework_of(main_input)
    if device == "cpu" or (framework.on_gpu and isinstance(main_input, torch.Tensor)):
        return contextlib.nullcontext()
    if handle := framework.stream():
        return torch.cuda.stream(torch.cuda.ExternalStream(handle, device))
    return torch.cuda.stream(torch.cuda.default_stream(device))


def _collective(method: _Method) -> _Method:
    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **options: Any) -> Any:
        if self.device != "cpu" and torch.cuda.is_current_stream_capturing():
            return method(self, *args, **options)
        with self._communicator.collective_call() as description:
            arguments = _arguments(method, self, *args, **options)
            description |= _describe_call(arguments)
            with _stream_for(arguments.get("base_logits", arguments["hidden"]), self.device):
                return method(self, *args, **options)

    return cast(_Method, graph_break(call))


class _Sharded:
    def __init__(self, *args: Any, ids: range, group: Any = None, **options: Any) -> None:
        self._communicator = _Communicator(group)
        self._communicator.build(super().__init__, ids, args, options)


class _Loadable(_Sharded):
    @classmethod
    def load(cls, *args: Any, ids: range, group: Any = None, **options: Any) -> Self:
        """From whole files, of which this rank keeps the head's rows for `ids`. An `lm_head` is its slice."""
        communicator = _Communicator(group)
        self: Self = communicator.build(super().load, ids, args, options)  # type: ignore[misc]
        self._communicator = communicator
        return self


class Selector(_Loadable, selector.Selector):  # type: ignore[misc]
    """`lm_head` and ready logits are this rank's slice, which may be padded. The codebooks are whole."""

    select_chain = _collective(selector.Selector.select_chain)
    select_chains = _collective(selector.Selector.select_chains)
    select_from_logits = _collective(selector.Selector.select_from_logits)
    sample_chains = _collective(selector.Selector.sample_chains)
    score_candidates = _collective(selector.Selector.score_candidates)


class MarkovChain(_Loadable, markov.MarkovChain):  # type: ignore[misc]
    """`w2`, `base_logits` and `logits_cache` are this rank's slice, which may be padded. `w1` is whole.

    `top_k`, `target_ids` and `score_candidates` are refused.
    """

    run = _collective(markov.MarkovChain.run)


class ArcticSpeculator(_Loadable, arctic.ArcticSpeculator):  # type: ignore[misc]
    """It takes whole tensors, and keeps only this rank's slice of the head."""

    propose = _collective(arctic.ArcticSpeculator.propose)
