"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from typing import Annotated, TypeVar

from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from pydflash.generation import Generator
from pydflash.server import tokens, wire
from pydflash.server.chat import ChatReply
from pydflash.server.completions import CompletionBody, CompletionReply, LlamaBody, LlamaReply
from pydflash.server.conversation import ChatBody
from pydflash.server.dialect import find_dialect
from pydflash.server.errors import ApiError
from pydflash.server.guard import Guard
from pydflash.server.reply import Reply
from pydflash.server.settings import Settings
from pydflash.server.worker import Ticket, Worker

T = TypeVar("T")


def create_app(generator: Generator, worker: Worker, settings: Settings) -> ASGIApp:
    app = FastAPI(openapi_url=None, exception_handlers={ApiError: _on_error, HTTPException: _on_error})
    dialect = find_dialect(generator)
    meta = {"n_ctx": generator.info.n_ctx, "n_vocab": generator.info.vocab_size}
    model = {
        "id": settings.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "pydflash",
        "meta": meta,
    }

    async def open_ticket() -> AsyncIterator[Ticket]:
        with closing(Ticket(worker)) as ticket:
            yield ticket

    @app.post("/v1/chat/completions")
    @app.post("/chat/completions")
    async def chat(request: Request, ticket: Annotated[Ticket, Depends(open_ticket)]) -> Response:
        body = await _aside(ChatBody.parse, await request.body())
        ticket.reserve(body.n)
        return await _answer(ticket, await _aside(ChatReply, generator, settings, dialect, body), body.stream)

    @app.post("/v1/completions")
    async def complete(request: Request, ticket: Annotated[Ticket, Depends(open_ticket)]) -> Response:
        body = await _aside(CompletionBody.parse, await request.body())
        ticket.reserve(body.n * len(body.prompts()))
        return await _answer(ticket, await _aside(CompletionReply, generator, settings, body), body.stream)

    @app.post("/completion")
    @app.post("/completions")
    async def complete_as_llama(
        request: Request, ticket: Annotated[Ticket, Depends(open_ticket)]
    ) -> Response:
        body = await _aside(LlamaBody.parse, await request.body())
        ticket.reserve(body.n * len(body.prompts()))
        return await _answer(ticket, await _aside(LlamaReply, generator, settings, body), body.stream)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await _aside(tokens.TokenizeBody.parse, await request.body())
        return wire.json_response(await _aside(tokens.tokenize, generator, body))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await _aside(tokens.DetokenizeBody.parse, await request.body())
        return wire.json_response(await _aside(tokens.detokenize, generator, body))

    @app.get("/v1/models")
    @app.get("/models")
    async def models() -> Response:
        return wire.json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != settings.model:
            raise ApiError(404, f"the model is {settings.model}, not {name}", code="model_not_found")
        return wire.json_response(model)

    @app.get("/health")
    @app.get("/v1/health")
    async def health() -> Response:
        return wire.json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return PlainTextResponse(worker.metrics(), media_type="text/plain; version=0.0.4")

    guarded = Guard(app, settings)
    if not settings.cors_origins:
        return guarded
    return CORSMiddleware(guarded, settings.cors_origins, allow_methods=["GET", "POST"], allow_headers=["*"])


async def _aside(function: Callable[..., T], *arguments: object) -> T:
    """Work that grows with a request runs in a thread, where it holds no stream up."""
    try:
        return await asyncio.to_thread(function, *arguments)
    except Exception as error:
        raise ApiError.of(error) from None


async def _answer(ticket: Ticket, reply: Reply, stream: bool) -> Response:
    await ticket.start(reply.jobs, stream)
    if stream:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(_events(ticket, reply), headers=headers, media_type="text/event-stream")
    updates = sorted([update async for batch in ticket.updates() for update in batch], key=lambda u: u.job)
    return await _aside(lambda: wire.json_response(reply.whole(updates)))


async def _events(ticket: Ticket, reply: Reply) -> AsyncIterator[str]:
    yield reply.opening()
    try:
        async for batch in ticket.updates():
            yield "".join(map(reply.events, batch))
        yield reply.closing()
    except Exception as error:
        yield wire.event(ApiError.of(error).as_dict())


async def _on_error(request: Request, error: ApiError | HTTPException) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"there is no route {request.method} {request.url.path}")
    return error.response()
