"""The work on a request before and after generation, which grows with its size."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pydflash.server.errors import ApiError

T = TypeVar("T")

_LARGE_BODY = 1 << 18

# Large requests take turns here, so that small ones never wait for a thread behind them. One whose client
# hangs up leaves the line.
_large_requests = ThreadPoolExecutor(1, "pydflash-large")
# A template's time may grow with the square of a chat's messages, so even a small chat can hold a thread for
# long. Chats have threads of their own. The large ones have few, because each takes much memory.
_small_chats = ThreadPoolExecutor(128, "pydflash-chat")
_large_chats = ThreadPoolExecutor(4, "pydflash-large-chat")

_abandoned = contextvars.ContextVar[threading.Event | None]("abandoned", default=None)


def check_abandoned() -> None:
    """Within `Intake.run`, ends the work on a request whose client has hung up."""
    if (event := _abandoned.get()) and event.is_set():
        raise ConnectionAbortedError("nobody waits for this request any more")


class Intake:
    """A request's body, and the threads in which work on it holds no stream up."""

    def __init__(self, body: bytes) -> None:
        self._body = body
        self._is_large = len(body) > _LARGE_BODY

    async def parse(self, parser: Callable[[bytes], T]) -> T:
        return await self.run(parser, self._body)

    async def run(self, function: Callable[..., T], *arguments: object, renders: bool = False) -> T:
        """`renders` says that the function runs a chat template."""
        if renders:
            executor: ThreadPoolExecutor | None = _large_chats if self._is_large else _small_chats
        else:
            executor = _large_requests if self._is_large else None
        context, abandoned = contextvars.Context(), threading.Event()
        context.run(_abandoned.set, abandoned)
        try:
            return await asyncio.get_running_loop().run_in_executor(
                executor, context.run, function, *arguments
            )
        except Exception as error:
            raise ApiError.of(error) from None
        finally:
            abandoned.set()
