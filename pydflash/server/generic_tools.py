"""Tools for a model whose chat template has none: they are written into the messages, in Hermes's style."""

import itertools
import json
from collections.abc import Sequence
from functools import cache

from pydflash.server.chat_format import ChatFormat, Json

_HOW_TO_CALL = (
    "To call one, write its name and arguments as JSON between tags:\n"
    '<tool_call>\n{"name": "NAME", "arguments": {...}}\n</tool_call>\n'
    "If none is needed, just answer."
)

# It renders no prompt. llama.cpp derives the parser and the grammar of such calls from it.
_TEMPLATE = r"""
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


@cache
def call_format() -> ChatFormat:
    """Reads the calls in a message's content."""
    return ChatFormat(_TEMPLATE)


def with_tools_listed(messages: Sequence[Json], tools: Sequence[Json], *, teach: bool) -> list[Json]:
    """The system message lists the tools, and if `teach`, says how to call them."""
    lines = ["You may call these functions:", *(_dump(tool["function"]) for tool in tools)]
    listing = "\n".join([*lines, _HOW_TO_CALL] if teach else lines)
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": listing}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{listing}"}, *messages[1:]]


def with_calls_as_text(messages: Sequence[Json]) -> list[Json]:
    """Calls become the assistant's text, and their results the user's."""
    written = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            written.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in run:
            calls = [
                f"<tool_call>\n{_dump(call['function'])}\n</tool_call>"
                for call in message.get("tool_calls", ())
            ]
            rest = {name: value for name, value in message.items() if name != "tool_calls"}
            written.append(rest | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    return written


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
