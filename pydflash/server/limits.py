"""Refusing a request that the context or the server's memory cannot hold."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pydflash.generation import Generator, GeneratorInfo
from pydflash.server.errors import ApiError, refuse
from pydflash.server.worker import Job

MAX_LOGPROBS = 1 << 20  # of a request: its replies x their tokens x (1 + the alternatives)
_MAX_BIASES = 1 << 20  # of a request, since each reply keeps its own copy


class PromptTooLongError(ApiError):
    """Agents know this error by its words, and then compact their history. So the words are each API's."""

    def __init__(self, tokens: int, info: GeneratorInfo) -> None:
        n_ctx, advice = info.n_ctx, ", try increasing it" if tokens < info.n_ctx_train else ""
        message = f"request ({tokens} tokens) exceeds the available context size ({n_ctx} tokens){advice}"
        super().__init__(400, message, code="context_length_exceeded")
        self._tokens, self._n_ctx = tokens, n_ctx

    def as_dict(self) -> dict[str, Any]:
        sizes = {"n_prompt_tokens": self._tokens, "n_ctx": self._n_ctx}
        return {"error": super().as_dict()["error"] | {"type": "exceed_context_size_error", **sizes}}

    def as_anthropic_dict(self) -> dict[str, Any]:
        message = f"prompt is too long: {self._tokens} tokens > {self._n_ctx - 1} maximum"
        error = self.as_dict()["error"] | {"type": "invalid_request_error", "message": message}
        return {"type": "error", "error": error}


class Limits:
    def __init__(self, generator: Generator) -> None:
        self._generator, self._n_ctx = generator, generator.info.n_ctx

    def check_characters(self, characters: int) -> None:
        """Refuses, without tokenizing it, a prompt that even the longest tokens could not fit."""
        if characters > self._n_ctx and characters > self._n_ctx * self._longest_token:
            fewest_tokens = -(-characters // self._longest_token)
            raise PromptTooLongError(fewest_tokens, self._generator.info)

    def bounded(self, jobs: Sequence[Job]) -> list[Job]:
        """A request's jobs, if they fit. They differ only in their prompts and seeds."""
        lengths, options = [len(job.prompt) for job in jobs], jobs[0].options
        if max(lengths) >= self._n_ctx:
            raise PromptTooLongError(max(lengths), self._generator.info)
        if len(options.get("logit_bias") or ()) * len(jobs) > _MAX_BIASES:
            raise refuse("logit_bias", f"its tokens times the number of replies may be at most {_MAX_BIASES}")
        if (alternatives := options.get("logprobs")) is None:
            return list(jobs)

        tokens_left = MAX_LOGPROBS // (1 + max(0, alternatives))
        if options.get("prompt_logprobs") is not None:
            if sum(lengths) > tokens_left:
                raise refuse(
                    "echo",
                    f"a request gets at most {MAX_LOGPROBS} log-probabilities, so with {alternatives} "
                    f"alternatives its prompts may have {tokens_left} tokens in all, not {sum(lengths)}",
                )
            tokens_left -= sum(lengths)
        most_tokens = tokens_left // len(jobs)
        asked = options.get("max_tokens")
        if asked is None or asked == -1:
            # Most replies end long before the limit, so a request that names no length is not refused.
            return [job._replace(options=job.options | {"max_tokens": most_tokens or 1}) for job in jobs]
        possible = asked if options.get("context_shift") else min(asked, self._n_ctx - min(lengths))
        if possible > most_tokens:
            raise refuse(
                "max_tokens",
                f"a request gets at most {MAX_LOGPROBS} log-probabilities, so with "
                f"{alternatives} alternatives and {len(jobs)} replies it may be at most {most_tokens}",
            )
        return list(jobs)

    @cached_property
    def _longest_token(self) -> int:
        generator = self._generator
        return max(len(generator.token_bytes(token)) for token in range(generator.info.vocab_size))
