"""A chat request in the model's own format: its prompt, and how the reply is held to the format and read."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from pydflash.errors import BadValueError
from pydflash.formats.header import read_header
from pydflash.generation import Generator, Options
from pydflash.generation.tokenizer import Rendered
from pydflash.server import chat_grammar, generic_tools, qwen
from pydflash.server.chat_format import ChatFormat, Inputs, Json, Turn
from pydflash.server.conversation import ChatBody
from pydflash.server.errors import refuse
from pydflash.server.grammar import Grammar
from pydflash.server.reader import Reader
from pydflash.server.settings import Settings


class Templates:
    """A model's chat formats. They are analysed at the first chat, which is refused if that fails."""

    def __init__(self, generator: Generator, settings: Settings) -> None:
        self.generator, self.settings = generator, settings
        self._tool_template = read_header(generator.info.target).keys.get("tokenizer.chat_template.tool_use")

    @cached_property
    def usual(self) -> ChatFormat:
        return self._format(self.generator.tokenizer.required_chat_template())

    @cached_property
    def for_tools(self) -> ChatFormat:
        source, replaced = self._tool_template, self.generator.tokenizer.has_another_template
        return self._format(source) if isinstance(source, str) and source and not replaced else self.usual

    def _format(self, source: str) -> ChatFormat:
        return ChatFormat(source, *self.generator.tokenizer.bos_and_eos)


class ChatPrompt:
    def __init__(self, templates: Templates, body: ChatBody) -> None:
        self._generator, self._settings, self._body = templates.generator, templates.settings, body
        self._functions = body.callable_functions()
        self._format = templates.for_tools if self._functions else templates.usual
        self._guard = self._generator.tokenizer.special_text.guard()
        self._tools = (
            self._guard.hide([tool.model_dump() for tool in body.tools], "tools") if self._functions else []
        )
        self._generic = bool(self._functions) and not self._format.parses_calls
        self._inputs = self._make_inputs()
        self._turn = self._apply()
        self.segments = self._guard.segments(self._turn.prompt)

    def encode(self) -> list[int]:
        return self._generator.encode(Rendered(self.segments))

    def options(self) -> Options:
        """The request's, with what the format adds."""
        body, turn = self._body, self._turn
        options = body.options(self._generator, self._settings)
        markup = turn.markup(self._generator, *body.budget(self._settings))
        markup.lead_in = self._guard.restore(turn.generation_prompt)[0]
        if turn.stops:
            options["stop"] = [*(options.get("stop") or ()), *turn.stops]
        shaped = bool(options.get("grammar")) or options.get("json_schema") is not None
        if self._functions or (shaped and (self._inputs.continue_final_message or not self._format.is_bare)):
            markup.grammar = self._guard.restore(self._grammar(options))[0]
            options |= {"grammar": None, "json_schema": None}
        return {**options, "markup": markup}

    def reader(self) -> Reader:
        echo = self._body.echo and bool(self._inputs.continue_final_message)
        return Reader(self._parse, may_call=bool(self._functions), echo=echo)

    def _parse(self, reply: str, partial: bool) -> Json | None:
        if not self._functions:
            return _read(self._turn, reply, partial)
        if self._generic:
            message = _read(self._turn, reply, partial)
            calls = message and _read_calls(self._generic_turn, message["content"], partial)
            return message and message | (calls or {})
        text = reply
        if qwen.is_its_template(self._format.source):
            text = qwen.mended(reply, partial, self._functions, self._turn.generation_prompt)
        return _read_calls(self._turn, text, partial) or _read(self._toolless_turn, reply, partial)

    def _make_inputs(self) -> Inputs:
        body, format, hide = self._body, self._format, self._guard.hide
        as_text = format.parses_calls and not format.capabilities["supports_object_arguments"]
        messages: Sequence[Json] = [
            self._guard.hide_message(message.for_template(as_text), f"message {index}")
            for index, message in enumerate(body.messages)
        ]
        if any(message.tool_calls for message in body.messages) or self._functions:
            messages = messages if format.parses_calls else generic_tools.with_calls_as_text(messages)
        listed = self._generic or (bool(self._functions) and not format.shows_tools)
        if listed:
            messages = generic_tools.with_tools_listed(messages, self._tools, teach=self._generic)

        variables = {
            "preserve_reasoning": True,
            **(self._settings.defaults.get("chat_template_kwargs") or {}),
            **body.template_variables(),
        }
        thinking = variables.get("enable_thinking")
        if body.reasoning_effort == "none" and "none" in format.capabilities["reasoning_effort_levels"]:
            variables["reasoning_effort"] = "none"
        parallel = self._generic or format.capabilities["supports_parallel_tool_calls"]
        continuation = body.continuation(self._settings.prefill_assistant)
        return Inputs(
            messages,
            [] if self._generic else self._tools,
            "required" if body.must_call and not self._generic else "auto",
            parallel if body.parallel_tool_calls is None else body.parallel_tool_calls,
            not continuation
            and variables.pop("add_generation_prompt", body.add_generation_prompt) is not False,
            continuation,
            "none" if (body.reasoning_format or self._settings.reasoning_format) == "none" else "deepseek",
            self._generator.tokenizer.thinks if thinking is None else bool(thinking),
            hide(variables, "chat_template_kwargs"),
        )

    def _apply(self, inputs: Inputs | None = None) -> Turn:
        try:
            return self._format.apply(inputs or self._inputs)
        except BadValueError as error:
            reason = self._guard.restore(str(error))[0].strip().splitlines()[-1]
            raise refuse(
                "messages", f"the model's chat template rejects this conversation: {reason}"
            ) from None

    def _variant(self, inputs: Inputs) -> Turn:
        return self._turn if inputs == self._inputs else self._apply(inputs)

    @cached_property
    def _toolless_turn(self) -> Turn:
        return self._variant(replace(self._inputs, tools=[], tool_choice="auto"))

    @cached_property
    def _generic_turn(self) -> Turn:
        return generic_tools.call_format().apply(Inputs([{"role": "user", "content": ""}], self._tools))

    def _grammar(self, options: Options) -> str:
        """One grammar for all that the request demands. Any reasoning before that is free."""
        body, grammar = self._body, Grammar()
        schema, gbnf = options.get("json_schema"), options.get("grammar")
        answer = None
        if not body.must_call and (gbnf or schema is not None):
            answer = grammar.embed(gbnf or "") if schema is None else grammar.schema(schema)

        # Only a parser that looks for reasoning has a place for it in its grammar.
        inputs = replace(self._inputs, reasoning_format="deepseek")
        ways = []
        if self._functions:
            names = {function.name for function in self._functions}
            calling = replace(
                inputs,
                tools=[
                    hidden
                    for hidden, tool in zip(self._tools, body.tools, strict=True)
                    if tool.function.name in names
                ],
                tool_choice="required" if body.must_call or answer else "auto",
                parallel_tool_calls=inputs.parallel_tool_calls and isinstance(body.tool_choice, str),
            )
            exact = [function.strict or body.must_call for function in self._functions]
            forced = calling.tool_choice == "required"
            calls = chat_grammar.Calls(grammar, self._functions, exact, forced, calling.parallel_tool_calls)
            if self._generic:
                content = calls.generic_rule(calling)
                answer = grammar.rule(f"{answer} | {content}") if answer else content
            else:
                ways.append(calls.rule(self._variant(calling), self._format))
        if answer:
            toolless = self._variant(replace(inputs, tools=[], tool_choice="auto"))
            ways.append(chat_grammar.with_content(grammar, toolless, answer))
        return grammar.text(" | ".join(ways))


def _read(turn: Turn, reply: str, partial: bool) -> Json | None:
    """Text that the parser leaves unread is content, unless it is a stray end of the reasoning."""
    if (
        (message := turn.parse(reply, partial))
        and not partial
        and message["rest"].strip() not in ("", *turn.reasoning_ends)
    ):
        message["content"] += message["rest"]
    return message


def _read_calls(turn: Turn, reply: str, partial: bool) -> Json | None:
    """None also where what began like a call is none."""
    message = _read(turn, reply, partial)
    return message if message and ("tool_calls" in message or not message["rest"].strip()) else None
