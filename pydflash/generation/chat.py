"""A model's chat template, run in a sandbox and with the messages' text kept apart from special tokens."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pydflash.errors import BadTypeError, BadValueError, ModelError


class Segment(NamedTuple):
    """A piece of a prompt, and whether special-token text in it may be parsed as special tokens."""

    text: str
    special: bool


class SpecialText:
    """Finds the text of a model's special tokens."""

    def __init__(self, special_tokens: Sequence[str]) -> None:
        tokens = sorted(filter(None, special_tokens), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
        self._openings = {token[:length] for token in tokens for length in range(1, len(token))}

    def guard(self) -> "Guard":
        """For one conversation."""
        return Guard(self._special, self._openings)


class ChatTemplate:
    """A Jinja chat template in Hugging Face's dialect. One that does not compile raises `ModelError`."""

    def __init__(self, source: str, *, bos_token: str, eos_token: str, special_tokens: Sequence[str]) -> None:
        try:
            self._template = _Sandbox().from_string(source, {"bos_token": bos_token, "eos_token": eos_token})
        except Exception as error:
            raise ModelError(f"the model's chat template does not compile: {error}") from error
        self._special_text = SpecialText(special_tokens)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        **template_kwargs: Any,
    ) -> list[Segment]:
        """The prompt for a conversation.

        Special-token text that the caller supplied, and nothing else, comes back in segments with
        `special=False`. A conversation that the template rejects raises `ValueError`, and a template that
        fails in any other way `ModelError`.
        """
        if not isinstance(messages, list | tuple):
            raise BadTypeError(f"messages must be a list, not {type(messages).__name__}")
        if not messages:
            raise BadValueError("messages must not be empty")
        if tools is not None and not isinstance(tools, list | tuple):
            raise BadTypeError(f"tools must be a list, not {type(tools).__name__}")

        guard = self._special_text.guard()
        variables = {name: guard.hide(value, name) for name, value in template_kwargs.items()}
        variables["messages"] = [
            guard.hide_message(message, f"message {index}") for index, message in enumerate(messages)
        ]
        variables["tools"] = guard.hide(tools, "tools")
        try:
            text = self._template.render(variables, add_generation_prompt=add_generation_prompt)
        except _Rejected as error:
            reason, _ = guard.restore(str(error))
            raise BadValueError(f"the model's chat template rejects this conversation: {reason}") from None
        except Exception as error:  # a template is a program, and can raise anything
            raise ModelError(f"the model's chat template failed: {type(error).__name__}: {error}") from error
        return guard.segments(text)


class Guard:
    """Swaps the caller's special-token text for stand-ins while the template runs.

    A stand-in is a random run of digits, which no message can guess, and which passes unchanged through
    trimming, changes of case, `tojson` and `repr`.
    """

    def __init__(self, special: re.Pattern[str], openings: set[str]) -> None:
        self._special, self._openings = special, openings
        self._mark = f"{secrets.randbelow(10**30):030}"
        self._stand_ins = re.compile(f"({self._mark}[0-9]{{6}})")
        self._hidden: dict[str, str] = {}

    def hide_message(self, message: object, where: str) -> dict[str, Any]:
        hidden: dict[str, Any] = self.hide(_checked_message(message, where), where)
        # What the template puts next could complete a special token that the content's end opens.
        content = hidden["content"]
        end = len(content.rstrip())
        opening = max(
            (text for text in self._openings if content.endswith(text, 0, end)), key=len, default=""
        )
        if opening:
            hidden["content"] = content[: end - len(opening)] + self._stand_in(opening) + content[end:]
        return hidden

    def hide(self, value: object, where: str) -> Any:
        if isinstance(value, str):
            return self._special.sub(lambda token: self._stand_in(token[0]), value)
        if isinstance(value, Mapping):
            return {self.hide(key, where): self.hide(item, where) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item, where) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise BadTypeError(f"{where} holds a {type(value).__name__}, which is not JSON data")

    def restore(self, rendered: str) -> tuple[str, list[int]]:
        """The text without stand-ins, and the offsets at which they stood."""
        pieces = self._stand_ins.split(rendered)
        originals = {stand_in: text for text, stand_in in self._hidden.items()}
        pieces[1::2] = [originals.get(stand_in, stand_in) for stand_in in pieces[1::2]]
        return "".join(pieces), list(accumulate(map(len, pieces)))[:-1:2]

    def segments(self, rendered: str) -> list[Segment]:
        text, offsets = self.restore(rendered)
        segments, done = [], 0
        for offset in offsets:
            if offset >= done and (token := self._special.match(text, offset)):
                segments += [Segment(text[done:offset], True), Segment(token[0], False)]
                done = token.end()
        segments.append(Segment(text[done:], True))
        return [segment for segment in segments if segment.text] or segments

    def _stand_in(self, text: str) -> str:
        return self._hidden.setdefault(text, f"{self._mark}{len(self._hidden):06}")


def _checked_message(message: object, where: str) -> dict[str, Any]:
    """A copy of the message whose content is one string."""
    if not isinstance(message, Mapping):
        raise BadTypeError(f"{where} must be a dict with a role and content, not {type(message).__name__}")
    role, content = message.get("role"), message.get("content")
    if role in (None, ""):
        raise BadValueError(f"{where} has no role")
    if not isinstance(role, str):
        raise BadTypeError(f"the role of {where} must be a string, not {type(role).__name__}")
    if content is None:
        if not message.get("tool_calls"):
            raise BadValueError(f"{where} has no content")
        content = ""
    elif isinstance(content, list | tuple):
        content = "".join(_part_text(part, f"part {index} of {where}") for index, part in enumerate(content))
    elif not isinstance(content, str):
        raise BadTypeError(f"the content of {where} must be a string or a list, not {type(content).__name__}")
    return {**message, "content": content}


def _part_text(part: object, where: str) -> str:
    if not isinstance(part, Mapping):
        raise BadTypeError(f"{where} must be a dict with a type and text, not {type(part).__name__}")
    if part.get("type") != "text":
        raise BadValueError(f"{where} has the type {part.get('type')!r}; only 'text' is supported")
    text = part.get("text")
    if not isinstance(text, str):
        raise BadTypeError(f"the text of {where} must be a string, not {type(text).__name__}")
    return text


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        self.filters["tojson"] = _to_json
        self.globals.update(raise_exception=_reject, strftime_now=_strftime_now)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        # Jinja would print a forbidden attribute as nothing, and carry on.
        raise SecurityError(f"it may not use {attribute!r} of a {type(obj).__name__}")


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training; here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Rejected(Exception):
    """The template called `raise_exception`."""


def _reject(reason: object) -> NoReturn:
    raise _Rejected(reason)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
