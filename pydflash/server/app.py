"""The routes."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from functools import partial
from typing import Annotated, TypeVar

from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from pydflash.generation import Generator
from pydflash.server import tokens, wire
from pydflash.server.chat import ChatReply
from pydflash.server.completions import CompletionBody, CompletionReply, LlamaBody, LlamaReply, PromptBody
from pydflash.server.conversation import ChatBody
from pydflash.server.dialect import find_dialect
from pydflash.server.errors import ApiError
from pydflash.server.guard import Guard
from pydflash.server.intake import Intake, PromptLimit
from pydflash.server.reply import Reply
from pydflash.server.settings import Settings
from pydflash.server.worker import Ticket, Worker

Body = TypeVar("Body", bound=ChatBody | PromptBody)


def create_app(generator: Generator, worker: Worker, settings: Settings) -> ASGIApp:
    app = FastAPI(openapi_url=None, exception_handlers={ApiError: _on_error, HTTPException: _on_error})
    dialect, limit = find_dialect(generator), PromptLimit(generator)
    meta = {"n_ctx": generator.info.n_ctx, "n_vocab": generator.info.vocab_size}
    model = {
        "id": settings.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "pydflash",
        "meta": meta,
    }

    async def open_ticket(request: Request) -> AsyncIterator[Ticket]:
        with closing(Ticket(worker, request.state.client)) as ticket:
            yield ticket

    async def generate(
        request: Request, ticket: Ticket, parser: Callable[[bytes], Body], make_reply: Callable[[Body], Reply]
    ) -> Response:
        def parse(data: bytes) -> tuple[Body, int]:
            body = parser(data)
            limit.check(body.prompt_length())
            return body, body.n * (1 if isinstance(body, ChatBody) else len(body.prompts()))

        intake = Intake(await request.body())
        body, replies = await intake.parse(parse)
        ticket.reserve(replies)
        reply = await intake.run(make_reply, body)
        await ticket.start(reply.jobs, body.stream)
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_events(ticket, reply), headers=headers, media_type="text/event-stream")
        updates = sorted(
            [update async for batch in ticket.updates() for update in batch], key=lambda u: u.job
        )
        return await intake.run(lambda: wire.json_response(reply.whole(updates)))

    @app.post("/v1/chat/completions")
    @app.post("/chat/completions")
    async def chat(request: Request, ticket: Annotated[Ticket, Depends(open_ticket)]) -> Response:
        return await generate(
            request, ticket, ChatBody.parse, partial(ChatReply, generator, settings, dialect)
        )

    @app.post("/v1/completions")
    async def complete(request: Request, ticket: Annotated[Ticket, Depends(open_ticket)]) -> Response:
        return await generate(
            request, ticket, CompletionBody.parse, partial(CompletionReply, generator, settings)
        )

    @app.post("/completion")
    @app.post("/completions")
    async def complete_as_llama(
        request: Request, ticket: Annotated[Ticket, Depends(open_ticket)]
    ) -> Response:
        return await generate(request, ticket, LlamaBody.parse, partial(LlamaReply, generator, settings))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        intake = Intake(await request.body())
        body = await intake.parse(tokens.TokenizeBody.parse)
        return await intake.run(lambda: wire.json_response(tokens.tokenize(generator, body)))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        intake = Intake(await request.body())
        body = await intake.parse(tokens.DetokenizeBody.parse)
        return await intake.run(lambda: wire.json_response(tokens.detokenize(generator, body)))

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
        if worker.broken:
            raise ApiError(503, "a model file has changed; restart the server")
        return wire.json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(worker.metrics.text(), media_type="text/plain; version=0.0.4")

    guarded = Guard(app, settings)
    if not settings.cors_origins:
        return guarded
    return CORSMiddleware(guarded, settings.cors_origins, allow_methods=["GET", "POST"], allow_headers=["*"])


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
