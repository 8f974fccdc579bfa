"""Continuing a prompt: OpenAI's /v1/completions and llama-server's /completion."""

import codecs
import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, cast

from pydantic import Field

from pydflash import _native
from pydflash.generation import Generator, Output, Stats, TokenLogprobs
from pydflash.server import wire
from pydflash.server.errors import refuse
from pydflash.server.fields import expecting
from pydflash.server.params import params
from pydflash.server.raw_markup import MarkupFields
from pydflash.server.reply import Json, OpenAIReply, Reply, prompt_progress, timings
from pydflash.server.settings import Settings
from pydflash.server.worker import Progress, Update

Parts = list[str | int]

_LONG_SETTING = 1024


class PromptBody(MarkupFields):
    prompt: Annotated[str | list[str | int | Parts], expecting("a string, token ids, or a list of prompts")]

    def prompts(self) -> list[Parts]:
        """A list with an id in it is one prompt, whose other parts may be text. Any other is many."""
        if isinstance(self.prompt, str):
            return [[self.prompt]]
        parts = [part for part in self.prompt if not isinstance(part, list)]
        if self.prompt and not any(isinstance(part, int) for part in parts):
            return [prompt if isinstance(prompt, list) else [prompt] for prompt in self.prompt]
        if len(parts) < len(self.prompt):
            raise refuse("prompt", "a list cannot hold both token ids and lists")
        return [parts]

    def prompt_length(self) -> int:
        return max(
            sum(len(part) if isinstance(part, str) else 1 for part in prompt) for prompt in self.prompts()
        )

    def encode(self, generator: Generator) -> list[list[int]]:
        def tokens(place: int, part: str | int) -> list[int]:
            if isinstance(part, int):
                return [part]
            return generator.encode(part) if place == 0 else generator.tokenize(part)

        return [[token for part in enumerate(prompt) for token in tokens(*part)] for prompt in self.prompts()]


class CompletionBody(PromptBody):
    echo: bool = False
    logprobs: Annotated[int | bool | None, expecting("an integer")] = None

    def alternatives(self, default: int | None) -> int | None:
        if self.logprobs is None:
            return super().alternatives(default)
        return None if self.logprobs is False else int(self.logprobs)


class CompletionReply(OpenAIReply):
    _ID = "cmpl"
    _WHOLE = _STREAMED = "text_completion"
    _NO_TEXT: ClassVar[Json] = {"text": ""}
    _ENDS_WITH_USAGE = True

    def __init__(self, generator: Generator, settings: Settings, body: CompletionBody) -> None:
        options = body.options(generator, settings)
        if body.echo:
            options["prompt_logprobs"] = options.get("logprobs")
        super().__init__(generator, settings.model, body, body.encode(generator), options)
        texts = [_text(generator, prompt) for prompt in body.prompts()]
        self._offsets = [_Offset(len(text)) for text in texts for _ in range(body.n)]
        self._echoes = {job: texts[job // body.n] for job in range(len(self.jobs)) if body.echo}
        self._bytes = functools.cache(generator.token_bytes)

    def _choices(self, update: Update) -> Iterator[Json]:
        echo = self._echoes.pop(update.job, "")
        text, logprobs = echo + update.new.text, self._legacy_logprobs(update)
        if logprobs and update.new.prompt_logprobs is not None:
            for name, values in self._echoed_logprobs(update.job, update.new.prompt_logprobs, echo).items():
                logprobs[name] = values + logprobs[name]
        if text or logprobs or update.output:
            yield {"text": text, "logprobs": logprobs, "finish_reason": update.new.finish_reason}

    def _legacy_logprobs(self, update: Update) -> Json | None:
        if (found := self._token_logprobs(update)) is None:
            return None
        pieces = [self._bytes(entry.token, False) for entry in found]
        return {
            "tokens": list(map(_name, pieces)),
            "token_logprobs": [entry.logprob for entry in found],
            "top_logprobs": [self._top(entry, special=False) for entry in found],
            "text_offset": list(map(self._offsets[update.job].pass_over, pieces)),
            "content": self._logprobs(update),  # llama-server's form
        }

    def _echoed_logprobs(self, job: int, found: Sequence[TokenLogprobs], echo: str) -> Json:
        """The prompt's. Its first token has none, and its control tokens show, as they do in its text."""
        pieces = [self._bytes(token, True) for token in self.jobs[job].prompt]
        # The tokenizer may have put BOS or a space before the text, so places are counted from its end.
        offset = _Offset(len(echo) - len(b"".join(pieces).decode(errors="replace")))
        return {
            "tokens": list(map(_name, pieces)),
            "token_logprobs": [None, *(entry.logprob for entry in found)],
            "top_logprobs": [None, *(self._top(entry, special=True) for entry in found)],
            "text_offset": [max(0, offset.pass_over(piece)) for piece in pieces],
        }

    def _top(self, entry: TokenLogprobs, special: bool) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in [*entry.top, (entry.token, entry.logprob)]:
            top.setdefault(_name(self._bytes(token, special)), logprob)
        return top


class LlamaBody(PromptBody):
    return_tokens: bool = False
    response_fields: Annotated[list[str], Field(max_length=256)] | None = None

    @classmethod
    def _known(cls, data: Json) -> Json:
        if logprobs := data.pop("logprobs", 0):
            data.setdefault("n_probs", 1 if logprobs is True else logprobs)
        return super()._known(data)


class LlamaReply(Reply):
    def __init__(self, generator: Generator, settings: Settings, body: LlamaBody) -> None:
        options = body.options(generator, settings)
        super().__init__(generator, settings.model, body, body.encode(generator), options)
        self._wanted = body.response_fields
        self._with_tokens = body.return_tokens or body.stream
        biases = (options.get("logit_bias") or {}).items()
        self._settings = params(options, generator.info, settings) | {
            **body.model_dump(include={"stream", "timings_per_token", "grammar_lazy", "grammar_triggers"}),
            "n_ctx": generator.info.n_ctx,
            "logit_bias": [{"token": id, "bias": bias if bias > -math.inf else None} for id, bias in biases],
            "preserved_tokens": cast(_native.Markup, options["markup"]).shown_tokens,
        }
        self._short_settings = {
            name: value for name, value in self._settings.items() if len(repr(value)) <= _LONG_SETTING
        }

    def progress(self, progress: Progress) -> str:
        part = {"index": progress.job, "content": "", "tokens": [], "stop": False}
        return wire.event(
            part | self._counts(progress.job, Stats(progress.prompt.total)) | prompt_progress(progress)
        )

    def events(self, update: Update) -> str:
        """As llama-server's, the event that stops a stream holds no text."""
        events = wire.event(self._part(update) | self._timings_so_far(update))
        if update.output:
            events += wire.event(
                self._select({"content": "", "tokens": []} | self._ending(update.job, update.output))
            )
        return events

    def whole(self, updates: Sequence[Update]) -> Json | list[Json]:
        answers = [self._select(self._part(u) | self._ending(u.job, u.output)) for u in updates if u.output]
        return answers[0] if len(answers) == 1 else answers

    def _select(self, answer: Json) -> Json:
        """The fields that were asked for, of which a/b is the field b of a."""
        selected = {}
        for path in self._wanted or ():
            with contextlib.suppress(KeyError, TypeError):
                selected[path] = functools.reduce(operator.getitem, path.split("/"), answer)
        return selected if self._wanted else answer

    def _part(self, update: Update) -> Json:
        tokens = update.new.tokens if self._with_tokens else []
        part = {"index": update.job, "content": update.new.text, "tokens": tokens, "stop": False}
        part |= self._counts(update.job, update.new.stats)
        logprobs = self._logprobs(update)
        return part if logprobs is None else part | {"completion_probabilities": logprobs}

    def _ending(self, job: int, output: Output) -> Json:
        prompt = self.jobs[job].prompt
        stats, limited, n_ctx = output.stats, output.finish_reason == "length", self._generator.info.n_ctx
        return {
            "index": job,
            "stop": True,
            "has_new_line": "\n" in output.text,
            "stop_type": "limit" if limited else "word" if output.stop else "eos",
            "stopping_word": output.stop or "",
            "truncated": stats.prompt_tokens + stats.tokens >= n_ctx + (not limited),
            "model": self._model,
            "prompt": self._generator.detokenize(prompt),
            # A long grammar or list comes back once, not with every choice.
            "generation_settings": (self._short_settings if job else self._settings) | {"seed": output.seed},
            **self._counts(job, stats),
            "tokens_cached": stats.cached_tokens,
            "timings": timings(stats),
        }

    def _counts(self, job: int, stats: Stats) -> Json:
        return {
            "id_slot": self.taken_slots.get(job, self.slot),
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_predicted": stats.tokens,
        }


class _Offset:
    """Counts characters across tokens that may hold parts of them."""

    def __init__(self, start: int) -> None:
        self._next = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def pass_over(self, piece: bytes) -> int:
        start = self._next
        self._next += len(self._decoder.decode(piece))
        return start


def _text(generator: Generator, prompt: Parts) -> str:
    pieces = (part.encode() if isinstance(part, str) else generator.token_bytes(part) for part in prompt)
    return b"".join(pieces).decode(errors="replace")


def _name(piece: bytes) -> str:
    """OpenAI's spelling of a token that is not whole characters, which keeps such tokens apart as keys."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
