"""Dropping stalled clients, whose connections and answers would stay in memory for good."""

import array
import fcntl
import termios
import time
from asyncio import Transport
from collections.abc import Iterable
from typing import Any


class StalledClients:
    """Finds those that take no more of an answer, or never finish a request's headers.

    `Guard` answers those that stall in a body. TCP_USER_TIMEOUT would be shorter, but misses some readers.
    """

    def __init__(self, timeout: int) -> None:
        self._timeout = timeout
        self._since: dict[tuple[Transport, object, int], float] = {}

    def drop(self, connections: Iterable[Any]) -> None:
        """Aborts uvicorn's connections that have not moved for the timeout. To a route, that is a hang-up."""
        now = time.monotonic()
        states = [
            (each.transport, each.cycle, _backlog(each.transport))
            for each in connections
            if each.cycle is None or each.cycle.response_complete or each.transport.get_write_buffer_size()
        ]
        self._since = {state: self._since.get(state, now) for state in states}
        for (transport, _, _), since in self._since.items():
            if 0 < self._timeout < now - since:
                transport.abort()


def _backlog(transport: Transport) -> int:
    """The bytes that the client has yet to take. The kernel's part shows a slow reader's progress."""
    in_kernel = array.array("i", [0])
    fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, in_kernel)
    return transport.get_write_buffer_size() + in_kernel[0]
