"""Lossless generation with a target and a drafter."""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Literal, Self, TypeVar, Unpack, cast

from pydflash import _native
from pydflash.core.arguments import whole_number
from pydflash.formats.header import read_header
from pydflash.formats.resolve import StrPath
from pydflash.generation import loading
from pydflash.generation.chat.conversation import ChatOptions, Conversation, Messages
from pydflash.generation.chat.replies import ChatChunk, ChatReply
from pydflash.generation.chat.request import InterruptCheck
from pydflash.generation.chat.tools import Tool
from pydflash.generation.drafters import DraftFunction
from pydflash.generation.engine import Engine
from pydflash.generation.foreign_names import with_method_hints, with_own_names
from pydflash.generation.info import CacheUsage, describe
from pydflash.generation.load_options import LoadOptions
from pydflash.generation.options import Options, native_request, with_defaults
from pydflash.generation.results import Chunk, Output, Request
from pydflash.generation.samplers import file_defaults
from pydflash.generation.saved_conversations import ConversationFile, restoring_request, write_conversation
from pydflash.generation.scores import Score, tokens_to_score
from pydflash.generation.tokenizer import Prompt, Tokenizer

T = TypeVar("T")


@with_method_hints
class Generator:
    """Generates text by speculative decoding: what the target alone would write, in fewer passes.

    Threads may share one. A model is a GGUF file, a Hugging Face folder or a hub name.

    Args:
        target: The model that writes the text. By default it is SmolLM2-135M, with the bundled drafter.
        draft: Its drafter, a function that makes drafts, or False for no drafts. Without one, drafts come
            from a lookup in the text itself, and from the target's own MTP layer if it has one.
        device: "auto", "cpu", "cuda", "cuda:N", or several GPUs with commas.
        n_ctx: The tokens of KV cache, a pool that all slots share and that one request may fill. By default
            it is as much of the model's own context as fits in memory.
        n_parallel: The slots, each of which runs one request at a time.
        **options: See `pydflash.generation.load_options`.
    """

    def __init__(
        self,
        target: StrPath | None = None,
        draft: StrPath | DraftFunction | Literal[False] | None = None,
        *,
        device: str = "auto",
        n_ctx: int | Literal["auto"] = "auto",
        n_parallel: int | Literal["auto"] = 1,
        **options: Unpack[LoadOptions],
    ) -> None:
        native_options = loading.target_options(target, device, n_ctx, n_parallel, options)
        access = loading.media_access(options)
        models = loading.choose_models(target, draft, options.get("spec_type"))
        mmproj = loading.choose_projector(target, models.target, options.get("mmproj"))
        native_options.set_mmproj(mmproj or "")
        native, draft_file = loading.load(models, native_options, options)

        jinja = options.get("jinja") is None or bool(options["jinja"])
        tokenizer = Tokenizer(native.tokenizer, options.get("chat_template"), jinja, access)
        self._engine = Engine(native, tokenizer, models.function)
        self.info = describe(native.info, models.target, draft_file, tokenizer.has_chat_template, mmproj)
        self.defaults = cast(Options, file_defaults(read_header(models.target).keys))
        """The sampling options that the target's file recommends. A request's own take their place."""

        loading.check_loaded(models, device, options, self.info)

    @property
    def cache_usage(self) -> CacheUsage:
        """How full the pool of KV cache is. Any thread may ask."""
        return self._engine.cache_usage

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Output:
        """Continues a string or a list of token ids, or answers a list of chat messages. See `Options`."""
        return self.generate_batch([prompt], **options)[0]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Iterator[Chunk]:
        """Yields the text of `generate` a round at a time. Closing or dropping it ends the request."""
        return self._stream(prompt, options, lambda chunk, _: chunk)

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Output]:
        """Generates for many prompts, `n_parallel` at a time. Each gets the text that it gets alone."""
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list of prompts, not a string")
        requests: list[Request] = []
        try:
            for prompt in prompts:
                requests.append(self.submit(prompt, **options))
            for request in requests:
                self._engine.step_until(partial(getattr, request, "done"), self.step)
            return [request.result() for request in requests]
        finally:
            for request in requests:
                request.cancel()

    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> ChatReply:
        """Answers a chat, with the reply's content, reasoning and tool calls apart. See `ChatOptions`."""
        chat = Conversation(self.tokenizer, messages, options, self.defaults)
        return chat.reply(self.generate(chat.encode(), **chat.options()))

    def stream_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Iterator[ChatChunk]:
        """Yields the reply of `chat` a round at a time. The last chunk also has the whole `reply`."""
        chat = Conversation(self.tokenizer, messages, options, self.defaults)
        return self._stream(chat.encode(), chat.options(), chat.reader().read)

    def score(
        self,
        prompt: Prompt,
        continuation: str | Sequence[int] | None = None,
        *,
        top_logprobs: int = 0,
        cache_salt: str | None = None,
    ) -> Score:
        """The log-probabilities of a continuation's tokens, or without one, of the prompt's after the first.

        They are those that the tokens get when they are generated, each with `top_logprobs` alternatives.
        """
        tokens, start = tokens_to_score(self.tokenizer, prompt, continuation)
        output = self.generate(
            tokens,
            max_tokens=0,
            speculation="off",
            prompt_logprobs=whole_number(top_logprobs, "top_logprobs", low=0, high=100),
            prompt_logprobs_start=start,
            cache_salt=cache_salt,
        )
        return Score(output.prompt_logprobs or [], output.stats)

    def save_conversation(
        self,
        prompt: Prompt,
        path: StrPath,
        *,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> ConversationFile:
        """Writes a prompt to a file, with the caches that reading it fills. What no cache has is read first.

        Pass a chat's messages so far, or a system message alone. Only the file's owner can read it.
        """
        options = {"tools": tools, "chat_template_kwargs": chat_template_kwargs, "cache_salt": cache_salt}
        native = self._native_request(prompt, cast(Options, options | {"max_tokens": 0}))
        native.save_conversation = True
        return write_conversation(self._finish(native), path)

    def restore_conversation(self, path: StrPath) -> ConversationFile:
        """Brings a saved conversation into the prompt cache, for requests with its `cache_salt`.

        If it was saved with other models, settings or another build, its tokens are read again.
        """
        return ConversationFile.of(self._finish(restoring_request(path)), path)

    async def agenerate(self, prompt: Prompt, **options: Unpack[Options]) -> Output:
        """`generate` for asyncio. Requests share rounds, and cancelling the task frees its slot."""
        async with aclosing(self._follow(prompt, options, stream=False)) as updates:
            [(_, output)] = [update async for update in updates]
        assert output
        return output

    async def astream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio. The request begins when the first chunk is awaited."""
        async with aclosing(self._follow(prompt, options, stream=True)) as updates:
            async for chunk, _ in updates:
                yield chunk

    async def achat(self, messages: Messages, **options: Unpack[ChatOptions]) -> ChatReply:
        """`chat` for asyncio."""
        chat, prompt, chat_options = await self._render_in_thread(messages, options)
        return chat.reply(await self.agenerate(prompt, **chat_options))

    async def astream_chat(
        self, messages: Messages, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[ChatChunk, None]:
        """`stream_chat` for asyncio. The request begins when the first chunk is awaited."""
        chat, prompt, chat_options = await self._render_in_thread(messages, options)
        reader = chat.reader()
        async with aclosing(self._follow(prompt, chat_options, stream=True)) as updates:
            async for chunk, output in updates:
                yield reader.read(chunk, output)

    def submit(self, prompt: Prompt, **options: Unpack[Options]) -> Request:
        """Checks a request and queues it. It joins the running ones as soon as a slot is free."""
        return self._engine.submit(self._native_request(prompt, options))

    def step(self) -> bool:
        """Reads a chunk of the new prompts, and runs a round for the others. Says whether any is left."""
        return self._engine.step()

    def encode(
        self,
        prompt: Prompt,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The tokens that the target reads for a prompt. Special-token text in a message stays text."""
        return self.tokenizer.encode(prompt, tools, chat_template_kwargs)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    def tokenize(self, text: str, add_special: bool = False, parse_special: bool = True) -> list[int]:
        return self.tokenizer.tokenize(text, add_special, parse_special)

    def detokenize(self, tokens: Iterable[int], special: bool = True) -> str:
        return self.tokenizer.to_bytes(tokens, special).decode(errors="replace")

    def token_bytes(self, token: int, special: bool = True) -> bytes:
        return self.tokenizer.to_bytes([token], special)

    def close(self) -> None:
        """Cancels all requests, and frees the models."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _native_request(self, prompt: Prompt, given: Options) -> _native.Request:
        options = cast(Options, with_own_names(given, Options.__optional_keys__))
        native = native_request(with_defaults(options, self.defaults))
        self.tokenizer.encode_into(native, prompt, options.get("tools"), options.get("chat_template_kwargs"))
        return native

    def _finish(self, native: _native.Request) -> Request:
        request = self._engine.submit(native)
        try:
            self._engine.step_until(lambda: request.done, self.step)
        finally:
            request.cancel()
        return request

    def _stream(
        self, prompt: Prompt, options: Options, convert: Callable[[Chunk, Output | None], T]
    ) -> Iterator[T]:
        """`convert` gets each chunk, and with the last one the whole output."""

        def items() -> Iterator[T | None]:
            request = self.submit(prompt, **options)
            try:
                yield None  # taken below, so that a bad request fails at once, and `finally` is armed
                while request._events or not request.done:
                    self._engine.step_until(lambda: bool(request._events) or request.done, self.step)
                    for chunk in request.poll():
                        yield convert(chunk, request.result() if chunk.finish_reason else None)
                request.result()
            finally:
                request.cancel()

        iterator = items()
        next(iterator)
        return cast(Iterator[T], iterator)

    def _follow(
        self, prompt: Prompt, options: Options, stream: bool
    ) -> AsyncGenerator[tuple[Chunk, Output | None], None]:
        return self._engine.driver.follow(partial(self._native_request, prompt, options), stream)

    async def _render_in_thread(
        self, messages: Messages, options: ChatOptions
    ) -> tuple[Conversation, list[int], Options]:
        def render(check: InterruptCheck) -> tuple[Conversation, list[int], Options]:
            chat = Conversation(self.tokenizer, messages, options, self.defaults, check)
            return chat, chat.encode(), chat.options()

        return await self._engine.driver.in_thread(render)
