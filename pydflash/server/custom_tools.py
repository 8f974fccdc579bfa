"""OpenAI's custom tools, whose input is free text. A model gets each as a function of one string."""

import contextlib
from typing import Any, Literal

from pydantic import Field
from pydantic_core import from_json

from pydflash.server import wire
from pydflash.server.fields import Fields


class InputFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""

    @classmethod
    def _known(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Chat completions nest the grammar."""
        return data | data["grammar"] if isinstance(data.get("grammar"), dict) else data


class CustomTool(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    format: InputFormat = InputFormat()

    def as_function(self) -> dict[str, Any]:
        """A regular expression is enforced. A Lark grammar is only shown."""
        text, description, format = {"type": "string"}, self.description, self.format
        if format.definition and format.syntax == "regex":
            text["pattern"] = f"^(?:{format.definition})$"
        elif format.definition:
            description += f"\n\nThe input must follow this Lark grammar:\n{format.definition}"
        return {
            "name": self.name,
            "description": description.lstrip(),
            "parameters": {
                "type": "object",
                "properties": {"input": text},
                "required": ["input"],
                "additionalProperties": False,
            },
            "strict": "pattern" in text,
        }


class CustomInput:
    """The text in a custom call's arguments, as they come."""

    def __init__(self) -> None:
        self.text = self._arguments = ""

    def feed(self, piece: str) -> str:
        """Returns what the text has gained. Whole arguments that hold no input are themselves the text."""
        self._arguments += piece
        whole = wire.load_object(self._arguments)
        parsed = whole
        if whole is None:
            with contextlib.suppress(ValueError):
                parsed = from_json(self._arguments, allow_partial="trailing-strings")
        text = parsed.get("input") if isinstance(parsed, dict) else None
        if not isinstance(text, str):
            text = "" if whole is None else self._arguments
        gained = text[len(self.text) :]
        self.text += gained
        return gained
