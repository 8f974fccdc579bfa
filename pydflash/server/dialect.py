"""What a model's chat template says about how it writes, found by rendering it."""

from typing import Any, NamedTuple

from pydflash.generation import Generator
from pydflash.server.splitter import THINK
from pydflash.server.tools import CALL, CallFormat, JsonCalls, TaggedCalls

_FUNCTION = {"name": "probe", "description": "", "parameters": {"type": "object", "properties": {}}}


class Dialect(NamedTuple):
    calls: CallFormat | None
    """None unless it teaches one of the Qwen family's formats."""
    thinks: bool
    """Whether the model may open a reasoning of its own accord."""


def find_dialect(generator: Generator) -> Dialect:
    def render(**options: Any) -> str:
        try:
            return generator.detokenize(generator.encode([{"role": "user", "content": "Hello"}], **options))
        except ValueError:  # A request will meet the same error, and report it.
            return ""

    with_tools = render(tools=[{"type": "function", "function": _FUNCTION}])
    calls = TaggedCalls() if "<function=" in with_tools else JsonCalls()
    thinks = THINK in render(chat_template_kwargs={"enable_thinking": False})
    return Dialect(calls if CALL in with_tools else None, thinks)
