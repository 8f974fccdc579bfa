"""llama-server's /infill: filling in the middle of a file, with the model's own tokens for that."""

from pydantic import Field

from pydflash.generation import Generator
from pydflash.server.completions import LlamaBody
from pydflash.server.errors import ApiError
from pydflash.server.fields import Fields

_WINDOW = 2048  # tokens for the file itself, three quarters of them before the gap


class Snippet(Fields):
    text: str
    filename: str = "tmp"


class InfillBody(LlamaBody):
    prompt: str = ""
    """The line so far."""
    input_prefix: str
    input_suffix: str
    input_extra: list[Snippet] = Field(default_factory=list)

    def encode(self, generator: Generator) -> list[list[int]]:
        """The layout of Qwen2.5-Coder's report (arXiv 2409.12186). What lies far from the gap is cut."""
        tokenizer, n_ctx = generator.tokenizer, generator.info.n_ctx
        marks = tokenizer.infill_tokens
        if missing := [name for name in ("prefix", "suffix", "middle") if name not in marks]:
            raise ApiError(501, f"the model cannot fill in: it has no {missing[0]} token")

        def tokens(text: str) -> list[int]:
            return generator.tokenize(text, parse_special=False)

        def heading(filename: str) -> list[int]:
            return [marks["separator"], *tokens(f"{filename}\n")] if "separator" in marks else []

        others = [marks["repository"], *tokens("myproject\n")] if "repository" in marks else []
        for snippet in self.input_extra:
            others += (heading(snippet.filename) or tokens("\n\n--- snippet ---\n\n")) + tokens(snippet.text)
        others += heading("filename")

        window, line = min(_WINDOW, n_ctx // 2), tokens(self.prompt)
        before = _last(tokens(self.input_prefix), 3 * window // 4)
        after = tokens(self.input_suffix)[: max(0, window // 4 - 2 - len(line))]
        file = [
            *tokenizer.opening_tokens,
            marks["prefix"],
            *before,
            *line,
            marks["suffix"],
            *after,
            marks["middle"],
        ]
        room = n_ctx - max(window, len(file)) - window // 4
        return [[*_last(others, room), *file]]


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[-count:] if count > 0 else []
