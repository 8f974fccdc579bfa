"""Text and chats to tokens, and back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from pydflash import _native
from pydflash.core.arguments import whole_number
from pydflash.core.text import well_formed
from pydflash.errors import BadTypeError, BadValueError

if TYPE_CHECKING:
    from pydflash.generation.chat import ChatTemplate, Segment, SpecialText

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""A string that is used as it is, token ids, or chat messages."""


@dataclass(frozen=True)
class Rendered:
    """A chat that has already been through a template."""

    segments: Sequence["Segment"]


class Tokenizer:
    """A target's tokenizer and chat template. Threads may share it."""

    def __init__(self, tokenizer: _native.Tokenizer, chat_template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self.has_another_template = bool(chat_template)
        self.chat_template = chat_template or tokenizer.chat_template.decode(errors="replace") or None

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
        prompt: Prompt | Rendered,
        tools: Sequence[Mapping[str, Any]] | None,
        template_kwargs: Mapping[str, Any] | None,
    ) -> list[int]:
        if isinstance(prompt, Rendered):
            return self._encode_segments(prompt.segments)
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
        return self._encode_segments(self._template.render(messages, tools=tools, **template_kwargs))

    def _encode_segments(self, segments: Sequence["Segment"]) -> list[int]:
        tokens = [token for text, special in segments for token in self.tokenize(text, False, special)]
        return tokens if tokens[:1] == self.opening_tokens else self.opening_tokens + tokens

    def required_chat_template(self) -> str:
        if self.chat_template is None:
            raise BadValueError("the target has no chat template; give the prompt as a string (-no-cnv)")
        return self.chat_template

    @property
    def opening_tokens(self) -> list[int]:
        """BOS, if the model wants one."""
        return [self._tokenizer.bos] if self._tokenizer.adds_bos and self._tokenizer.bos >= 0 else []

    @property
    def special_tokens(self) -> list[int]:
        return self._tokenizer.special_tokens

    @property
    def infill_tokens(self) -> dict[str, int]:
        return self._tokenizer.infill_tokens

    @property
    def bos_and_eos(self) -> tuple[str, str]:
        return self._text(self._tokenizer.bos), self._text(self._tokenizer.eos)

    @cached_property
    def thinks(self) -> bool:
        """The template's own default for `enable_thinking`."""
        try:
            unset, on, off = (
                self.encode([{"role": "user", "content": "Hello"}], None, variables)
                for variables in ({}, {"enable_thinking": True}, {"enable_thinking": False})
            )
        except ValueError:
            return True
        return unset == on or unset != off

    @cached_property
    def special_text(self) -> "SpecialText":
        from pydflash.generation.chat import SpecialText

        return SpecialText(self._special_tokens())

    @cached_property
    def _template(self) -> "ChatTemplate":
        from pydflash.generation.chat import ChatTemplate

        source, (bos, eos) = self.required_chat_template(), self.bos_and_eos
        return ChatTemplate(source, bos_token=bos, eos_token=eos, special_tokens=self._special_tokens())

    def _special_tokens(self) -> list[str]:
        return list(map(self._text, self._tokenizer.special_tokens))

    def _text(self, token: int) -> str:
        return self.to_bytes([token]).decode(errors="replace") if token >= 0 else ""
