"""The meaning of a chat's options, for `Generator.chat` and for the server's three chat APIs alike."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, cast

from pydflash.core.arguments import whole_number
from pydflash.errors import BadTypeError, BadValueError, OptionError
from pydflash.generation.chat.calls import ToolError
from pydflash.generation.chat.prompt import ChatPrompt
from pydflash.generation.chat.reader import Reader
from pydflash.generation.chat.replies import ChatReply, ReplyReader
from pydflash.generation.chat.request import ChatInputs, InterruptCheck, allow_signals
from pydflash.generation.chat.tools import Tool, tool_dicts
from pydflash.generation.foreign_names import with_own_names
from pydflash.generation.options import Options, with_defaults
from pydflash.generation.results import Output
from pydflash.generation.schema import Schema, as_schema
from pydflash.generation.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]

REASONING_FORMATS = ("auto", "deepseek", "deepseek-legacy", "none")


class ChatFields(TypedDict, total=False):
    """The options that only a chat has. They are named after the server's fields."""

    tool_choice: Literal["auto", "none", "required"] | Tool | None
    """A tool, as it stands in `tools` or by its name in OpenAI's form, forces one call of it."""
    parallel_tool_calls: bool | None
    """False allows one call. The default is whether the template can write several."""
    enable_thinking: bool | None
    reasoning_effort: str | None
    """The value "none" turns thinking off. Any other goes to the template."""
    reasoning_format: str | None
    """The value "none" leaves the reasoning in the content."""
    include_reasoning: bool | None
    reasoning_budget_tokens: int | None
    reasoning_budget_message: str | None
    """Ends a reasoning that has reached its budget."""
    add_generation_prompt: bool | None
    continue_final_message: bool | Literal["content", "reasoning_content"] | None
    """Whether the reply goes on from a last message of the assistant's, as it does by default."""
    echo: bool | None
    """Whether the reply repeats the text of the message that it continues."""


class ChatOptions(Options, ChatFields, total=False):
    """The keywords of `chat`, `stream_chat`, `achat` and `astream_chat`. None gives an option its default."""

    response_format: Schema | None
    """A pydantic model, a JSON schema, or OpenAI's object of this name. See `ChatReply.parsed`."""


class Conversation:
    """A rendered chat. Generate from `encode()` with `options()`, and give the text to a `reader()`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Messages,
        given: ChatOptions,
        defaults: Options,
        check: InterruptCheck = allow_signals,
    ) -> None:
        """The variables in the `defaults` count where the request does not set them."""
        values = with_own_names(given, ChatOptions.__optional_keys__)
        fields = {name: values.pop(name, None) for name in ChatFields.__optional_keys__}
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self._tokenizer = tokenizer
        self._options = with_defaults(cast(Options, values), defaults)
        self._schema = self._options.get("json_schema")
        self._options |= {"json_schema": as_schema(self._schema), "tools": None, "chat_template_kwargs": None}

        tools = tool_dicts(values.get("tools"))
        choice = self._fields.get("tool_choice", "auto")
        names = _callable_names(tools, choice)
        variables = self._variables(
            defaults, values.get("chat_template_kwargs") or {}, with_tools=bool(names)
        )
        messages = _plain_messages(messages)
        inputs = ChatInputs(
            messages,
            () if choice == "none" else tools,
            variables,
            self._fields.get("add_generation_prompt", True),
            self._continuation(messages[-1]),
            names,
            must_call=choice not in ("none", "auto"),
            parallel_calls=self._fields.get("parallel_tool_calls") if isinstance(choice, str) else False,
            extract_reasoning=self._extracts_reasoning(),
        )
        self._prompt = ChatPrompt(tokenizer, inputs, check)

    @property
    def text(self) -> str:
        return self._prompt.text

    def encode(self) -> list[int]:
        return self._prompt.encode()

    def options(self) -> Options:
        """The request's, with the grammar and the stop strings that the model's format adds."""
        budget = whole_number(
            self._fields.get("reasoning_budget_tokens", -1), "reasoning_budget_tokens", low=-1
        )
        if self._options.get("grammar") and self._schema is not None:
            raise BadValueError("give grammar or json_schema, not both")
        try:
            return self._prompt.options(
                self._options, budget, self._fields.get("reasoning_budget_message", "")
            )
        except ToolError as error:
            raise OptionError("tools", str(error)) from None

    def part_reader(self) -> Reader:
        """Gives a reply's parts in the order in which the model wrote them."""
        return self._prompt.reader(self._fields.get("echo", False))

    def reader(self) -> ReplyReader:
        return ReplyReader(self.part_reader(), self._schema, self._fields.get("include_reasoning", True))

    def reply(self, output: Output) -> ChatReply:
        reply = self.reader().read(output, output).reply
        assert reply
        return reply

    def _extracts_reasoning(self) -> bool:
        if (name := self._fields.get("reasoning_format", "auto")) not in REASONING_FORMATS:
            raise OptionError("reasoning_format", f"expected one of {', '.join(REASONING_FORMATS)}")
        return bool(name != "none")

    def _variables(self, defaults: Options, given: Mapping[str, Any], with_tools: bool) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            raise BadTypeError(f"chat_template_kwargs must be a dict, not {type(given).__name__}")
        if taken := given.keys() & {"messages", "tools", "self"}:
            raise OptionError("chat_template_kwargs", f"it cannot set {min(taken)}")
        variables = dict(defaults.get("chat_template_kwargs") or {})
        if "enable_thinking" in self._fields:
            variables["enable_thinking"] = self._fields["enable_thinking"]
        if (effort := self._fields.get("reasoning_effort")) == "none":
            variables["enable_thinking"] = False
        elif effort:
            variables["reasoning_effort"] = effort
        variables |= given

        if effort == "none":  # Some templates know this level, and others reject it.
            variables.pop("reasoning_effort", None)
            if "none" in self._tokenizer.capabilities(with_tools)["reasoning_effort_levels"]:
                variables["reasoning_effort"] = "none"
        # llama-server shows the schema of the answer to DeepSeek V4, and to no other model.
        schema = self._options["json_schema"]
        if schema and "｜DSML｜" in self._tokenizer.template_source(with_tools):  # noqa: RUF001
            variables["response_format"] = json.loads(schema) if isinstance(schema, str) else schema
        return variables

    def _continuation(self, last: Any) -> bool | str | None:
        continuation = self._fields.get("continue_final_message")
        can_go_on = (
            isinstance(last, Mapping) and last.get("role") == "assistant" and not last.get("tool_calls")
        )
        if continuation and not can_go_on:
            raise OptionError(
                "continue_final_message", "the last message must be the assistant's, with no calls"
            )
        return continuation


def _plain_messages(messages: object) -> list[Any]:
    """The messages of the openai package are pydantic models, which become dicts here."""
    if not isinstance(messages, list | tuple):
        example = '[{"role": "user", "content": "Hello"}]'
        raise BadTypeError(f"messages must be a list such as {example}, not {type(messages).__name__}")
    if not messages:
        raise OptionError("messages", "there must be at least one")
    return [one.model_dump(exclude_none=True) if hasattr(one, "model_dump") else one for one in messages]


def _callable_names(tools: Sequence[Mapping[str, Any]], choice: str | Tool) -> set[str]:
    """The tools that the reply may call."""
    names = {name for name in map(_tool_name, tools) if name is not None and choice != "none"}
    if choice not in ("none", "auto", "required"):
        if isinstance(choice, str) or (named := _tool_name(tool_dicts([choice])[0])) is None:
            raise OptionError("tool_choice", "expected none, auto, required or a function")
        names &= {named}
    if choice not in ("none", "auto") and not names:
        raise OptionError("tool_choice", "it asks for a function that tools does not have")
    return names


def _tool_name(tool: object) -> str | None:
    """None for a malformed tool, which the renderer refuses with its place in the list."""
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None
