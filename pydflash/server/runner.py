"""The life of a server, from its first connection to its last."""

import asyncio
import socket
from types import FrameType

import uvicorn

from pydflash.generation import Generator
from pydflash.server.app import create_app
from pydflash.server.settings import Settings
from pydflash.server.stalls import StalledReaders
from pydflash.server.worker import Worker


class Server(uvicorn.Server):
    def __init__(self, generator: Generator, settings: Settings) -> None:
        self._worker = Worker(generator, settings.max_queue)
        self._grace = settings.shutdown_timeout
        self._stalls = StalledReaders(settings.send_timeout)
        config = uvicorn.Config(
            create_app(generator, self._worker, settings),
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_graceful_shutdown=self._grace + 2,  # for a client that has stopped reading
        )
        super().__init__(config)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        with self._worker:
            await super().serve(sockets)

    async def on_tick(self, counter: int) -> bool:
        self._stalls.drop(connection.transport for connection in self.server_state.connections)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Replies that outlast the grace end with an error, so that no client takes a cut text for whole."""
        asyncio.get_running_loop().call_later(self._grace, self._worker.stop)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the grace. Unlike uvicorn's own, this lets the process exit with status 0."""
        if self.should_exit:
            self._worker.stop()
        self.should_exit = True
