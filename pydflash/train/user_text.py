"""A user's prompts and chats, from their files to tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pydflash.core.text import parse_json_line, read_prompts, read_text
from pydflash.errors import BadValueError, warn
from pydflash.generation.tokenizer import Tokenizer
from pydflash.train.batches import Chat
from pydflash.train.settings import Settings

MIN_ANSWER = 16
"""A prompt must leave room for so many tokens."""


@dataclass(frozen=True)
class Entry:
    """A prompt, or a chat in OpenAI's shape."""

    where: str
    content: str | dict[str, Any]


def read_entries(settings: Settings) -> list[Entry]:
    entries = []
    if settings.prompts is not None:
        prompts = enumerate(read_prompts(settings.prompts), 1)
        entries += [Entry(f"{settings.prompts}, prompt {number}", prompt) for number, prompt in prompts]
    if settings.data is not None:
        lines = enumerate(read_text(settings.data).split("\n"), 1)
        chats = [_parse(line, f"{settings.data}, line {number}") for number, line in lines if line.strip()]
        if not chats:
            raise BadValueError(f"{settings.data} holds no chats")
        entries += chats
    return entries


def _parse(line: str, where: str) -> Entry:
    chat = parse_json_line(line, where)
    messages = chat.get("messages") if isinstance(chat, dict) else None
    if not isinstance(messages, list) or not messages or not all(isinstance(one, dict) for one in messages):
        raise BadValueError(f'{where} must be an object whose "messages" is a list of messages')
    for place, message in enumerate(messages):
        if (role := message.get("role")) not in ("system", "developer", "user", "assistant", "tool"):
            raise BadValueError(
                f"{where}: message {place} has the role {role!r:.40}; "
                "expected system, developer, user, assistant or tool"
            )
    return Entry(where, chat)


def encode_entries(entries: Sequence[Entry], tokenizer: Tokenizer, n_ctx: int) -> list[Chat | list[int]]:
    """A `Chat` for each that ends with the assistant's message, and else a prompt to be answered."""
    encoded, left_out = [], []
    for entry in entries:
        try:
            item = _encode(entry.content, tokenizer, n_ctx)
        except (ValueError, TypeError) as error:
            raise BadValueError(f"{entry.where}: {error}") from None
        if item.has_anchor() if isinstance(item, Chat) else 0 < len(item) <= n_ctx - MIN_ANSWER:
            encoded.append(item)
        else:
            left_out.append(entry.where)
    if left_out:
        message = (
            f"{len(left_out)} of {len(entries)} prompts and chats have no answer within n_ctx (-c) {n_ctx} "
        )
        message += f"tokens; the first is {left_out[0]}"
        if not encoded:
            raise BadValueError(message)
        warn(f"{message}. They are left out", UserWarning)
    return encoded


def _encode(content: str | dict[str, Any], tokenizer: Tokenizer, n_ctx: int) -> Chat | list[int]:
    if isinstance(content, str):
        message = {"role": "user", "content": content}
        return tokenizer.encode([message] if tokenizer.has_chat_template else content, None, None)
    messages, variables = content["messages"], content.get("chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise BadValueError("chat_template_kwargs must be an object")

    def render(count: int, opens_turn: bool) -> list[int]:
        ending = {"add_generation_prompt": opens_turn, "continue_final_message": False}
        return tokenizer.encode(messages[:count], content.get("tools"), variables | ending)

    if messages[-1]["role"] != "assistant":
        return render(len(messages), True)
    # An answer lies between the prompt for it and the chat that ends with it, as far as the whole has those.
    tokens = render(len(messages), False)[:n_ctx]
    in_answer = np.zeros(len(tokens), np.bool_)
    for place in range(1, len(messages)):
        if messages[place]["role"] == "assistant":
            prompt = render(place, True)
            if len(prompt) >= n_ctx:
                break
            start, end = _shared_length(tokens, prompt), _shared_length(tokens, render(place + 1, False))
            in_answer[max(start, 1) : end] = True
    return Chat(0, np.array(tokens, np.int32), in_answer)


def _shared_length(first: list[int], second: list[int]) -> int:
    differing = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
