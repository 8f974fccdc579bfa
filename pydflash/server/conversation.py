"""The fields of a chat request."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator

from pydflash.server import wire
from pydflash.server.errors import refuse
from pydflash.server.fields import Fields, Sampling, expecting


class PastFunction(Fields):
    name: str
    arguments: dict[str, Any] = Field(default_factory=dict)

    @field_validator("arguments", mode="before")
    @classmethod
    def _parsed(cls, arguments: object) -> object:
        """Clients send a string, and templates walk an object."""
        try:
            return wire.load(arguments or "{}") if isinstance(arguments, str) else arguments
        except ValueError as error:
            raise ValueError(f"not JSON: {error}") from None


class PastCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: PastFunction


class Message(Fields):
    """Other fields, such as name, tool_call_id and reasoning_content, go to the template as they are."""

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
        message = self.model_dump(exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"})
        if self.role == "assistant":
            message.setdefault("content", "")
        return message | {"role": "system" if self.role == "developer" else self.role}


class Function(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = Field(False, exclude=True)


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
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"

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
        match self.reasoning_effort:
            case None:
                return self.chat_template_kwargs
            case "none":
                return {"enable_thinking": False} | self.chat_template_kwargs
            case effort:
                return {"reasoning_effort": effort} | self.chat_template_kwargs


def _characters(value: object) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
