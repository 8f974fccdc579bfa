"""Text and chats to tokens, and back."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from pydflash import _native
from pydflash.core.arguments import whole_number
from pydflash.core.text import well_formed
from pydflash.errors import BadTypeError, BadValueError
from pydflash.generation.chat.request import ChatInputs, InterruptCheck, allow_signals
from pydflash.generation.chat.tools import Tool, tool_dicts
from pydflash.generation.images.prompt import ChatImages, PromptTokens, images_of
from pydflash.generation.images.sources import MediaAccess

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""A string that is used as it is, token ids, or chat messages."""


class Tokenizer:
    """A target's tokenizer and chat template. Threads may share it."""

    def __init__(
        self,
        tokenizer: _native.Tokenizer,
        chat_template: str | None = None,
        jinja: bool = True,
        access: MediaAccess | None = None,
    ) -> None:
        self._access = access or MediaAccess()
        self._tokenizer, self._chat_template, self._jinja = tokenizer, well_formed(chat_template or ""), jinja
        self.has_chat_template = bool(chat_template or tokenizer.chat_template)
        """Without one, a chat is rendered as ChatML."""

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
        tools: Sequence[Tool] | None,
        template_kwargs: Mapping[str, Any] | None,
    ) -> list[int]:
        rendered = self._render(prompt, tools, template_kwargs)
        return self.encode_rendered(*rendered) if rendered else self._encode_plain(prompt)

    def encode_into(
        self,
        request: _native.Request,
        prompt: Prompt,
        tools: Sequence[Tool] | None,
        template_kwargs: Mapping[str, Any] | None,
    ) -> None:
        """Sets a request's prompt. A chat's reply shows the control tokens around reasoning and calls."""
        rendered = self._render(prompt, tools, template_kwargs)
        request.prompt = tokens = self.encode_rendered(*rendered) if rendered else self._encode_plain(prompt)
        for image in images_of(tokens):
            request.add_image(image.width, image.height, image.hash, image.rgb)
        if rendered and not (request.grammar or request.markup.shown_tokens):
            turn = rendered[0].turn(_native.ReplyShape(None, False, None, True), allow_signals)
            request.markup.shown_tokens = self._single_tokens(
                json.loads(turn.description())["preserved_tokens"]
            )

    def encode_rendered(
        self, chat: _native.RenderedChat, images: ChatImages, check: InterruptCheck = allow_signals
    ) -> list[int]:
        """`chat` was rendered from the messages of `images`."""
        if images:
            return images.encode(chat, self._tokenizer, self._access, check)
        return chat.tokens(self._tokenizer)

    def markup(
        self, preserved: Sequence[str], start: str, ends: Sequence[str], budget: int, message: str
    ) -> _native.Markup:
        """`preserved` tokens count as text. A reasoning of `budget` tokens gets `message` and `ends[0]`."""
        markup = _native.Markup()
        markup.shown_tokens = self._single_tokens(preserved)
        if ends:
            markup.reasoning_start, markup.reasoning_ends, markup.reasoning_budget = start, list(ends), budget
            markup.reasoning_closing = self.tokenize(message, False, False) + self.tokenize(
                ends[0], False, True
            )
        return markup

    @cached_property
    def renderer(self) -> _native.ChatRenderer:
        """Raises `ModelError` if the chat template does not compile."""
        return _native.ChatRenderer(self._tokenizer, self._chat_template, self._jinja)

    def template_source(self, with_tools: bool = False) -> str:
        """Jinja text, or a built-in template's name. A model may have another one for chats with tools."""
        return self.renderer.source(with_tools).decode(errors="replace")

    def capabilities(self, with_tools: bool) -> dict[str, Any]:
        """What llama.cpp finds that the chat template can take."""
        found: dict[str, Any] = json.loads(self.renderer.capabilities(with_tools))
        return found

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

    def _render(
        self,
        prompt: Any,
        tools: Sequence[Tool] | None,
        template_kwargs: Mapping[str, Any] | None,
    ) -> tuple[_native.RenderedChat, ChatImages] | None:
        """None if the prompt is no chat."""
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            images = ChatImages(prompt)
            inputs = ChatInputs(images.messages, tool_dicts(tools), template_kwargs or {})
            return inputs.render(self.renderer), images
        if tools or template_kwargs:
            raise BadValueError("tools and chat_template_kwargs need a prompt of chat messages")
        return None

    def _encode_plain(self, prompt: Any) -> list[int]:
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if isinstance(prompt, str):
            tokens = self.tokenize(prompt, True, True)
            doubled = self._tokenizer.adds_bos and tokens[:2] == [self._tokenizer.bos] * 2
            return tokens[1:] if doubled else tokens
        if not isinstance(prompt, list | tuple):
            kind = type(prompt).__name__
            raise BadTypeError(f"a prompt must be a string, or a list of token ids or messages, not {kind}")
        tokens = [whole_number(token, "a token of the prompt") for token in prompt]
        return PromptTokens(tokens, images) if (images := images_of(prompt)) else tokens

    def _single_tokens(self, texts: Sequence[str]) -> list[int]:
        """The tokens of those texts that are one token."""
        return [tokens[0] for text in texts if len(tokens := self.tokenize(text, False, True)) == 1]

    def _text(self, token: int) -> str:
        return self.to_bytes([token]).decode(errors="replace") if token >= 0 else ""
