"""Requests for asyncio. A thread runs the generator's steps, so that the event loop never waits for one."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from pydflash import _native
from pydflash.generation.chat.request import InterruptCheck
from pydflash.generation.results import Chunk, Output, Request

T = TypeVar("T")

Update = tuple[Chunk, Output | None]
"""A round's chunk. The last one comes with the whole output."""


class _Engine(Protocol):
    def submit(self, native: _native.Request) -> Request: ...
    def step(self) -> bool: ...


class _Subscriber:
    """The event loop's end of one request."""

    def __init__(self, stream: bool) -> None:
        self.stream = stream
        self.inbox = asyncio.Queue[Update | BaseException]()
        self.left = False
        self._loop = asyncio.get_running_loop()

    def post(self, message: Update | BaseException) -> None:
        """For the driver's thread."""
        if isinstance(message, BaseException) or self.stream or message[1]:
            try:
                self._loop.call_soon_threadsafe(self.inbox.put_nowait, message)
            except RuntimeError:  # The loop has been closed.
                self.left = True


class Driver:
    """Submissions and steps take turns in one thread, which rests while no request is awaited."""

    def __init__(self, engine: _Engine) -> None:
        self._engine = engine
        self._thread = ThreadPoolExecutor(1, "pydflash-asyncio")
        self._subscribers: dict[Request, _Subscriber] = {}  # Only that thread uses it.

    async def follow(
        self, prepare: Callable[[], _native.Request], stream: bool
    ) -> AsyncGenerator[Update, None]:
        """A request's updates; without `stream`, only the last. Closing the iterator ends the request."""
        native = await asyncio.to_thread(prepare)  # A long text or a large schema holds no round up.
        subscriber = _Subscriber(stream)
        try:
            self._thread.submit(self._admit, native, subscriber)
            output = None
            while output is None:
                if isinstance(message := await subscriber.inbox.get(), BaseException):
                    raise message
                output = message[1]
                yield message
        finally:
            subscriber.left = True

    @staticmethod
    async def in_thread(work: Callable[[InterruptCheck], T]) -> T:
        """Runs `work` beside the steps. Once the task is cancelled, the check that it is given raises."""
        cancelled = threading.Event()

        def check() -> None:
            if cancelled.is_set():
                raise RuntimeError("the request was cancelled")

        try:
            return await asyncio.to_thread(work, check)
        finally:
            cancelled.set()

    def abandon(self) -> None:
        """After a fork, nobody in the child awaits the parent's requests."""
        for request in self._subscribers:
            request.cancel()

    def _admit(self, native: _native.Request, subscriber: _Subscriber) -> None:
        resting = not self._subscribers
        try:
            self._subscribers[self._engine.submit(native)] = subscriber
        except Exception as error:
            subscriber.post(error)
        else:
            if resting:
                self._thread.submit(self._step)

    def _step(self) -> None:
        try:
            for request, subscriber in self._subscribers.items():
                if subscriber.left:
                    request.cancel()
            self._engine.step()
            for request, subscriber in list(self._subscribers.items()):
                if self._forward(request, subscriber):
                    request.cancel()
                    del self._subscribers[request]
            if self._subscribers:
                self._thread.submit(self._step)  # behind the submissions that have come meanwhile
        except BaseException as error:  # The generator is closed, a model file has changed, or Python exits.
            while self._subscribers:
                request, subscriber = self._subscribers.popitem()
                request.cancel()
                subscriber.post(error)

    def _forward(self, request: Request, subscriber: _Subscriber) -> bool:
        """Passes on what is new. Says whether that was the last."""
        done = request.done  # Another thread's step may end it while it is polled.
        try:
            while chunks := request.poll():  # A failure is raised by the poll after the chunks before it.
                for chunk in chunks:
                    subscriber.post((chunk, request.result() if chunk.finish_reason else None))
            if done and not subscriber.left:
                request.result()  # raises if it was cancelled, as by `Generator.close`
        except Exception as error:
            subscriber.post(error)
            return True
        return done
