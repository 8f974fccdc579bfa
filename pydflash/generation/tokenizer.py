"""Text and chats to tokens, and back."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from pydflash import _native
from pydflash.core.arguments import whole_number
from pydflash.core.text import well_formed
from pydflash.errors import BadTypeError, BadValueError

if TYPE_CHECKING:
    from pydflash.generation.chat import ChatTemplate

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""A string that is used as it is, token ids, or chat messages."""


class Tokenizer:
    """A target's tokenizer and chat template. Threads may share it."""

    def __init__(self, tokenizer: _native.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.chat_template = tokenizer.chat_template.decode(errors="replace") or None

    def tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        if not isinstance(text, str):
            raise BadTypeError(f"text must be a string, not {type(text).__name__}")
        return self._tokenizer.tokenize(well_formed(text).encode(), bool(add_special), bool(parse_special))

    def to_bytes(self, tokens: Iterable[int], special: bool = True) -> bytes:
        return self._tokenizer.detokenize(
            [whole_number(token, "a token id") for token in tokens], bool(special)
        )

    def encode(
        self,
        prompt: Prompt,
        tools: Sequence[Mapping[str, Any]] | None,
        template_kwargs: Mapping[str, Any] | None,
    ) -> list[int]:
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, str | list | tuple):
            kind = type(prompt).__name__
            raise BadTypeError(f"a prompt must be a string, or a list of token ids or messages, not {kind}")
        if prompt and isinstance(prompt[0], Mapping):
            return self._encode_chat(cast(Sequence[Mapping[str, Any]], prompt), tools, template_kwargs or {})
        if tools or template_kwargs:
            raise BadValueError("tools and chat_template_kwargs need a prompt of chat messages")
        if isinstance(prompt, str):
            tokens = self.tokenize(prompt, True, True)
            doubled = self._tokenizer.adds_bos and tokens[:2] == [self._tokenizer.bos] * 2
            return tokens[1:] if doubled else tokens
        return [whole_number(token, "a token of the prompt") for token in prompt]

    def _encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        template_kwargs: Mapping[str, Any],
    ) -> list[int]:
        if taken := {"self", "messages", "tools"} & set(template_kwargs):
            raise BadValueError(f"chat_template_kwargs cannot set {min(taken)}")
        segments = self._template.render(messages, tools=tools, **template_kwargs)
        tokens = [token for text, special in segments for token in self.tokenize(text, False, special)]
        bos = self._tokenizer.bos
        return [bos, *tokens] if self._tokenizer.adds_bos and bos >= 0 and tokens[:1] != [bos] else tokens

    @cached_property
    def _template(self) -> "ChatTemplate":
        from pydflash.generation.chat import ChatTemplate

        if self.chat_template is None:
            raise BadValueError("the target has no chat template; give the prompt as a string (-no-cnv)")

        def text(token: int) -> str:
            return self.to_bytes([token]).decode(errors="replace") if token >= 0 else ""

        own = self._tokenizer
        return ChatTemplate(
            self.chat_template,
            bos_token=text(own.bos),
            eos_token=text(own.eos),
            special_tokens=list(map(text, own.special_tokens)),
        )
