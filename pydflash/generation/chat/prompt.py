"""A chat request in the model's own format: its prompt, and how the reply is held to the format and read."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from pydflash import _native
from pydflash.generation.chat import qwen
from pydflash.generation.chat.calls import Calls, with_content
from pydflash.generation.chat.gbnf import Grammar, matches
from pydflash.generation.chat.reader import Parser, Reader
from pydflash.generation.chat.reasoning import ReasoningParser
from pydflash.generation.chat.request import ChatInputs, Function, InterruptCheck, Json, allow_signals
from pydflash.generation.chat.turn import Turn, generic_turn
from pydflash.generation.images.prompt import ChatImages
from pydflash.generation.options import Options
from pydflash.generation.tokenizer import Tokenizer

_PROBE = "probe_mark"


class ChatPrompt:
    """Generate from `encode()` with `options()`, and give the text to a `reader()` as it comes."""

    def __init__(
        self, tokenizer: Tokenizer, request: ChatInputs, check: InterruptCheck = allow_signals
    ) -> None:
        self._tokenizer, self._request, self._check = tokenizer, request, check
        self._images = ChatImages(request.messages)
        self._rendered = replace(request, messages=self._images.messages).render(tokenizer.renderer, check)
        names, functions = request.callable_names, list(map(Function.of, request.tools))
        self._places = [place for place, one in enumerate(functions) if names is None or one.name in names]
        self._functions = [functions[place] for place in self._places]
        self._is_qwen = qwen.is_its_template(tokenizer.template_source(with_tools=bool(functions)))
        self._turns: dict[object, Turn] = {}

    @property
    def text(self) -> str:
        return self._images.shown(self._rendered.text()).decode(errors="replace")

    def encode(self) -> list[int]:
        return self._tokenizer.encode_rendered(self._rendered, self._images, self._check)

    def markup(self, reasoning_budget: int = -1, budget_message: str = "") -> _native.Markup:
        """The reply's tags. A reasoning of `reasoning_budget` tokens is ended with `budget_message`."""
        turn = self._turn
        tags = turn.preserved_tokens, turn.reasoning_start, turn.reasoning_ends
        markup = self._tokenizer.markup(*tags, reasoning_budget, budget_message)
        markup.lead_in = turn.generation_prompt
        return markup

    def options(self, given: Options, reasoning_budget: int = -1, budget_message: str = "") -> Options:
        """The given options, with what the format adds. Their grammar or schema holds for the content."""
        options, markup = given.copy(), self.markup(reasoning_budget, budget_message)
        if self._turn.stops:
            stop = options.get("stop") or ()
            options["stop"] = [*([stop] if isinstance(stop, str) else stop), *self._turn.stops]
        shaped = bool(options.get("grammar")) or options.get("json_schema") is not None
        if self._functions or (shaped and not self._is_bare()):
            markup.grammar = self._grammar(options)
            options |= {"grammar": None, "json_schema": None}
        return {**options, "markup": markup}

    def reader(self, echo: bool = False) -> Reader:
        """With `echo`, it first gives the text of a message that is continued."""
        parse: Parser = self._parse
        if self._turn.call_tags and self._turn.reasoning_start and self._turn.reasoning_ends:
            parse = ReasoningParser(self._turn, parse, self._follows_rules_for_calls)
        return Reader(parse, may_call=bool(self._functions), echo=echo and self._rendered.continues)

    @cached_property
    def _turn(self) -> Turn:
        request = self._request
        return self._shaped(None, request.must_call, request.parallel_calls, request.extract_reasoning)

    def _shaped(
        self, tools: Sequence[int] | None, must_call: bool, parallel: bool | None, extract_reasoning: bool
    ) -> Turn:
        """The turn as it would be with only some of the tools, given by their places."""
        tools = None if tools is None or len(tools) == len(self._request.tools) else tuple(tools)
        if (key := (tools, must_call, parallel, extract_reasoning)) not in self._turns:
            self._turns[key] = Turn(self._rendered.turn(_native.ReplyShape(*key), self._check))
        return self._turns[key]

    def _toolless(self, extract_reasoning: bool) -> Turn:
        return self._shaped([], False, self._request.parallel_calls, extract_reasoning)

    def _is_bare(self) -> bool:
        """Whether a reply without calls is its content alone."""
        turn = self._toolless(True)
        parsed = not (self._rendered.continues or turn.reasoning_ends) and turn.parse(_PROBE, False)
        return bool(parsed and parsed["content"] == _PROBE)

    @cached_property
    def _generic_turn(self) -> Turn:
        return generic_turn(self._request.tools)

    def _parse(self, reply: str, partial: bool) -> Json | None:
        if not self._functions:
            return _read(self._turn, reply, partial)
        if self._rendered.has_generic_calls:
            message = _read(self._turn, reply, partial)
            calls = message and _read_calls(self._generic_turn, message["content"], partial)
            return message and message | (calls or {})
        return _read_calls(self._turn, self._mended(reply, partial), partial) or _read(
            self._toolless(self._request.extract_reasoning), reply, partial
        )

    def _mended(self, reply: str, partial: bool) -> str:
        if not self._is_qwen:
            return reply
        return qwen.mended(reply, partial, self._functions, self._turn.generation_prompt)

    def _follows_rules_for_calls(self, reply: str) -> bool:
        """No grammar holds in the reasoning, so a call there is checked against the request's promises."""
        if self._rendered.parallel_calls and not any(self._exact):
            return True
        grammar = Grammar()
        gbnf = grammar.text(self._calls_rule(grammar, forced=False))
        return matches(gbnf, self._turn.generation_prompt + self._mended(reply, False).rstrip())

    @property
    def _exact(self) -> list[bool]:
        return [function.strict or self._request.must_call for function in self._functions]

    def _grammar(self, options: Options) -> str:
        """One grammar for all that the request demands. Any reasoning before that is free."""
        grammar, schema, gbnf = Grammar(), options.get("json_schema"), options.get("grammar")
        answer = None
        if not self._request.must_call and (gbnf or schema is not None):
            answer = grammar.embed(gbnf or "") if schema is None else grammar.schema(schema)

        ways = []
        if self._functions:
            calls = self._calls_rule(grammar, forced=self._request.must_call or answer is not None)
            if self._rendered.has_generic_calls:
                answer = grammar.rule(f"{answer} | {calls}") if answer else calls
            else:
                ways.append(calls)
        if answer:  # Only a parser that extracts the reasoning has a place for it in its grammar.
            ways.append(with_content(grammar, self._toolless(True), answer))
        return grammar.text(" | ".join(ways))

    def _calls_rule(self, grammar: Grammar, forced: bool) -> str:
        parallel = self._rendered.parallel_calls
        calls = Calls(grammar, self._functions, self._exact, forced, parallel)
        if self._rendered.has_generic_calls:
            tools = [self._request.tools[place] for place in self._places]
            return calls.generic_rule(generic_turn(tools, forced, parallel))
        return calls.rule(
            self._shaped(self._places, forced, self._request.parallel_calls, True), self._is_qwen
        )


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
