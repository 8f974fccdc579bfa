"""Dropping clients that have stopped reading, whose answers would stay in memory for good."""

import array
import fcntl
import termios
import time
from asyncio import Transport
from collections.abc import Iterable


class StalledReaders:
    """TCP_USER_TIMEOUT would be shorter, but lets some such connections live on."""

    def __init__(self, timeout: int) -> None:
        self._timeout = timeout
        self._since: dict[tuple[Transport, int], float] = {}

    def drop(self, transports: Iterable[Transport]) -> None:
        """Aborts those whose backlog has not changed for the timeout. To a route, that is a hang-up."""
        now = time.monotonic()
        backlogs = [(each, _backlog(each)) for each in transports if each.get_write_buffer_size()]
        self._since = {backlog: self._since.get(backlog, now) for backlog in backlogs}
        for (transport, _), since in self._since.items():
            if 0 < self._timeout < now - since:
                transport.abort()


def _backlog(transport: Transport) -> int:
    """The bytes that the client has yet to take. The kernel's part shows a slow reader's progress."""
    in_kernel = array.array("i", [0])
    fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, in_kernel)
    return transport.get_write_buffer_size() + in_kernel[0]
