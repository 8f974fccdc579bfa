"""Runs functions in another process, so that a crash or a hang costs one case and not the run."""

import faulthandler
import multiprocessing
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any


class Worker:
    """The process lasts from call to call, until one fails or `close` is called."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._pool: ProcessPoolExecutor | None = None

    def start(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self._pool.submit(_within, self._timeout, function, *arguments)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self.start(function, *arguments).result()
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None


def _within(timeout: float, function: Callable[..., Any], *arguments: Any) -> Any:
    faulthandler.dump_traceback_later(timeout, exit=True)
    try:
        return function(*arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()
