"""The fields of a chat request."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from pydflash.server.errors import refuse
from pydflash.server.fields import Fields, Sampling, expecting
from pydflash.server.settings import Settings


class PastFunction(Fields):
    name: str
    arguments: Annotated[str | dict[str, Any], expecting("a string or an object")] = ""


class PastCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: PastFunction


class Message(Fields):
    """Of its other fields, name, tool_call_id and reasoning_content go to the template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | list[dict[str, Any]] | None, expecting("a string or a list of parts")] = None
    tool_calls: list[PastCall] = Field(default_factory=list)

    @classmethod
    def _known(cls, data: dict[str, Any]) -> dict[str, Any]:
        if lacking := data.keys() & {"function_call", "audio"}:
            raise refuse("messages", f"{min(lacking)} is not supported", "unsupported_parameter")
        return data

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class Function(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class ChatBody(Sampling):
    messages: list[Message] = Field(min_length=1)
    logprobs: bool | None = None
    top_logprobs: int = 0
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | Tool, expecting("none, auto, required or a function")
    ] = "auto"
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"] | None = None
    reasoning_budget_tokens: int = Field(-1, ge=-1, lt=2**31)
    reasoning_budget_message: str | None = Field(None, max_length=1 << 16)
    add_generation_prompt: bool = True
    continue_final_message: Annotated[
        bool | Literal["content", "reasoning_content"] | None,
        expecting("true, false, content or reasoning_content"),
    ] = None
    echo: bool = False

    def alternatives(self, default: int | None) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise refuse("top_logprobs", "it needs logprobs to be true")
        if self.logprobs is None:
            return super().alternatives(default)
        return self.top_logprobs if self.logprobs else None

    def prompt_length(self) -> int:
        """The characters that go to the template."""
        return _characters(
            self.model_dump(include={"messages", "tools", "chat_template_kwargs"}, exclude_none=True)
        )

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def callable_functions(self) -> list[Function]:
        functions = [tool.function for tool in self.tools if self.tool_choice != "none"]
        if isinstance(self.tool_choice, Tool):
            functions = [
                function for function in functions if function.name == self.tool_choice.function.name
            ]
        if self.must_call and not functions:
            raise refuse("tool_choice", "it asks for a function that tools does not have")
        return functions

    def template_variables(self) -> dict[str, Any]:
        if taken := self.chat_template_kwargs.keys() & {"messages", "tools", "self"}:
            raise refuse("chat_template_kwargs", f"it cannot set {min(taken)}")
        variables: dict[str, Any] = (
            {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        )
        if self.reasoning_effort == "none":
            variables["enable_thinking"] = False
        elif self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
        return variables | self.chat_template_kwargs

    def budget(self, settings: Settings) -> tuple[int, str]:
        """The most tokens of reasoning, and the text with which it is cut off."""
        tokens, message = self.reasoning_budget_tokens, self.reasoning_budget_message
        return (
            settings.reasoning_budget if tokens == -1 else tokens,
            settings.reasoning_budget_message if message is None else message,
        )

    def continuation(self, prefill_assistant: bool) -> bool | str | None:
        """Whether the reply goes on from the last message, or from which of its fields. None: if it can."""
        last = self.messages[-1]
        if self.continue_final_message is None:
            return None if prefill_assistant else False
        if self.continue_final_message and (last.role != "assistant" or last.tool_calls):
            raise refuse("continue_final_message", "the last message must be the assistant's, with no calls")
        return self.continue_final_message


def _characters(value: object) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
