"""Lossless generation with a target and a drafter."""

import ctypes
import os
import pathlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal, Self, TypeVar, Unpack, cast

from pydflash import _native, formats
from pydflash.core.arguments import assign
from pydflash.core.hardware import warn_of_unused_gpu
from pydflash.errors import DraftWarning, ModelError, warn
from pydflash.formats.header import read_header
from pydflash.formats.pair import resolve_pair
from pydflash.formats.resolve import StrPath
from pydflash.generation.drafters import (
    DraftFunction,
    SpecTypes,
    as_tree_function,
    own_mtp_loads,
    parse_spec_type,
    warn_of_unused_mtp,
)
from pydflash.generation.loading import LoadOptions, assign_load_options, warn_past_trained_context
from pydflash.generation.options import Options, native_request
from pydflash.generation.results import Chunk, Output, Request
from pydflash.generation.samplers import file_defaults
from pydflash.generation.tokenizer import Prompt, Tokenizer

T = TypeVar("T")


@dataclass(frozen=True)
class GeneratorInfo:
    target: pathlib.Path
    draft: pathlib.Path | None
    has_chat_template: bool
    """If not, a chat is rendered as ChatML."""
    device: str
    device_description: str
    vocab_size: int
    n_ctx: int
    n_parallel: int
    max_tree_budget: int
    draft_kind: str | None
    """One of dflash, dflash2, dspark, arctic, simple, mtp and function; None if there is no drafter."""
    draft_path: str | None
    """Whether the drafter's head runs "fused", or on stock "ggml" ops."""
    draft_max: int
    sample_from_anchor: bool
    """The block's layout: whether its first row drafts too."""
    draft_weight_bytes: int
    draft_cache_bytes: int
    screen_bytes: int
    chain_refusal: str | None
    """Why no draft can be verified."""
    tree_refusal: str | None
    """Why no tree can."""
    kernels: str
    """What runs the target's pass: ours for "cuda" or for a CPU's instruction set, or stock "ggml"."""
    draft_kernels: str | None
    """The same for the drafter's layers, if it has any."""
    exact: bool
    """Whether a token's logits are the same bits in every mode and batch."""
    inexact_reason: str | None
    recurrent_bytes: int
    """All lanes' recurrent states, and what is kept to update them."""
    draft_sources: tuple[str, ...]
    """The drafter's kind, and "lookup" if drafts also come from the text itself."""
    lookup_max: int
    """The deepest that the lookup can draft."""
    n_gpu_layers: int
    """As it was given or fitted. -1 is all."""
    override_tensor: Sequence[tuple[str, str]]
    """Likewise."""
    n_ctx_train: int = 0
    """The context that the target was trained on, times any stretch by `rope_freq_scale`."""


class Generator:
    """Generates what the target alone would, in fewer passes. Threads may share one.

    A model is a GGUF file, a Hugging Face folder or a hub name. With none named, the default pair is used.
    Drafts come from a lookup in the text itself, and from the drafter or else the target's own MTP layer.
    `draft` may also be False for no drafts, or a function. `n_ctx` is for each of `n_parallel` lanes.
    `spec_type` names the sources as llama.cpp does, and `sample_from_anchor` overrides the block layout.
    `draft_max` bounds the copies of a recurrent state on ggml's kernels, and so the depth of drafts there.
    `chat_template` is Jinja text or a name such as "llama3", in place of the file's. Without `jinja`,
    llama.cpp's built-in template that resembles it is used.
    `n_ctx` and `n_gpu_layers` are by default as much
    as fits in memory. The other options are llama.cpp's, and `LoadOptions` has more of them.
    """

    def __init__(
        self,
        target: StrPath | None = None,
        draft: StrPath | DraftFunction | Literal[False] | None = None,
        *,
        device: str = "auto",
        n_ctx: int | Literal["auto"] = "auto",
        n_parallel: int | Literal["auto"] = 1,
        max_tree_budget: int = 64,
        n_threads: int | None = None,
        n_batch: int = 2048,
        n_ubatch: int = 512,
        n_gpu_layers: int | Literal["auto"] | None = "auto",
        flash_attn: bool | None = None,
        cache_type_k: str | None = None,
        cache_type_v: str | None = None,
        split_mode: str = "layer",
        tensor_split: Sequence[float] | None = None,
        draft_screen: bool = False,
        sample_from_anchor: bool | None = None,
        spec_type: str | Sequence[str] | None = None,
        draft_max: int | None = None,
        chat_template: str | None = None,
        jinja: bool = True,
        **more: Unpack[LoadOptions],
    ) -> None:
        options = _native.TargetOptions()
        assign(
            options,
            device=device,
            n_ctx=None if n_ctx == "auto" else n_ctx,
            fit_context=n_ctx in ("auto", None),
            n_parallel=-1 if n_parallel == "auto" else n_parallel,
            max_tree_budget=max_tree_budget,
            n_threads=n_threads,
            n_batch=n_batch,
            n_ubatch=n_ubatch,
            n_gpu_layers=None if n_gpu_layers == "auto" else n_gpu_layers,
            fit_layers=n_gpu_layers in ("auto", None),
            flash_attn=flash_attn,
            cache_type_k=cache_type_k,
            cache_type_v=cache_type_v,
            split_mode=split_mode,
            tensor_split=tensor_split,
            max_draft=draft_max,
        )
        if device != "auto":
            for name in device.split(","):
                _native.find_device(name)  # fails before any download
        assign_load_options(options, more, formats.DEFAULT_TARGET if target is None else target)
        usual = SpecTypes((), lookup=draft is not False and not callable(draft))
        kinds, lookup = usual if spec_type is None else parse_spec_type(spec_type)
        if not isinstance(chat_template, str | None):
            raise TypeError(f"chat_template must be a string, not {type(chat_template).__name__}")

        bundled = target in (None, formats.DEFAULT_TARGET) and spec_type is None
        none = spec_type is not None and not kinds and not lookup
        plain = none or draft is False or (draft is None and not bundled and not kinds)
        function = as_tree_function(draft) if callable(draft) and not plain else None
        target_file, draft_file = resolve_pair(target, False if plain or callable(draft) else draft, kinds)
        mtp = draft is None and draft_file is None and spec_type is None and own_mtp_loads(target_file)
        # The garbage collector cannot see a cycle through native code, so that gets a weak reference.
        self._function, borrowed = function, function and weakref.proxy(function)
        engine = _native.Generator(
            target_file,
            options,
            draft_file or "",
            borrowed,
            bool(draft_screen),
            sample_from_anchor,
            lookup,
            mtp,
        )
        if refusal := engine.info.mtp_refusal:
            warn_of_unused_mtp(os.fsdecode(refusal))
        elif mtp:
            draft_file = target_file

        self._engine: _native.Generator | None = engine
        self._tokenizer: Tokenizer | None = Tokenizer(engine.tokenizer, chat_template, bool(jinja))
        self.info = _info(engine.info, target_file, draft_file, self._tokenizer)
        self.defaults = cast(Options, file_defaults(read_header(target_file).keys))
        """The sampling options that the target's file recommends. A request's own take their place."""
        self._lock = threading.RLock()
        self._stepping = False
        self._requests: dict[int, Request] = {}
        self._cancelled: deque[int] = deque()
        self._steps: deque[list[_native.Event]] = deque()
        self._why_closed = "this generator is closed"
        _generators.add(self)

        if kinds and self.info.draft_kind not in kinds:
            raise ModelError(
                f"spec_type is {spec_type}, but the drafter is {self.info.draft_kind or 'missing'}"
            )
        if not plain and self.info.chain_refusal:
            warn(f"the drafter cannot be used: {self.info.chain_refusal}", DraftWarning)
        warn_past_trained_context(self.info.n_ctx, self.info.n_ctx_train)
        if n_gpu_layers != 0:
            warn_of_unused_gpu(device, self.info.device)

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Output:
        """Continues a string or a list of token ids, or answers a list of chat messages. See `Options`."""
        return self.generate_batch([prompt], **options)[0]

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Iterator[Chunk]:
        """The same a round at a time. Closing or dropping the iterator ends the request."""

        def chunks() -> Iterator[Chunk]:
            request = self.submit(prompt, **options)
            try:
                yield Chunk()  # taken below, so that a bad request fails at once, and `finally` is armed
                while request._events or not request.done:
                    self._wait(lambda: bool(request._events) or request.done)
                    yield from request.poll()
                request.result()
            finally:
                request.cancel()

        iterator = chunks()
        next(iterator)
        return iterator

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Output]:
        """Generates for many prompts, `n_parallel` at a time. Each gets the text that it gets alone."""
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list of prompts, not a string")
        requests: list[Request] = []
        try:
            for prompt in prompts:
                requests.append(self.submit(prompt, **options))
            for request in requests:
                self._wait(partial(getattr, request, "done"))
            return [request.result() for request in requests]
        finally:
            for request in requests:
                request.cancel()

    def submit(self, prompt: Prompt, **options: Unpack[Options]) -> Request:
        """Checks a request and queues it. It joins the running ones as soon as a lane is free."""
        unset = {name: value for name, value in self.defaults.items() if options.get(name) is None}
        native = native_request(options | cast(Options, unset))
        self.tokenizer.encode_into(native, prompt, options.get("tools"), options.get("chat_template_kwargs"))
        request = None
        try:
            with self._lock:
                number = self._idle_engine().submit(native)
                request = self._requests[number] = Request(native, partial(self._cancelled.append, number))
        except BaseException:  # After Ctrl-C, nobody would read it.
            if request:
                request.cancel()
            raise
        return request

    def step(self) -> bool:
        """Reads a piece of the new prompts, and runs a round for the others. Says whether any is left."""
        with self._lock:
            engine = self._idle_engine()
            try:
                self._stepping = True
                # Run and stored in one bytecode, so that Ctrl-C loses nothing.
                self._steps.extend(map(_native.Generator.step, [engine]))
            finally:
                self._stepping = False
            self._deliver()
            return bool(self._requests)

    def encode(
        self,
        prompt: Prompt,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The tokens that the target reads for a prompt. Special-token text in a message stays text."""
        return self.tokenizer.encode(prompt, tools, chat_template_kwargs)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._open(self._tokenizer)

    def tokenize(self, text: str, add_special: bool = False, parse_special: bool = True) -> list[int]:
        return self.tokenizer.tokenize(text, add_special, parse_special)

    def detokenize(self, tokens: Iterable[int], special: bool = True) -> str:
        return self.tokenizer.to_bytes(tokens, special).decode(errors="replace")

    def token_bytes(self, token: int, special: bool = True) -> bytes:
        return self.tokenizer.to_bytes([token], special)

    def close(self) -> None:
        """Cancels all requests, and frees the models."""
        with self._lock:
            for request in self._requests.values():
                request.cancel()
            self._engine = self._tokenizer = self._function = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self, part: T | None) -> T:
        if part is None:
            raise RuntimeError(self._why_closed)
        return part

    def _idle_engine(self) -> _native.Generator:
        engine = self._open(self._engine)
        if self._stepping:
            raise RuntimeError("a draft function cannot generate with its own generator")
        while self._cancelled:
            engine.cancel(self._cancelled[0])
            self._requests.pop(self._cancelled[0], None)
            self._cancelled.popleft()
        return engine

    def _deliver(self) -> None:
        interrupt = None
        while self._steps:
            events = self._steps[0]
            while events:
                if request := self._requests.get(events[-1].request):
                    request._receive(events[-1])
                    if not isinstance(request._error, Exception | None):
                        interrupt = request._error  # it struck in a draft function
                    if request.done:
                        del self._requests[events[-1].request]
                else:  # Ctrl-C struck in `submit`, before the request was noted.
                    self._cancelled.append(events[-1].request)
                events.pop()
            self._steps.popleft()
        if interrupt:
            raise interrupt

    def _wait(self, ready: Callable[[], bool]) -> None:
        """Steps until `ready`, unless another thread's steps bring that about."""
        while not ready():
            # Ctrl-C can strike as `acquire` returns, before its result is known. It can also strike in any
            # Python function, so `suppress` would not do.
            try:
                if self._lock.acquire(timeout=0.005):
                    self.step()
            finally:
                try:  # noqa: SIM105
                    self._lock.release()
                except RuntimeError:  # another thread has it
                    pass

    def _after_fork(self) -> None:
        """In the child: gives the engine up if it is on a GPU, or if another thread was changing it."""
        if self._lock.acquire(blocking=False):
            self._lock.release()
            if self.info.device == "cpu":
                return
            self._why_closed = "a GPU cannot be used after a fork; use multiprocessing's 'spawn' method"
        else:
            self._why_closed = "another thread was using this generator when the process forked"
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._engine))  # Freeing it is no safer than using it.
        self._engine, self._lock = None, threading.RLock()


_generators = weakref.WeakSet[Generator]()


def _after_fork() -> None:
    for generator in _generators:
        generator._after_fork()


os.register_at_fork(after_in_child=_after_fork)


def _info(
    info: _native.GeneratorInfo, target: pathlib.Path, draft: pathlib.Path | None, tokenizer: Tokenizer
) -> GeneratorInfo:
    values: dict[str, Any] = {"target": target, "draft": draft, "draft_sources": tuple(info.draft_sources)}
    values["has_chat_template"] = tokenizer.has_chat_template
    values["override_tensor"] = tuple(info.override_tensor)
    for name in {field.name for field in fields(GeneratorInfo)} - values.keys():
        value = getattr(info, name)
        values[name] = None if value == "" else value
    return GeneratorInfo(**values)
