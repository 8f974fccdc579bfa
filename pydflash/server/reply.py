"""The parts of a reply that all generating routes share."""

import functools
import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from pydflash._version import __version__
from pydflash.generation import Generator, Options, Output, Stats, TokenLogprobs
from pydflash.generation.results import total_stats
from pydflash.generation.schema import schema_grammar
from pydflash.server import wire
from pydflash.server.errors import ApiError
from pydflash.server.fields import Sampling
from pydflash.server.worker import Delivery, Job, Progress, Update

Json = dict[str, Any]


class Reply(ABC):
    """Turns a request into jobs, and their updates into events or into one answer.

    Both are made of the same parts: a whole answer is the case of one update a job.
    """

    def __init__(
        self, generator: Generator, model: str, body: Sampling, prompts: Sequence[list[int]], options: Options
    ) -> None:
        self._generator, self._model, self._body = generator, model, body
        self.slot = body.id_slot % generator.info.n_parallel if body.id_slot >= 0 else -1
        """The one that the request names. As in llama-server, -1 is any, and larger numbers wrap around."""
        self.taken_slots: dict[int, int] = {}
        """Of the jobs that have ended."""
        self._piece = functools.cache(functools.partial(_piece, generator))
        if (schema := options.get("json_schema")) is not None:  # Here, no slot waits while it compiles.
            options = {**options, "grammar": schema_grammar(schema), "json_schema": None}
        markup = options.get("markup")
        # A grammar lets no other control token be drawn than those that it is shown.
        if markup and not body.skip_special_tokens and not (markup.grammar or options.get("grammar")):
            markup.shown_tokens = generator.tokenizer.special_tokens
        self.jobs = [Job(prompt, _for_choice(options, i)) for prompt in prompts for i in range(body.n)]

    @property
    def delivery(self) -> Delivery:
        if not self._body.stream:
            return "whole"
        return "progress and chunks" if self._body.return_progress else "chunks"

    def opening(self) -> str:
        """The events before the first update."""
        return ""

    def progress(self, progress: Progress) -> str:
        """The event that tells how much of a prompt has been read, if the route has one."""
        return ""

    @abstractmethod
    def events(self, update: Update) -> str: ...

    def closing(self) -> str:
        """The events after the last."""
        return ""

    def failure(self, error: ApiError) -> str:
        """The event that ends a stream early."""
        return wire.event(error.as_dict())

    @abstractmethod
    def whole(self, updates: Sequence[Update]) -> object:
        """The answer, from each job's update in order."""

    def _timings_so_far(self, update: Update) -> Json:
        return {"timings": timings(update.new.stats)} if self._body.timings_per_token else {}

    def _logprobs(self, update: Update) -> list[Json] | None:
        name = "prob" if self._body.post_sampling_probs else "logprob"

        def entry(token: int, logprob: float) -> Json:
            text, data = self._piece(token)
            value = math.exp(logprob) if name == "prob" else logprob
            return {"id": token, "token": text, name: value, "bytes": data}

        if (found := self._token_logprobs(update)) is None:
            return None
        return [
            entry(token, own) | {f"top_{name}s": [entry(*other) for other in top]}
            for token, own, top in found
        ]

    def _token_logprobs(self, update: Update) -> list[TokenLogprobs] | None:
        return None if self.jobs[update.job].options.get("logprobs") is None else update.new.logprobs


class OpenAIReply(Reply):
    """The envelope around OpenAI's choices."""

    _ID: ClassVar[str]
    _WHOLE: ClassVar[str]
    _STREAMED: ClassVar[str]
    _NO_TEXT: ClassVar[Json]
    """A streamed choice that adds nothing."""
    _ENDS_WITH_USAGE: ClassVar[bool] = False
    """Whether a stream's last choice has the usage, when no event of its own is asked for."""

    def __init__(
        self, generator: Generator, model: str, body: Sampling, prompts: Sequence[list[int]], options: Options
    ) -> None:
        super().__init__(generator, model, body, prompts, options)
        self._outputs: dict[int, Output] = {}
        self._head = {
            "id": f"{self._ID}-{secrets.token_hex(12)}",
            "object": self._STREAMED if body.stream else self._WHOLE,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"pydflash-{__version__}",
        }

    @abstractmethod
    def _choices(self, update: Update) -> Iterator[Json]:
        """Without their index. One for a whole answer, and any number for a streamed one."""

    def progress(self, progress: Progress) -> str:
        choice = {"index": progress.job, **self._NO_TEXT, "logprobs": None, "finish_reason": None}
        return self._event([choice], prompt_progress(progress))

    def events(self, update: Update) -> str:
        if update.output:
            self._outputs[update.job] = update.output
        so_far = self._timings_so_far(update)
        figures = {"timings": timings(update.output.stats)} if update.output else {}
        last = len(self._outputs) == len(self.jobs)
        if last and self._ENDS_WITH_USAGE and not self._body.stream_options.include_usage:
            figures["usage"] = self._figures()["usage"]
        return "".join(
            self._event([{"index": update.job, **choice}], figures if choice["finish_reason"] else so_far)
            for choice in self._choices(update)
        )

    def closing(self) -> str:
        usage = self._event([], self._figures()) if self._body.stream_options.include_usage else ""
        return usage + "data: [DONE]\n\n"

    def whole(self, updates: Sequence[Update]) -> Json:
        self._outputs = {job: output for job, _, output in updates if output}
        choices = [{"index": update.job, **choice} for update in updates for choice in self._choices(update)]
        return self._head | {"choices": choices} | self._figures()

    def _event(self, choices: list[Json], figures: Json) -> str:
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        return wire.event(self._head | {"choices": choices} | usage | figures)

    def _figures(self) -> Json:
        """Timings add up all the work. Usage counts a prompt once, however many choices it has."""
        total = total_stats([output.stats for output in self._outputs.values()])
        firsts = total_stats(
            [output.stats for job, output in self._outputs.items() if job % self._body.n == 0]
        )
        usage = {
            "prompt_tokens": firsts.prompt_tokens,
            "completion_tokens": total.tokens,
            "total_tokens": firsts.prompt_tokens + total.tokens,
            "prompt_tokens_details": {"cached_tokens": firsts.cached_tokens},
        }
        return {"usage": usage, "timings": timings(total)}


def timings(stats: Stats) -> Json:
    """llama-server's, and the number of rounds."""
    read = stats.prompt_tokens - stats.cached_tokens
    return {
        "cache_n": stats.cached_tokens,
        **_pace(
            "prompt", read, stats.prompt_seconds, read / stats.prompt_seconds if stats.prompt_seconds else 0
        ),
        **_pace("predicted", stats.tokens, stats.decode_seconds, stats.tokens_per_second),
        "draft_n": stats.drafted_tokens,
        "draft_n_accepted": stats.accepted_tokens,
        "rounds_n": stats.rounds,
    }


def prompt_progress(progress: Progress) -> Json:
    """llama-server's field."""
    total, cached, processed, seconds = progress.prompt
    counts = {"total": total, "cache": cached, "processed": processed}
    return {"prompt_progress": counts | {"time_ms": round(seconds * 1e3)}}


def _piece(generator: Generator, token: int) -> tuple[str, list[int]]:
    data = generator.token_bytes(token, special=False)
    return data.decode(errors="replace"), list(data)


def _pace(name: str, tokens: int, seconds: float, rate: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": seconds * 1e3,
        f"{name}_per_token_ms": 1e3 / rate if rate else 0.0,
        f"{name}_per_second": float(rate),
    }


def _for_choice(options: Options, choice: int) -> Options:
    """One seed would give every choice the same text."""
    options = options.copy()
    if choice and (seed := options.get("seed")) is not None and seed != -1:
        options["seed"] = (seed + choice) % 2**64
    return options
