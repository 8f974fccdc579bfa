"""Answering a conversation: /v1/chat/completions."""

import json
import secrets
from collections.abc import Iterator
from functools import partial

from pydflash.errors import BadValueError
from pydflash.generation import Generator, Options
from pydflash.server.conversation import ChatBody
from pydflash.server.dialect import Dialect
from pydflash.server.errors import refuse
from pydflash.server.grammar import Grammar, literal
from pydflash.server.reply import Json, OpenAIReply
from pydflash.server.settings import Settings
from pydflash.server.splitter import THINK, THINK_END, Splitter, Text
from pydflash.server.tools import CALL, CALL_END, CallFormat, ToolCall
from pydflash.server.worker import Update

_GAP = r"[ \n]{0,2}"


class ChatReply(OpenAIReply):
    _ID = "chatcmpl"
    _WHOLE = "chat.completion"
    _STREAMED = "chat.completion.chunk"

    def __init__(self, generator: Generator, settings: Settings, dialect: Dialect, body: ChatBody) -> None:
        functions = body.callable_functions()
        calls = dialect.calls if functions else None
        if functions and not calls:
            reason = "the model's chat template does not call tools in the Qwen family's way"
            raise refuse("tools", reason, "unsupported_parameter")
        prompt = generator.encode(
            [message.for_template() for message in body.messages],
            [tool.model_dump() for tool in body.tools] if calls else None,
            {**(settings.defaults.get("chat_template_kwargs") or {}), **body.template_variables()},
        )

        ending = generator.detokenize(prompt[-32:]).rstrip()
        thinking, parted = ending.endswith(THINK), body.reasoning_format != "none"
        may_think = parted and dialect.thinks and not ending.endswith(THINK_END)
        options = _constrained(body.options(generator, settings.defaults), body, calls, thinking, may_think)
        super().__init__(generator, settings.model, body, [prompt], options)

        schemas = {function.name: function.parameters for function in functions}
        read_call = partial(calls.read, tools=schemas) if calls else None
        self._splitters = [Splitter(thinking if parted else None, read_call) for _ in self.jobs]

    def opening(self) -> str:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return "".join(self._event([{"index": job, **choice}], {}) for job in range(len(self.jobs)))

    def _choices(self, update: Update) -> Iterator[Json]:
        splitter, delta = self._splitters[update.job], self._delta(update)
        entries = self._logprobs(update)
        logprobs = None if entries is None else {"content": entries, "refusal": None}
        reason = update.new.finish_reason
        ending = {"finish_reason": "tool_calls" if reason == "stop" and splitter.calls else reason}
        if not self._body.stream:
            message = {"role": "assistant", "content": None if splitter.calls else ""} | delta
            yield {"message": message, "logprobs": logprobs, **ending}
            return
        if delta or entries:
            yield {"delta": delta, "logprobs": logprobs, "finish_reason": None}
        if reason:
            yield {"delta": {}, "logprobs": None, **ending}

    def _delta(self, update: Update) -> Json:
        splitter = self._splitters[update.job]
        delta: Json = {}
        for part in splitter.feed(update.new.text, last=update.output is not None):
            if isinstance(part, Text):
                delta[part.field] = delta.get(part.field, "") + part.text
            else:
                index = {"index": splitter.calls - 1} if self._body.stream else {}
                delta.setdefault("tool_calls", []).append(index | _call(part))
        return delta


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _constrained(
    options: Options, body: ChatBody, calls: CallFormat | None, thinking: bool, may_think: bool
) -> Options:
    """The options, with one grammar for all that the request demands. Any reasoning before it is free."""
    gbnf, schema = options.get("grammar"), options.get("json_schema")
    shaped = bool(gbnf) or schema is not None
    strict = (
        body.must_call or not body.parallel_tool_calls or any(tool.function.strict for tool in body.tools)
    )
    needed = (shaped or strict) if calls else shaped and (thinking or may_think)
    if not needed:
        return options

    grammar = Grammar()
    answers = []
    if shaped and not body.must_call:
        answers.append(grammar.embed(gbnf or "") if schema is None else grammar.schema(schema))
    if calls:
        rest = _calls_rule(grammar, body, calls)
        only_calls = shaped or body.must_call
        answers.append(
            f"{literal(CALL)} {rest}" if only_calls else grammar.through(CALL, rest, optional=True)
        )
    root = f"({' | '.join(answers)})"
    if thinking:
        root = f"{grammar.through(THINK_END, _GAP)} {root}"
    elif may_think:
        root = f"({literal(THINK)} {grammar.through(THINK_END, _GAP)})? {root}"
    return {**options, "grammar": grammar.text(root), "json_schema": None}


def _calls_rule(grammar: Grammar, body: ChatBody, calls: CallFormat) -> str:
    """All that follows the first opening tag."""
    rules = []
    for function in body.callable_functions():
        try:
            rules.append(calls.rule(grammar, function.name, function.parameters))
        except BadValueError as error:
            raise refuse("tools", f"the parameters of {function.name}: {error}") from None
    call = grammar.rule(rf'"\n" ({" | ".join(rules)}) "\n" {literal(CALL_END)}')
    many = body.parallel_tool_calls and isinstance(body.tool_choice, str)
    return rf'{call} ("\n" {literal(CALL)} {call})*' if many else call
