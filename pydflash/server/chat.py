"""Answering a conversation: /v1/chat/completions."""

from collections.abc import Iterator

from pydflash.generation.chat.reader import Arguments, Call, Text
from pydflash.server.chat_prompt import ChatPrompt, Templates
from pydflash.server.chat_request import ChatRequest
from pydflash.server.custom_tools import CustomInput
from pydflash.server.reply import Json, OpenAIReply
from pydflash.server.worker import Update


class ChatReply(OpenAIReply):
    _ID = "chatcmpl"
    _WHOLE = "chat.completion"
    _STREAMED = "chat.completion.chunk"

    def __init__(self, templates: Templates, body: ChatRequest) -> None:
        prompt = ChatPrompt(templates, body)
        super().__init__(
            templates.generator, templates.settings.model, body, [prompt.encode()], prompt.options()
        )
        self._readers = [prompt.reader() for _ in self.jobs]
        self._request = body
        self._custom_inputs: dict[tuple[int, int], CustomInput] = {}  # by the job and the call

    def opening(self) -> str:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return "".join(self._event([{"index": job, **choice}], {}) for job in range(len(self.jobs)))

    def _choices(self, update: Update) -> Iterator[Json]:
        delta, entries = self._delta(update), self._logprobs(update)
        logprobs = None if entries is None else {"content": entries, "refusal": None}
        reason = update.new.finish_reason
        called = reason == "stop" and self._readers[update.job].called
        ending = {"finish_reason": "tool_calls" if called else reason}
        if not self._body.stream:
            message = {"role": "assistant", "content": None if "tool_calls" in delta else ""} | delta
            yield {"message": message, "logprobs": logprobs, **ending}
            return
        if delta or entries:
            yield {"delta": delta, "logprobs": logprobs, "finish_reason": None}
        if reason:
            yield {"delta": {}, "logprobs": None, **ending}

    def _delta(self, update: Update) -> Json:
        delta: Json = {}
        calls: dict[int, Json] = {}
        for part in self._readers[update.job].feed(update.new.text, last=update.output is not None):
            match part:
                case Text(field, text):
                    if field == "content" or self._request.include_reasoning:
                        delta[field] = text
                case Call(number, id, name) if self._request.is_custom(name):
                    calls[number] = {"id": id, "type": "custom", "custom": {"name": name, "input": ""}}
                    self._custom_inputs[update.job, number] = CustomInput()
                case Arguments(number, text) if custom := self._custom_inputs.get((update.job, number)):
                    calls.setdefault(number, {"custom": {}})["custom"]["input"] = custom.feed(text)
                case Call(number, id, name):
                    calls[number] = {
                        "id": id,
                        "type": "function",
                        "function": {"name": name, "arguments": ""},
                    }
                case Arguments(number, text):
                    calls.setdefault(number, {"function": {}})["function"]["arguments"] = text
        if calls:
            stream = self._body.stream
            delta["tool_calls"] = [
                {"index": number, **call} if stream else call for number, call in calls.items()
            ]
        return delta
