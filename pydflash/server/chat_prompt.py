"""A chat's fields and the server's defaults, as a request to the generator's chat code."""

import json
from dataclasses import dataclass
from typing import Any

from pydflash.errors import BadValueError, ModelError
from pydflash.generation import Generator, Options
from pydflash.generation.chat import prompt
from pydflash.generation.chat.calls import ToolError
from pydflash.generation.chat.reader import Reader
from pydflash.generation.chat.request import ChatInputs
from pydflash.server.conversation import ChatBody
from pydflash.server.errors import refuse
from pydflash.server.intake import check_abandoned
from pydflash.server.settings import Settings


@dataclass
class Templates:
    """A model's chat templates are analysed at the first chat, which is refused if that fails."""

    generator: Generator
    settings: Settings

    def capabilities(self, with_tools: bool) -> dict[str, Any]:
        found: dict[str, Any] = json.loads(self.generator.tokenizer.renderer.capabilities(with_tools))
        return found


class ChatPrompt:
    def __init__(self, templates: Templates, body: ChatBody) -> None:
        self._templates, self._body = templates, body
        try:
            self._prompt = prompt.ChatPrompt(templates.generator.tokenizer, self._request(), check_abandoned)
        except (BadValueError, ModelError) as error:
            raise refuse("messages", str(error)) from None

    @property
    def text(self) -> str:
        return self._prompt.text

    def encode(self) -> list[int]:
        return self._prompt.encode()

    def options(self) -> Options:
        """The request's, with what the format adds."""
        body, settings = self._body, self._templates.settings
        try:
            return self._prompt.options(
                body.options(self._templates.generator, settings), *body.budget(settings)
            )
        except ToolError as error:
            raise refuse("tools", str(error)) from None

    def reader(self) -> Reader:
        return self._prompt.reader(self._body.echo)

    def _request(self) -> ChatInputs:
        body, settings = self._body, self._templates.settings
        functions = body.callable_functions()
        tools = [tool.model_dump() for tool in body.tools] if functions else []
        return ChatInputs(
            [message.for_template() for message in body.messages],
            tools,
            self._variables(with_tools=bool(tools)),
            body.add_generation_prompt,
            body.continuation(settings.prefill_assistant),
            {function.name for function in functions},
            body.must_call,
            body.parallel_tool_calls if isinstance(body.tool_choice, str) else False,
            (body.reasoning_format or settings.reasoning_format) != "none",
        )

    def _variables(self, with_tools: bool) -> dict[str, Any]:
        body, templates = self._body, self._templates
        variables = {
            **(templates.settings.defaults.get("chat_template_kwargs") or {}),
            **body.template_variables(),
        }
        if body.reasoning_effort == "none":  # Some templates know this level, and others reject it.
            variables.pop("reasoning_effort", None)
            if "none" in templates.capabilities(with_tools)["reasoning_effort_levels"]:
                variables["reasoning_effort"] = "none"
        # llama-server shows the schema of the answer to DeepSeek V4, and to no other model.
        schema = body.json_schema or (body.response_format and body.response_format.find_schema())
        if schema and "｜DSML｜" in templates.generator.tokenizer.template_source(with_tools):  # noqa: RUF001
            variables["response_format"] = schema
        return variables
