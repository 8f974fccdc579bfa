"""One line in the log for each request. It has counts and times, and none of the client's text."""

import logging
import select
import sys
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pydflash.generation.results import total_stats
from pydflash.server.worker import Ticket
from pydflash.terminal.figures import figures

_log = logging.getLogger(__package__)

_LONGEST_PATH = 100


class UnlessFull(logging.StreamHandler):  # type: ignore[type-arg]
    """Drops a line that standard error has no room for. A pipe that nobody reads would stop the server."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            has_room = sys.stderr is not None and bool(select.select([], [sys.stderr], [], 0)[1])
        except (OSError, ValueError):  # It is no file, as in a notebook.
            has_room = True
        if has_room:
            super().emit(record)


class RequestLog:
    """A generating route leaves its `ticket` in the request's state."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = scope["client"][0] if scope.get("client") else "local"
        request = f"{client} {scope['method']} {quote(scope['path'][:_LONGEST_PATH], errors='replace')}"
        state, start = scope.setdefault("state", {}), time.monotonic()
        status, answered = None, False

        async def watched_send(message: Message) -> None:
            nonlocal status, answered
            status = message.get("status", status)
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        _log.debug("%s begins", request)
        try:
            await self._app(scope, receive, watched_send)
        finally:
            line = f"{request} {status or '-'} in {time.monotonic() - start:.2f} s"
            # Monitors ask for /health and /metrics every few seconds.
            routine = scope["method"] != "POST" and status is not None and status < 400
            # An idle connection keeps its last request's state, which must not hold the prompt.
            details = _details(state.pop("ticket", None), status, answered)
            _log.log(logging.DEBUG if routine else logging.INFO, "%s", ": ".join([line, *details]))


def _details(ticket: Ticket | None, status: int | None, answered: bool) -> list[str]:
    """How the request ended, and its figures if it came to have a slot."""
    if ticket and ticket.error_status not in (None, status):  # A stream had begun with 200.
        ending = f"error {ticket.error_status}"
    elif not answered:
        ending = "hung up"
    else:
        ending = " and ".join(sorted(ticket.finish_reasons)) if ticket else ""
    stats = list(ticket.stats.values()) if ticket else []
    words = [ending, figures(total_stats(stats), replies=len(stats))] if stats else [ending]
    return [", ".join(words)] if ending else []
