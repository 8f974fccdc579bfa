"""Answering a conversation: /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Iterator
from typing import ClassVar

from pydflash.generation import Generator
from pydflash.generation.chat.replies import ChatChunk, ToolCallDelta
from pydflash.server.chat_prompt import conversation
from pydflash.server.chat_request import ChatRequest
from pydflash.server.custom_tools import CustomInput
from pydflash.server.reply import Json, OpenAIReply
from pydflash.server.settings import Settings
from pydflash.server.worker import Update


class ChatReply(OpenAIReply):
    _ID = "chatcmpl"
    _WHOLE = "chat.completion"
    _STREAMED = "chat.completion.chunk"
    _NO_TEXT: ClassVar[Json] = {"delta": {}}

    def __init__(self, generator: Generator, settings: Settings, body: ChatRequest) -> None:
        chat = conversation(generator, settings, body)
        super().__init__(generator, settings.model, body, [chat.encode()], chat.options())
        self._readers = [chat.reader() for _ in self.jobs]
        self._request = body
        self._begun: set[tuple[int, int]] = set()  # Both are keyed by the job and the call.
        self._custom_inputs = defaultdict[tuple[int, int], CustomInput](CustomInput)

    def opening(self) -> str:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return "".join(self._event([{"index": job, **choice}], {}) for job in range(len(self.jobs)))

    def _choices(self, update: Update) -> Iterator[Json]:
        chunk = self._readers[update.job].read(update.new, update.output)
        delta, entries = self._delta(update.job, chunk), self._logprobs(update)
        logprobs = None if entries is None else {"content": entries, "refusal": None}
        ending = {"finish_reason": chunk.reply and chunk.reply.finish_reason}
        if not self._body.stream:
            message = {"role": "assistant", "content": None if "tool_calls" in delta else ""} | delta
            yield {"message": message, "logprobs": logprobs, **ending}
            return
        if delta or entries:
            yield {"delta": delta, "logprobs": logprobs, "finish_reason": None}
        if chunk.reply:
            yield {"delta": {}, "logprobs": None, **ending}

    def _delta(self, job: int, chunk: ChatChunk) -> Json:
        calls = [self._call(job, call) for call in chunk.tool_calls]
        delta = {"reasoning_content": chunk.reasoning, "content": chunk.content, "tool_calls": calls}
        return {name: value for name, value in delta.items() if value}

    def _call(self, job: int, call: ToolCallDelta) -> Json:
        """Only a call's first delta has its id, type and name."""
        key = job, call.number
        if self._request.is_custom(call.name):
            kind, body = "custom", {"input": self._custom_inputs[key].feed(call.arguments)}
        else:
            kind, body = "function", {"arguments": call.arguments}
        index = {"index": call.number} if self._body.stream else {}
        if key in self._begun:
            return {**index, kind: body}
        self._begun.add(key)
        return {**index, "id": call.id, "type": kind, kind: {"name": call.name, **body}}
