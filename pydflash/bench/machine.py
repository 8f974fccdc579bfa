"""Where a benchmark's arrays live, and how a call is timed there."""

import gc
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import ml_dtypes
import numpy as np

from pydflash import _native
from pydflash.core.hardware import Device, devices

# One call of a contender. It returns its answer as integer arrays, in an order that all contenders share.
Call = Callable[[], Iterable[Any]]
Timing = tuple[float, list[np.ndarray]]

_CALLS_A_GRAPH = 5
# A pause before each timing, since a GPU that has hit its power limit stays throttled for a while.
_REST_SECONDS = 0.2
# What is read to measure bandwidth; far more than a cache holds.
HOST_BALLAST_BYTES, GPU_BALLAST_BYTES = 1 << 29, 1 << 31


class Machine:
    """NumPy arrays and the host's clock."""

    dtype: type = np.float32  # of activations, and of the peers' weights
    has_graphs = False

    def __init__(self, device: Device, repeats: int, cold: bool) -> None:
        self.device, self.repeats, self.cold = device, repeats, cold
        self.is_cpu = device.name == "cpu"

    def put(self, array: np.ndarray) -> Any:
        return array

    def get(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def random(self, *shape: int) -> Any:
        return self.put(np.random.default_rng(shape).standard_normal(shape, np.float32).astype(self.dtype))

    def bandwidth(self) -> float | None:
        """The bytes a second that the device reads, or None if that cannot be measured from here."""
        if not self.is_cpu:
            return None
        threads = os.cpu_count() or 1
        slices = np.array_split(self._large_buffer, threads)
        with ThreadPoolExecutor(threads) as pool:
            seconds, _ = self.time_calls(lambda: list(pool.map(np.max, slices)))
        return float(self._large_buffer.nbytes / seconds)

    def time_calls(self, call: Call) -> Timing:
        """The median seconds until a call's work is done, and its answer."""
        times = []
        with _gc_disabled():
            for _ in range(self.repeats + 2):
                if self.cold:
                    self._flush_cache()
                self._wait()
                start = time.perf_counter()
                answer = call()
                self._wait()
                times.append(time.perf_counter() - start)
        return statistics.median(times[2:]), [self.get(part) for part in answer]

    def time_graph(self, call: Call) -> Timing:
        raise RuntimeError("CUDA graphs need PyTorch with CUDA")

    @cached_property
    def _large_buffer(self) -> Any:
        return np.ones(HOST_BALLAST_BYTES // 4, np.int32)

    def _flush_cache(self) -> None:
        self._large_buffer.max()

    def _wait(self) -> None:
        """Calls on host arrays are done when they return."""


class TorchMachine(Machine):
    """PyTorch tensors on a GPU, and CUDA graphs timed with events."""

    dtype = ml_dtypes.bfloat16
    has_graphs = True

    def __init__(self, device: Device, repeats: int, cold: bool) -> None:
        import torch

        super().__init__(device, repeats, cold)
        self.torch = torch
        torch.cuda.set_device(device.name)
        self._stream = torch.cuda.Stream()
        l2_bytes = torch.cuda.get_device_properties(device.name).L2_cache_size
        self._l2_flush_buffer = self._large_buffer[:l2_bytes]  # In float32, so four times the L2 cache.

    def put(self, array: np.ndarray) -> Any:
        if array.dtype == ml_dtypes.bfloat16:
            return self.put(array.view(np.int16)).view(self.torch.bfloat16)
        return self.torch.from_numpy(array).to(self.device.name)

    def get(self, array: Any) -> np.ndarray:
        return np.asarray(array.cpu())

    def bandwidth(self) -> float:
        def read() -> list[Any]:
            self._large_buffer.sum()
            return []

        return float(self._large_buffer.nbytes / self.time_graph(read)[0])

    def time_graph(self, call: Call) -> Timing:
        """Times a graph of several calls. For a cold cache each follows an eviction, which is subtracted."""
        answer: Iterable[Any] = ()

        def step() -> None:
            nonlocal answer
            if self.cold:
                self._flush_cache()
            answer = call()

        self._wait()
        with _gc_disabled(), self.torch.cuda.stream(self._stream):
            graph = self._capture(step)
            for part in answer:  # What is checked must come from a replay, not from the warm-up.
                part.fill_(-2)
            time.sleep(_REST_SECONDS)
            seconds = self._replay(graph)
            if self.cold:
                seconds -= self._replay(self._flush_graph)
            return seconds, [self.get(part) for part in answer]

    @cached_property
    def _large_buffer(self) -> Any:
        return self.torch.rand(GPU_BALLAST_BYTES // 4, device=self.device.name)

    @cached_property
    def _flush_graph(self) -> Any:
        return self._capture(self._flush_cache)

    def _flush_cache(self) -> None:
        # By reading, since writing would leave dirty cache lines for the timed call to write back.
        self._l2_flush_buffer.sum()

    def _wait(self) -> None:
        self.torch.cuda.synchronize()

    def _capture(self, step: Callable[[], None]) -> Any:
        step()  # Compiles, and sizes scratch memory.
        self._wait()
        graph = self.torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            for _ in range(_CALLS_A_GRAPH):
                step()
        finally:
            graph.capture_end()
        return graph

    def _replay(self, graph: Any) -> float:
        events = [self.torch.cuda.Event(enable_timing=True) for _ in range(self.repeats + 1)]
        graph.replay()
        for event in events:
            graph.replay()
            event.record()
        self._wait()
        milliseconds = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))
        return float(milliseconds / 1e3 / _CALLS_A_GRAPH)


def find_device(name: str) -> Device:
    found = _native.find_device(name).name
    return next(device for device in devices() if device.name == found)


def open_machine(name: str, repeats: int, cold: bool) -> Machine:
    device = find_device(name)
    if device.name != "cpu" and find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return TorchMachine(device, repeats, cold)
    return Machine(device, repeats, cold)


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """A garbage collection would add to a call's time, and might free GPU memory during a capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
