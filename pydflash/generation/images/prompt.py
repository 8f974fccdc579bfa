"""Takes the images out of a chat before it is rendered, and puts their tokens into the prompt."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pydflash import _native
from pydflash.errors import BadTypeError, BadValueError
from pydflash.generation.chat.request import InterruptCheck
from pydflash.generation.images.decoding import Image
from pydflash.generation.images.sources import MediaAccess

PART_TYPES = ("image_url", "image")
MAX_IMAGES = 256
MAX_TOTAL_PIXELS = 512_000_000

SHOWN_MARKER = "<__media__>"
"""Stands for an image in a prompt's text, as it does in llama.cpp."""


class PromptTokens(list[int]):
    """A prompt's tokens with its images. Each row of an image's embeddings is the token -1."""

    def __init__(self, tokens: Iterable[int], images: Sequence[Image]) -> None:
        super().__init__(tokens)
        self.images = tuple(images)

    def __add__(self, more: list[int]) -> "PromptTokens":  # type: ignore[override]
        return PromptTokens([*self, *more], [*self.images, *images_of(more)])


def images_of(tokens: object) -> Sequence[Image]:
    return tokens.images if isinstance(tokens, PromptTokens) else ()


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in PART_TYPES


class _Part(NamedTuple):
    name: str
    source: object


class ChatImages:
    """`messages` are a chat's, with a marker in place of each image.

    A marker is a random run of digits. No message can guess it, and a template passes it on unchanged.
    """

    def __init__(self, messages: Sequence[Any]) -> None:
        self._parts: list[_Part] = []
        self._mark = f"{secrets.randbelow(10**30):030}"
        self._markers = rf"{self._mark}(\d{{3}})".encode()
        self.messages = messages
        if isinstance(messages, list | tuple):  # The renderer refuses anything else.
            self.messages = [self._marked(message, place) for place, message in enumerate(messages)]

    def __bool__(self) -> bool:
        return bool(self._parts)

    def shown(self, text: bytes) -> bytes:
        return re.sub(self._markers, SHOWN_MARKER.encode(), text) if self else text

    def encode(
        self,
        chat: _native.RenderedChat,
        tokenizer: _native.Tokenizer,
        access: MediaAccess,
        check: InterruptCheck,
    ) -> PromptTokens:
        if not tokenizer.reads_images:
            raise BadValueError(
                f"{self._parts[0].name} is an image, but the model has no projector to read it with; "
                "mmproj (--mmproj) names one"
            )
        tokens: list[int] = []
        images: list[Image] = []
        unseen = set(range(len(self._parts)))
        for text, parse_special in chat.segments():
            first, *rest = re.split(self._markers, text)
            tokens += tokenizer.tokenize(first, False, parse_special)
            for number, following in zip(rest[::2], rest[1::2], strict=True):
                check()
                unseen.discard(int(number))
                image = _load(self._parts[int(number)], access, images)
                tokens += tokenizer.image_tokens(image.width, image.height, len(images))
                tokens += tokenizer.tokenize(following, False, parse_special)
                images.append(image)
        if unseen:
            raise BadValueError(f"the chat template leaves out the image in {self._parts[min(unseen)].name}")
        if tokenizer.adds_bos and tokenizer.bos >= 0 and tokens[:1] != [tokenizer.bos]:
            tokens.insert(0, tokenizer.bos)
        return PromptTokens(tokens, images)

    def _marked(self, message: Any, place: int) -> Any:
        """As in llama.cpp, the parts become one text, with line ends between texts but not around images."""
        parts = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(parts, list | tuple) or not any(map(is_image_part, parts)):
            return message
        text, after_image = "", False
        for number, part in enumerate(parts):
            name = f"part {number} of message {place}"
            match part:
                case _ if is_image_part(part):
                    text += self._marker(_Part(name, _source_of(part, name)))
                case {"type": "text", "text": str(own)}:
                    text += own if after_image or not text else f"\n{own}"
                case _:
                    raise BadValueError(f"{name} must be a text or an image")
            after_image = is_image_part(part)
        return {**message, "content": text}

    def _marker(self, part: _Part) -> str:
        if len(self._parts) == MAX_IMAGES:
            raise BadValueError(f"a chat may have at most {MAX_IMAGES} images")
        self._parts.append(part)
        return f"{self._mark}{len(self._parts) - 1:03}"


def _source_of(part: Mapping[str, Any], name: str) -> object:
    """OpenAI's form of a part, or one of those of Transformers."""
    match part:
        case {"image_url": {"url": source}} | {"image_url": source} | {"image": source} | {"url": source}:
            return source
        case {"path": source}:
            return source
    raise BadValueError(f"{name} has the type '{part['type']}', but no {part['type']}")


def _load(part: _Part, access: MediaAccess, earlier: Sequence[Image]) -> Image:
    try:
        image = access.load(part.source)
    except (BadValueError, BadTypeError) as error:
        raise type(error)(f"the image in {part.name} is refused: {error}") from None
    if sum(one.width * one.height for one in (*earlier, image)) > MAX_TOTAL_PIXELS:
        raise BadValueError(f"a chat's images may have at most {MAX_TOTAL_PIXELS:,} pixels in all")
    return image
