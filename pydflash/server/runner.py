"""The life of a server, from its first connection to its last."""

import asyncio
import socket
from types import FrameType

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from pydflash.generation import Generator
from pydflash.server.app import create_app
from pydflash.server.errors import shutting_down
from pydflash.server.request_log import RequestLog
from pydflash.server.settings import Settings
from pydflash.server.stalls import StalledClients
from pydflash.server.worker import Worker

# uvicorn's 5 is also what clients' pools wait, so they could reuse a connection just as it closes.
_KEEP_ALIVE_SECONDS = 600


class _Connection(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
    def connection_lost(self, exc: Exception | None) -> None:
        """Takes a reset for a close. uvicorn would keep the connection until its keep-alive timer ran out."""
        super().connection_lost(None)


class Server(uvicorn.Server):
    def __init__(self, generator: Generator, settings: Settings) -> None:
        self._worker = Worker(generator, settings.max_queue)
        self._grace = settings.shutdown_timeout
        self._stalls = StalledClients(settings.timeout)
        self._stopping = asyncio.Event()
        self._signals = 0
        config = uvicorn.Config(
            RequestLog(create_app(generator, self._worker, settings, self._stopping)),
            http=_Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=self._grace + 1,  # for a client that has stopped reading
        )
        super().__init__(config)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        with self._worker:
            await super().serve(sockets)

    async def on_tick(self, counter: int) -> bool:
        self._stalls.drop(self.server_state.connections)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.ensure_future(self._end_requests())
        await super().shutdown(sockets)
        ending.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, this lets the process exit with status 0."""
        self._signals += 1
        self.should_exit = True

    async def _end_requests(self) -> None:
        """Those that outlast the grace get an error, so that no client takes a cut text for whole.

        A second signal ends the grace.
        """
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._grace
        while clock() < deadline and self._signals < 2:
            await asyncio.sleep(0.1)
        self._stopping.set()
        for ticket in list(self._worker.tickets):
            ticket.fail(shutting_down())
