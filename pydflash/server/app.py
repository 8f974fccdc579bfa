"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from functools import partial
from typing import Annotated, TypeVar

from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, Response, StreamingResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from pydflash.generation import Generator
from pydflash.server import status, tokens, wire
from pydflash.server.chat import ChatReply
from pydflash.server.chat_prompt import conversation
from pydflash.server.chat_request import ChatRequest
from pydflash.server.completions import CompletionBody, CompletionReply, LlamaBody, LlamaReply, PromptBody
from pydflash.server.errors import ApiError
from pydflash.server.guard import Guard
from pydflash.server.infill import InfillBody
from pydflash.server.intake import Intake
from pydflash.server.limits import Limits
from pydflash.server.messages import MessagesBody, MessagesReply
from pydflash.server.reply import Reply
from pydflash.server.responses import ResponsesReply
from pydflash.server.responses_input import ResponsesChat
from pydflash.server.settings import Settings
from pydflash.server.slot_files import SlotFiles
from pydflash.server.worker import Ticket, Update, Worker

Body = TypeVar("Body", bound=ChatRequest | PromptBody)
Parsed = TypeVar("Parsed")


def create_app(generator: Generator, worker: Worker, settings: Settings, stopping: asyncio.Event) -> ASGIApp:
    app = FastAPI(openapi_url=None, exception_handlers={ApiError: _on_error, HTTPException: _on_error})
    model, limits = status.model(generator, settings), Limits(generator)

    async def open_ticket(request: Request) -> AsyncIterator[Ticket]:
        with closing(Ticket(worker, request.state.client)) as ticket:
            request.state.ticket = ticket
            yield ticket

    def generating(
        paths: str, parser: Callable[[bytes], Body], make_reply: Callable[[Generator, Settings, Body], Reply]
    ) -> None:
        def parse(data: bytes) -> tuple[Body, int]:
            body = parser(data)
            limits.check_characters(body.prompt_length())
            return body, body.n * (1 if isinstance(body, ChatRequest) else len(body.prompts()))

        async def route(request: Request, ticket: Annotated[Ticket, Depends(open_ticket)]) -> Response:
            intake = Intake(await request.body())
            body, replies = await intake.parse(parse)
            ticket.reserve(replies)
            reply = await intake.run(
                make_reply, generator, settings, body, renders=isinstance(body, ChatRequest)
            )
            reply.taken_slots = ticket.slots
            await ticket.start(limits.bounded(reply.jobs), reply.delivery, reply.slot)
            if body.stream:
                interval = (
                    settings.sse_ping_interval if body.sse_ping_interval is None else body.sse_ping_interval
                )
                return _EventStream(_events(ticket, reply, interval))
            updates = [one async for batch in ticket.updates() for one in batch if isinstance(one, Update)]
            updates.sort(key=lambda update: update.job)
            return await intake.run(lambda: wire.json_response(reply.whole(updates)))

        for path in paths.split():
            app.post(path)(route)

    def answering(paths: str, parser: Callable[[bytes], Parsed], answer: Callable[[Parsed], object]) -> None:
        async def route(request: Request) -> Response:
            intake = Intake(await request.body())
            body = await intake.parse(parser)
            return await intake.run(
                lambda: wire.json_response(answer(body)), renders=isinstance(body, ChatRequest)
            )

        for path in paths.split():
            app.post(path)(route)

    def count(body: ChatRequest) -> object:
        prompt = conversation(generator, settings, body).encode()
        return {"object": "response.input_tokens", "input_tokens": len(prompt)}

    def apply_template(body: ChatRequest) -> object:
        return {"prompt": conversation(generator, settings, body).text}

    as_messages, as_responses = MessagesBody.parse_as_chat, ResponsesChat.parse
    generating("/v1/chat/completions /chat/completions", ChatRequest.parse, ChatReply)
    generating("/v1/messages /messages", as_messages, MessagesReply)
    generating("/v1/responses /responses", as_responses, ResponsesReply)
    generating("/v1/completions", CompletionBody.parse, CompletionReply)
    generating("/completion /completions", LlamaBody.parse, LlamaReply)
    generating("/infill", InfillBody.parse, LlamaReply)
    answering("/v1/chat/completions/input_tokens /chat/completions/input_tokens", ChatRequest.parse, count)
    answering("/v1/messages/count_tokens /messages/count_tokens", as_messages, count)
    answering("/v1/responses/input_tokens /responses/input_tokens", as_responses, count)
    answering("/apply-template", ChatRequest.parse, apply_template)
    answering("/tokenize", tokens.TokenizeBody.parse, partial(tokens.tokenize, generator))
    answering("/detokenize", tokens.DetokenizeBody.parse, partial(tokens.detokenize, generator))

    @app.get("/v1/models")
    @app.get("/models")
    async def models() -> Response:
        return wire.json_response(status.model_list(model))

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name not in model["aliases"]:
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

    @app.get("/props")
    def props() -> Response:
        return wire.json_response(status.props(generator, settings, model))

    @app.get("/slots")
    async def slots(request: Request) -> Response:
        if not settings.slots:
            raise ApiError(501, "this server was started with --no-slots")
        found = status.slots(generator, settings, worker, request.state.client)
        if request.query_params.get("fail_on_no_slot") and all(slot["is_processing"] for slot in found):
            raise ApiError(503, "no slot is free")
        return wire.json_response(found)

    slot_files = SlotFiles(generator, worker, settings.slot_save_path)

    @app.post("/slots/{slot_id}")
    async def slot_action(
        slot_id: str, request: Request, ticket: Annotated[Ticket, Depends(open_ticket)]
    ) -> Response:
        action = request.query_params.get("action")
        return wire.json_response(await slot_files.answer(ticket, slot_id, action, await request.body()))

    @app.get("/lora-adapters")
    async def lora_adapters() -> Response:
        return wire.json_response(
            [{"id": i, "path": path, "scale": scale} for i, (path, scale) in enumerate(settings.lora)]
        )

    @app.api_route("/api/hello", methods=["GET", "HEAD"])  # Claude Code's test of its connection
    async def hello() -> Response:
        return wire.json_response({"message": "hello"})

    async def page(request: Request) -> Response:
        url = str(request.base_url).rstrip("/") + settings.api_prefix
        return HTMLResponse(status.page(generator, settings, worker, url))

    if settings.path is None:
        app.add_route("/", page)
    else:
        app.mount("/", StaticFiles(directory=settings.path, html=True))

    guarded = Guard(app, settings, stopping)
    if not settings.cors_origins:
        return guarded
    return CORSMiddleware(guarded, settings.cors_origins, allow_methods=["GET", "POST"], allow_headers=["*"])


class _EventStream(StreamingResponse):
    """Does not listen for a hang-up, at which `Guard` cancels the route.

    Starlette's listener would leave a cancelled request in a reference cycle, with its body and its prompt.
    """

    def __init__(self, events: AsyncIterator[str]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(events, headers=headers, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)


async def _events(ticket: Ticket, reply: Reply, ping_interval: int) -> AsyncIterator[str]:
    yield reply.opening()
    patience, last_sent = ping_interval if ping_interval > 0 else None, time.monotonic()
    try:
        async for batch in ticket.updates(patience):
            events = "".join(
                reply.events(one) if isinstance(one, Update) else reply.progress(one) for one in batch
            )
            if events or not batch or (patience and time.monotonic() - last_sent > patience):
                yield events or ":\n\n"  # An empty comment keeps clients and proxies from timing out.
                last_sent = time.monotonic()
        yield reply.closing()
    except Exception as error:
        yield reply.failure(ApiError.of(error))


async def _on_error(request: Request, error: ApiError | HTTPException) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"there is no route {request.method} {request.url.path}")
    return error.response(request)
