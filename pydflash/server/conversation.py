"""The fields of a chat request."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from pydflash.generation.images.prompt import is_image_part
from pydflash.server.errors import refuse
from pydflash.server.fields import Fields, Sampling, expecting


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


def _characters(value: object) -> int:
    if is_image_part(value):
        return 1
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
