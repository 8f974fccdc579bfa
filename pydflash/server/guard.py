"""The checks that every request passes before it reaches a route."""

import asyncio
import contextlib
import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pydflash.server.errors import ApiError, shutting_down
from pydflash.server.origins import check_origin
from pydflash.server.settings import Settings

_PUBLIC = ("/health", "/v1/health")
_LINGER_SECONDS = 2


class Guard:
    """Checks a request's origin, key and size. Cancels its route at a hang-up, or once `stopping` is set."""

    def __init__(self, app: ASGIApp, settings: Settings, stopping: asyncio.Event) -> None:
        self._app, self._settings, self._stopping = app, settings, stopping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = False

        async def answer(message: Message) -> None:
            nonlocal answering
            answering = True
            await send(message)

        work = asyncio.ensure_future(self._serve(scope, receive, answer))
        stop = asyncio.ensure_future(self._stopping.wait())
        stop.add_done_callback(lambda _: answering or work.cancel())  # A stream sends its own last event.
        with contextlib.suppress(asyncio.CancelledError):
            try:
                await work
            finally:
                stop.cancel()
        if self._stopping.is_set() and not answering:
            await shutting_down().response(Request(scope))(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, prefix = Request(scope, receive), self._settings.api_prefix
        try:
            if not f"{scope['path']}/".startswith(f"{prefix}/"):
                raise ApiError(404, f"all routes are below {prefix}")
            scope["path"] = scope["path"].removeprefix(prefix) or "/"
            check_origin(request, self._settings)
            if scope["path"] not in _PUBLIC:
                request.state.client = self._check_key(request.headers)
            body = await self._read(request)
        except ApiError as error:
            await _turn_away(error.response(request), receive, send)
        except ClientDisconnect:
            pass
        else:
            inbox = asyncio.Queue[Message]()
            inbox.put_nowait({"type": "http.request", "body": body})
            route = asyncio.ensure_future(self._app(scope, inbox.get, send))
            hang_up = asyncio.ensure_future(receive())
            hang_up.add_done_callback(lambda _: route.cancel())
            await route

    def _check_key(self, headers: Headers) -> str | None:
        """Gives a hash of the key, which stands for the client even after a restart."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = (
            (token if scheme.lower() == "bearer" else headers.get("x-api-key", "")).strip().encode("latin-1")
        )
        keys = self._settings.api_keys
        matches = [hmac.compare_digest(given, key.encode()) for key in keys]
        if keys and not any(matches):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        return hashlib.sha256(b"pydflash " + given).hexdigest()[:32] if keys else None

    async def _read(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        body, timeout = bytearray(), self._settings.timeout or None
        try:
            async with asyncio.timeout(timeout) as deadline:
                async for part in request.stream():
                    body += part
                    self._check_size(len(body))
                    deadline.reschedule(timeout and asyncio.get_running_loop().time() + timeout)
        except TimeoutError:
            raise ApiError(408, f"no more of the body came for {timeout} s; see --timeout") from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_body:
            raise ApiError(413, f"the body is larger than {self._settings.max_body} bytes; see --max-body")


async def _turn_away(response: Response, receive: Receive, send: Send) -> None:
    """Answers at once, then discards the rest of the body: closing on it could lose the client the answer."""
    await send(
        {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
    )
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while (await receive()).get("more_body"):
                pass
    await send({"type": "http.response.body"})
