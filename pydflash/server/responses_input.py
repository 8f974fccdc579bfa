"""A request to OpenAI's Responses API, as a chat. Nothing is stored, so it brings its whole conversation."""

import itertools
import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator

from pydflash.server.blocks import Translated
from pydflash.server.chat_request import ChatRequest, image_part, media_note
from pydflash.server.errors import refuse
from pydflash.server.fields import Fields, expecting, note_ignored
from pydflash.server.toolbox import Key, Reference, Tool, Toolbox

Json = dict[str, Any]

# The vendor's servers made these, and the assistant's text after them says what came of them.
_SKIPPED = """
    web_search_call file_search_call image_generation_call code_interpreter_call mcp_list_tools mcp_call
    mcp_approval_request mcp_approval_response program program_output clock_call clock_call_output
    reasoning_deadline video_metadata_call video_metadata_call_output video_read_call video_read_call_output
""".split()  # noqa: SIM905
_CLIENT_TOOLS = ("function", "custom_tool", "local_shell", "shell", "apply_patch", "tool_search", "computer")
_CALLS = [f"{tool}_call" for tool in _CLIENT_TOOLS]
_RESULTS = [f"{call}_output".replace("tool_search_call", "tool_search") for call in _CALLS]
_OTHERS = ["message", "reasoning", "additional_tools", "configuration_update", "skipped"]
_COMPACTED = "[The conversation before this point is left out, because its summary is encrypted.]"


class Part(Fields):
    type: Literal[
        "input_text", "output_text", "refusal", "reasoning_text", "summary_text", "text", "input_image"
    ]
    text: str = ""
    refusal: str = ""
    image_url: str = ""

    @classmethod
    def _known(cls, data: Json) -> Json:
        match data:
            case {"type": "input_image" | "computer_screenshot", "image_url": str(url)}:
                return {"type": "input_image", "image_url": url}
            case {"type": kind} if note := media_note(kind):
                return cls._media(kind, note)
        return data

    @classmethod
    def _media(cls, kind: str, note: str) -> Json:
        raise ValueError(f"a part of the type {kind} is not supported; only text is, and images by image_url")

    def for_chat(self) -> Json:
        if self.type == "input_image":
            return image_part(self.image_url)
        return {"type": "text", "text": self.text or self.refusal}


class ResultPart(Part):
    @classmethod
    def _media(cls, kind: str, note: str) -> Json:
        return {"type": "text", "text": note}


def _parts(parts: list[Part] | list[ResultPart]) -> list[Json]:
    return [part.for_chat() for part in parts]


class Reasoning(Fields):
    effort: str | None = None


class TextConfig(Fields):
    format: Json | None = None


class ToolEntry(Fields):
    definition: Tool | None = None
    reference: Reference | None = None


class ToolUpdate(Fields):
    replace: list[ToolEntry] | None = None
    add: list[ToolEntry] = Field(default_factory=list)
    remove: list[Reference] = Field(default_factory=list)

    def apply(self, toolbox: Toolbox) -> None:
        if self.replace is not None:
            toolbox.switch_all_off()
        for reference in self.remove:
            toolbox.switch(reference.key, False)
        for entry in [*(self.replace or ()), *self.add]:
            if entry.definition:
                toolbox.add([entry.definition])
            if entry.reference:
                toolbox.switch(entry.reference.key, True)


class Item(Fields):
    """Has the fields of all types of item."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: list[Part] = Field(default_factory=list)
    summary: list[Part] = Field(default_factory=list)
    # Of calls and their results.
    id: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Annotated[str | Json, expecting("a string")] = ""
    output: Annotated[str | list[ResultPart], expecting("a string or a list of parts")] = ""
    tools: list[Tool] = Field(default_factory=list)
    # Of a configuration_update.
    reasoning: Reasoning = Reasoning()
    text: TextConfig = TextConfig()
    tool_update: ToolUpdate = ToolUpdate()

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @classmethod
    def _known(cls, data: Json) -> Json:
        """Gives each call the `arguments` of its function, and each result an `output`."""
        kind = data.get("type", "item_reference" if data.keys() == {"id"} else "message")
        by_vendor = data.get("execution") != "client"
        match kind:
            case "item_reference":
                raise ValueError("nothing is stored here; send the item itself, and set store to false")
            case "compaction":
                note_ignored("item of the type", [kind])
                return {"content": _COMPACTED}
            case "current_time_reminder":
                return {"role": "developer", "content": f"The time is {data.get('current_time')}."}
            case "configuration_update":
                return data | {"tools": [], "tool_update": data.get("tools", {})}
            case "tool_search_output" if by_vendor:
                return data | {"type": "additional_tools"}
            case _ if kind in _SKIPPED or (kind == "tool_search_call" and by_vendor):
                return {"type": "skipped"}
            case "custom_tool_call":
                return data | {"arguments": {"input": data.get("input", "")}}
            case "local_shell_call" | "shell_call" | "apply_patch_call" | "computer_call":
                return data | {"arguments": _arguments_of(data)}
            case "computer_call_output":
                return data | {"output": [data.get("output")]}
            case "shell_call_output":
                return data | {"output": json.dumps(data.get("output"), ensure_ascii=False)}
            case "apply_patch_call_output":
                return data | {"output": f"{data.get('status')}\n{data.get('output', '')}".strip()}
            case _ if kind not in (*_CALLS, *_RESULTS, *_OTHERS):
                raise ValueError(f"an item of the type {kind} is not supported")
        return data

    @property
    def is_the_assistants(self) -> bool:
        return self.type in (*_CALLS, "reasoning") or (self.type, self.role) == ("message", "assistant")

    def as_call(self) -> Json:
        name = Key(self.type.removesuffix("_call"), self.name, self.namespace).function_name
        return {"id": self.call_id or self.id, "function": {"name": name, "arguments": self.arguments}}

    def as_message(self) -> Json:
        if self.type == "message":
            return {"role": self.role, "content": _parts(self.content) or ""}
        content = self.output if isinstance(self.output, str) else _parts(self.output) or ""
        return {"role": "tool", "tool_call_id": self.call_id or self.id, "content": content}


def _arguments_of(call: Json) -> object:
    """What the model would have written for a built-in tool's call."""
    action = call.get("action") or call.get("operation") or {"actions": call.get("actions")}
    if not isinstance(action, dict):
        raise ValueError("expected an object as its action")
    return {
        name: value
        for name, value in action.items()
        if value not in (None, {}) and (name, value) != ("type", "exec")
    }


def _messages(items: list[Item]) -> Iterator[Json]:
    """The assistant's reasoning, text and calls are items of their own, and one message to a template."""
    spoken = (item for item in items if item.type in ("message", "reasoning", *_CALLS, *_RESULTS))
    for is_the_assistants, run in itertools.groupby(spoken, lambda item: item.is_the_assistants):
        turn = list(run)
        if not is_the_assistants:
            yield from map(Item.as_message, turn)
            continue
        thoughts = (item.content or item.summary for item in turn if item.type == "reasoning")
        yield {
            "role": "assistant",
            "content": _parts([part for item in turn if item.type == "message" for part in item.content])
            or "",
            "reasoning_content": "\n".join(part.text for parts in thoughts for part in parts) or None,
            "tool_calls": [item.as_call() for item in turn if item.type in _CALLS],
        }


class ToolChoice(Reference):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Reference] = Field(default_factory=list)

    def for_chat(self, toolbox: Toolbox) -> object:
        if self.type != "allowed_tools":
            toolbox.switch(self.key, True)
            return {"type": "function", "function": {"name": self.key.function_name}}
        toolbox.switch_all_off()
        for reference in self.tools:
            toolbox.switch(reference.key, True)
        return self.mode


class ResponsesChat(ChatRequest):
    """The chat, with what the reply needs of the request."""

    _toolbox: Toolbox
    _repeated: Json

    @classmethod
    def parse(cls, body: bytes) -> Self:
        request = ResponsesBody.parse(body)
        toolbox = Toolbox(request.tools)
        chat = request.as_chat(cls, request.chat_fields(toolbox))
        given = request.model_dump(include={"instructions", "tools", "tool_choice"}, exclude_unset=True)
        chat._toolbox = toolbox
        chat._repeated = {
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": chat.parallel_tool_calls is not False,
            "max_output_tokens": request.max_output_tokens,
            **given,
        }
        return chat

    @property
    def repeated(self) -> Json:
        """The fields of the request that a response has too."""
        return self._repeated

    def tool(self, function_name: str) -> Key:
        return self._toolbox.key(function_name)


class ResponsesBody(Translated):
    input: list[Item]
    instructions: str | None = None
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: Annotated[str | ToolChoice, expecting("none, auto, required or a tool")] = "auto"
    max_output_tokens: int | None = None
    reasoning: Reasoning = Reasoning()
    text: TextConfig = TextConfig()
    include: list[str] = Field(default_factory=list)

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: object) -> object:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def chat_fields(self, toolbox: Toolbox) -> Json:
        for name in "previous_response_id", "conversation", "prompt", "background":
            if (self.model_extra or {}).get(name):
                raise refuse(name, "nothing is stored here; send the whole input", "unsupported_parameter")
        if "message.output_text.logprobs" in self.include:
            raise refuse("include", "only chat completions give log-probabilities", "unsupported_parameter")

        effort, format = self.reasoning.effort, self.text.format
        for item in self.input:
            effort, format = item.reasoning.effort or effort, item.text.format or format
            item.tool_update.apply(toolbox)
            found = toolbox.add(item.tools)
            if item.type == "tool_search_output":
                item.output = f"These tools can now be called: {', '.join(found) or 'none'}."
        choice = self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat(toolbox)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return {
            "messages": [*system, *_messages(self.input)],
            "tools": toolbox.chat_tools(),
            "tool_choice": choice,
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": effort,
            "response_format": format,
        }
