"""The native generator and its requests, made safe for threads, Ctrl-C and forks."""

import ctypes
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from pydflash import _native
from pydflash.generation.drafters import TreeFunction
from pydflash.generation.info import CacheUsage
from pydflash.generation.results import PromptProgress, Request
from pydflash.generation.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pydflash.generation.driver import Driver

T = TypeVar("T")


class Engine:
    def __init__(
        self, native: _native.Generator, tokenizer: Tokenizer, function: TreeFunction | None
    ) -> None:
        """`function` is the draft function, to which the native generator has only a weak reference."""
        self._native: _native.Generator | None = native
        self._tokenizer: Tokenizer | None = tokenizer
        self._function = function
        self._on_cpu = native.info.device == "cpu"
        self._lock = threading.RLock()
        self._stepping = False
        self._requests: dict[int, Request] = {}
        self._cancelled: deque[int] = deque()
        self._steps: deque[list[_native.Event]] = deque()
        self._driver: Driver | None = None
        self._why_closed = "this generator is closed"
        self.cache_usage = CacheUsage()
        _engines.add(self)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._open(self._tokenizer)

    @property
    def driver(self) -> "Driver":
        """Runs the steps for asyncio's requests."""
        if self._driver is None:
            from pydflash.generation.driver import Driver  # asyncio would slow every other program's start.

            self._driver = Driver(weakref.proxy(self))
        return self._driver

    def submit(self, native: _native.Request) -> Request:
        request = None
        try:
            with self._lock:
                number = self._idle_native().submit(native)
                request = self._requests[number] = Request(native, partial(self._cancelled.append, number))
        except BaseException:  # After Ctrl-C, nobody would read it.
            if request:
                request.cancel()
            raise
        return request

    def erase(self, labels: list[int]) -> int:
        """Drops the caches that requests with these labels have left, and gives the tokens of the longest."""
        with self._lock:
            return self._idle_native().erase(labels)

    def step(self) -> bool:
        """Says whether any request is left."""
        with self._lock:
            native = self._idle_native()
            try:
                self._stepping = True
                # Run and stored in one bytecode, so that Ctrl-C loses nothing.
                self._steps.extend(map(_native.Generator.step, [native]))
            finally:
                self._stepping = False
            self._deliver()
            for own in native.progress():
                if request := self._requests.get(own.request):
                    request.progress = PromptProgress(own.total, own.cached, own.processed, own.seconds)
            usage = native.cache_usage()
            self.cache_usage = CacheUsage(usage.used_tokens, usage.waiting_requests, usage.preemptions)
            return bool(self._requests)

    def step_until(self, ready: Callable[[], bool], step: Callable[[], object]) -> None:
        """Calls `step` until `ready`, unless another thread's steps bring that about."""
        while not ready():
            # Ctrl-C can strike as `acquire` returns, before its result is known. It can also strike in any
            # Python function, so `suppress` would not do.
            try:
                if self._lock.acquire(timeout=0.005):
                    step()
            finally:
                try:  # noqa: SIM105
                    self._lock.release()
                except RuntimeError:  # another thread has it
                    pass

    def close(self) -> None:
        for request in list(self._requests.values()):  # so that a thread that is stepping lets go of the lock
            request.cancel()
        with self._lock:
            for request in self._requests.values():
                request.cancel()
            self._native = self._tokenizer = self._function = None

    def _open(self, part: T | None) -> T:
        if part is None:
            raise RuntimeError(self._why_closed)
        return part

    def _idle_native(self) -> _native.Generator:
        """The native generator between two steps, without the requests that have been cancelled."""
        native = self._open(self._native)
        if self._stepping:
            raise RuntimeError("a draft function cannot generate with its own generator")
        while self._cancelled:
            native.cancel(self._cancelled[0])
            self._requests.pop(self._cancelled[0], None)
            self._cancelled.popleft()
        return native

    def _deliver(self) -> None:
        interrupt = None
        while self._steps:
            events = self._steps[0]
            while events:
                if request := self._requests.get(events[-1].request):
                    request._receive(events[-1])
                    if not isinstance(request._error, Exception | None):
                        interrupt = request._error  # it struck in a draft function
                    if request.done:
                        del self._requests[events[-1].request]
                else:  # Ctrl-C struck in `submit`, before the request was noted.
                    self._cancelled.append(events[-1].request)
                events.pop()
            self._steps.popleft()
        if interrupt:
            raise interrupt

    def _after_fork(self) -> None:
        """In the child: gives the native generator up if it is on a GPU, or another thread was using it."""
        if self._driver:  # Its thread did not come along.
            self._driver.abandon()
            self._driver = None
        if self._lock.acquire(blocking=False):
            self._lock.release()
            if self._on_cpu:
                return
            self._why_closed = "a GPU cannot be used after a fork; use multiprocessing's 'spawn' method"
        else:
            self._why_closed = "another thread was using this generator when the process forked"
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._native))  # Freeing it is no safer than using it.
        self._native, self._lock = None, threading.RLock()


_engines = weakref.WeakSet[Engine]()


def _after_fork() -> None:
    for engine in _engines:
        engine._after_fork()


os.register_at_fork(after_in_child=_after_fork)
