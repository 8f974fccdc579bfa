"""The results of generation: chunks, outputs and their statistics."""

import codecs
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple, Self, cast

from pydflash import _native
from pydflash.errors import DraftWarning, warn
from pydflash.heads.tree import Tree

FinishReason = Literal["stop", "length"]


class SourceStats(NamedTuple):
    drafted_tokens: int
    accepted_tokens: int


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Of the prompt's tokens, those that were not read again."""
    tokens: int = 0
    rounds: int = 0
    """Passes of the target after the prompt."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    """The time of all rounds, of which the next two are parts."""
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    sources: Mapping[str, SourceStats] = field(default_factory=dict, hash=False)
    """By the names in `GeneratorInfo.draft_sources`. A token that two sources proposed counts for both."""
    encoded_images: int = 0
    """Of the prompt's images, those that no cache had. `prompt_seconds` includes their encoding."""

    @property
    def tokens_per_round(self) -> float:
        """The first token comes from the prompt, so it counts in neither of these."""
        return (self.tokens - 1) / self.rounds if self.rounds else 0.0

    @property
    def tokens_per_second(self) -> float:
        return (self.tokens - 1) / self.decode_seconds if self.rounds else 0.0

    def as_dict(self) -> dict[str, float]:
        """A source's counts get keys like `lookup_accepted_tokens`."""
        values = {name: getattr(self, name) for name in (*_TOTALS, "tokens_per_round", "tokens_per_second")}
        for source, counts in self.sources.items():
            values |= {f"{source}_{name}": count for name, count in counts._asdict().items()}
        return values


_TOTALS = [total.name for total in fields(Stats) if total.name != "sources"]


def total_stats(stats: Sequence[Stats]) -> Stats:
    """The sums of all but `sources`."""
    totals: dict[str, Any] = {name: sum(getattr(own, name) for own in stats) for name in _TOTALS}
    return Stats(**totals)


class PromptProgress(NamedTuple):
    """How many of a prompt's tokens the target has read."""

    total: int
    cached: int
    processed: int
    """With the cached ones. It reaches `total` with the first token of the text."""
    seconds: float


class TokenLogprobs(NamedTuple):
    """Of the target's own distribution, before temperature, penalties and filters."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The most probable tokens, with their log-probabilities."""


@dataclass(frozen=True)
class Output:
    text: str
    tokens: list[int]
    """They end with the end token if one was drawn, or with the one that completed a stop string."""
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[TokenLogprobs] | None
    stop: str | None
    """The stop string that ended the text."""
    seed: int
    prompt_logprobs: list[TokenLogprobs] | None = None
    """If they were asked for. The prompt's first token has none."""


class Chunk(str):
    """The text of one round, with its tokens.

    The text may lag behind them: part of a character, or what may be the start of a stop string, waits
    for a later chunk.
    """

    _event: _native.Event
    prompt_logprobs: list[TokenLogprobs] | None = None
    """In the first chunk, if they were asked for."""

    @classmethod
    def _of(cls, text: str, event: _native.Event) -> Self:
        chunk = cls(text)
        chunk._event = event
        return chunk

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """A copy, as in a stored chat, is its text alone."""
        return str, (self.text,)

    @property
    def text(self) -> str:
        return str(self)

    @property
    def tokens(self) -> list[int]:
        return self._event.tokens

    @property
    def logprobs(self) -> list[TokenLogprobs]:
        found = zip(self.tokens, self._event.logprobs, strict=False)
        return [TokenLogprobs(token, own.logprob, own.top) for token, own in found]

    @property
    def draft(self) -> Tree | None:
        """The draft that this round verified."""
        return Tree(self._event.draft) if len(self._event.draft.tokens) > 1 else None

    @property
    def accepted(self) -> int:
        """How many of the tokens the draft held. A token after those is the target's own."""
        return self._event.accepted

    @property
    def finish_reason(self) -> FinishReason | None:
        """Set in the last chunk."""
        return cast(FinishReason | None, self._event.finish_reason or None)

    @property
    def stats(self) -> Stats:
        """So far."""
        stats = self._event.stats
        sources = {own.name: SourceStats(own.drafted_tokens, own.accepted_tokens) for own in stats.sources}
        return Stats(**{name: getattr(stats, name) for name in _TOTALS}, sources=sources)


class Request:
    """A request that `Generator.submit` has queued, and that `Generator.step` advances."""

    def __init__(self, request: _native.Request, cancel: Callable[[], None]) -> None:
        self.seed = request.seed
        self.done = False
        """Whether nothing more will come of it. What has come may still wait for `poll`."""
        self.progress: PromptProgress | None = None
        """As of the last step. None while the request waits for a slot."""
        self._cancel = cancel
        self._events: deque[_native.Event] = deque()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._texts: list[str] = []
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprobs] | None = None if request.logprobs is None else []
        start = request.prompt_logprobs_start or 1
        self._scored_tokens = None if request.prompt_logprobs is None else request.prompt[start:]
        self._prompt_logprobs: list[TokenLogprobs] | None = None
        self._last: Chunk | None = None
        self._newest: _native.Event | None = None
        self._error: BaseException | None = None

    def poll(self) -> list[Chunk]:
        """The chunks since the last call. A request that failed raises its error, after them."""
        chunks: list[Chunk] = []
        while self._events:
            chunks.append(self._take(self._events.popleft()))
        if self._error and not chunks:
            raise self._error
        return chunks

    def result(self) -> Output:
        """The whole of a request that has finished."""
        while self.poll():
            pass
        if self._last is None or self._last.finish_reason is None:
            raise RuntimeError("the request was cancelled" if self.done else "the request has not finished")
        last, text = self._last, "".join(self._texts)
        return Output(
            text,
            self._tokens,
            self._last.finish_reason,
            last.stats,
            self._logprobs,
            last._event.stop or None,
            self.seed,
            self._prompt_logprobs,
        )

    def cancel(self) -> None:
        """Frees its slot at the next step. Any thread may call it."""
        if not self.done:
            self.done = True
            self._cancel()

    def _receive(self, event: _native.Event) -> None:
        """May be repeated with the same event, after an interrupt."""
        if event.failed and self._error is None:
            try:
                event.raise_any_error()
            except BaseException as error:
                self._error = error
        elif not event.failed and event is not self._newest:
            if self._newest is None:
                total, stats = event.stats.prompt_tokens, event.stats
                self.progress = PromptProgress(total, stats.cached_tokens, total, stats.prompt_seconds)
            self._newest = event
            self._events.append(event)
        if event.failed or event.finish_reason:
            self.done = True

    def _take(self, event: _native.Event) -> Chunk:
        chunk = self._last = Chunk._of(self._decoder.decode(event.text, bool(event.finish_reason)), event)
        self._texts.append(chunk.text)
        self._tokens += event.tokens
        if self._logprobs is not None:
            self._logprobs += chunk.logprobs
        if self._scored_tokens is not None and self._prompt_logprobs is None:
            found = zip(self._scored_tokens, event.prompt_logprobs, strict=True)
            self._prompt_logprobs = [TokenLogprobs(token, own.logprob, own.top) for token, own in found]
            chunk.prompt_logprobs = self._prompt_logprobs
        if event.warning:
            warn(event.warning, DraftWarning)
        return chunk
