"""The work on a request before and after generation, which grows with its size."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pydflash.server.errors import ApiError

T = TypeVar("T")

_LARGE_BODY = 1 << 18

# Large requests take turns here, so that small ones never wait for a thread behind them. One whose client
# hangs up leaves the line.
_large_requests = ThreadPoolExecutor(1, "pydflash-large")


class Intake:
    """A request's body, and the threads in which work on it holds no stream up."""

    def __init__(self, body: bytes) -> None:
        self._body = body
        self._executor = _large_requests if len(body) > _LARGE_BODY else None

    async def parse(self, parser: Callable[[bytes], T]) -> T:
        return await self.run(parser, self._body)

    async def run(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)
        except Exception as error:
            raise ApiError.of(error) from None
