"""The assistant's next turn: the tags, the parser and the grammar that llama.cpp derives from a template."""

import json
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from pydflash import _native
from pydflash.generation.chat.request import ChatInputs, Json, allow_signals

# It renders no prompt. llama.cpp derives the parser and the grammar of generic calls from it.
_GENERIC_TEMPLATE = r"""
{%- if tools %}{{ '<|tools|>' + tools | tojson + '<|end|>' }}{% endif %}
{%- for message in messages %}
    {{- '<|' + message.role + '|>' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson + '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"""


class Turn:
    def __init__(self, native: _native.ChatTurn) -> None:
        self.grammar, self._parse = native.grammar, native.parse
        described = json.loads(native.description())
        self.generation_prompt: str = described["generation_prompt"]
        """The end of the prompt, which opens the turn. The parser and the grammar begin with it."""
        self.own_grammar: str = described["grammar"]
        """The one that llama-server would use. Empty: it would use none."""
        self.trigger_words = [trigger_word(trigger) for trigger in described["triggers"]]
        """The texts with which a tool call begins. There are none if the grammar looks for them itself."""
        self.content_nodes: list[int] = described["content_nodes"]
        self.reasoning_nodes: list[int] = described["reasoning_nodes"]
        self.schema_nodes: list[Json] = described["schema_nodes"]
        self.preserved_tokens: list[str] = described["preserved_tokens"]
        self.stops: list[str] = described["stops"]
        self.reasoning_start: str = described["reasoning_start"]

        # llama.cpp counts the opening of a call among the ends of the reasoning.
        ends: list[str] = described["reasoning_ends"]
        self.reasoning_ends = [tag for tag in ends if "call" not in tag.lower()]
        named = [tag for tag in (*ends, *self.preserved_tokens) if "call" in tag.lower()]
        self.call_tags = {*named, *filter(None, self.trigger_words)}
        """The parser may take one of these for the end of the reasoning, where the model only mentions it."""

    def parse(self, reply: str, partial: bool) -> Json | None:
        """The message, with any text that was left unread as `rest`. None if the reply breaks the format."""
        parsed: Json = json.loads(self._parse(reply, partial))
        return None if "failed" in parsed else parsed


def generic_turn(tools: Sequence[Any], must_call: bool = False, parallel: bool = True) -> Turn:
    """For a template that has no calls of its own. It covers the content alone, which holds the calls."""
    question = [{"role": "user", "content": ""}]
    request = ChatInputs(question, tools, must_call=must_call, parallel_calls=parallel)
    shape = _native.ReplyShape(None, must_call, parallel, True)
    return Turn(request.render(_generic_renderer()).turn(shape, allow_signals))


def trigger_word(trigger: dict[str, str]) -> str:
    """Empty for a pattern that is more than a word with optional spaces."""
    if "word" in trigger:
        return trigger["word"].rstrip()
    pattern = trigger["pattern"].replace(r"\s*", "")
    return pattern.replace("\\", "") if re.fullmatch(r'(\\\W|[\w":])+', pattern) else ""


@cache
def _generic_renderer() -> _native.ChatRenderer:
    return _native.ChatRenderer(_GENERIC_TEMPLATE, [], "", "")
