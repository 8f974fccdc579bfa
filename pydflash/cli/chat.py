"""The chat: its commands, and the turns that it keeps."""

import os
from bisect import bisect_left
from pathlib import Path
from typing import Any

from pydflash.cli.answer import Answerer
from pydflash.cli.images import read_image, require_projector, user_message
from pydflash.cli.turns import at_terminal, turn_reader
from pydflash.core.text import read_text
from pydflash.generation.chat.prompt import ChatPrompt
from pydflash.generation.chat.reader import Text
from pydflash.generation.chat.request import ChatInputs
from pydflash.generation.images.decoding import Image
from pydflash.terminal.console import counted, explain, note

_HELP = """\
/help        show this
/regen       answer the last message again
/read FILE   put a text file in front of the next message
/image FILE  the same with an image
/clear       start over
/exit        end, as Ctrl-D does
Ctrl-C stops an answer. Up and Ctrl-R find earlier messages.
Alt-Enter, or \\ at a line's end, starts a new line. A pasted block is one message."""

_MOST_BYTES_A_TOKEN = 256

Message = dict[str, Any]
Turn = tuple[Message, Message]
"""A question and its answer."""


class Chat:
    """At a terminal, the chat goes on after Ctrl-C or a refused message. In a pipe, either ends it."""

    def __init__(self, answerer: Answerer, system: list[Message], images: list[Image]) -> None:
        self._answerer, self._system = answerer, system
        self._n_ctx, self._advice = answerer.generator.info.n_ctx, answerer.context_advice()
        self._turns: list[Turn] = []
        self._files, self._images = "", images
        """What /read and /image have gathered for the next message."""
        self._repeats = 0

    def run(self, first: str | None, single_turn: bool) -> None:
        # A dry run of a request reports a bad option now, not after the user has typed a question.
        question = user_message("?", self._images)
        self._answerer.generator.submit(self._messages([], question), **self._answerer.options).cancel()
        read_turn = turn_reader()
        if at_terminal():
            note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D ends.")
        while not (single_turn and self._turns):
            try:
                text, first = first or read_turn(), None
                self._obey(text)
            except EOFError:
                return
            except (KeyboardInterrupt, ValueError, OSError) as problem:
                # An OSError without a file's name is the terminal's own.
                if not at_terminal() or (isinstance(problem, OSError) and not problem.filename):
                    raise
                note("" if isinstance(problem, KeyboardInterrupt) else explain(problem))

    def _obey(self, text: str) -> None:
        """Anything but a command is a message, such as a path that starts with a slash."""
        match text.strip().split(maxsplit=1):
            case []:
                pass
            case ["/exit"]:
                raise EOFError
            case ["/help"]:
                note(_HELP)
            case ["/clear"]:
                self._turns, self._files, self._images = [], "", []
                note("the chat starts over")
            case ["/regen"]:
                if not self._turns:
                    raise ValueError("there is no answer to write again")
                self._answer(self._turns[:-1], self._turns[-1][0], self._repeats + 1)
            case ["/read" | "/image" as command]:
                raise ValueError(f"{command} needs a file's name")
            case ["/read", name] if "\n" not in name:
                self._read(_unquoted(name))
            case ["/image", name] if "\n" not in name:
                self._add_image(_unquoted(name))
            case _:
                self._answer(self._turns, user_message(self._files + text, self._images), 0)

    def _read(self, name: str) -> None:
        path = Path(os.path.expanduser(name))
        size = path.stat().st_size
        if not path.is_file():
            raise ValueError(f"{name} is not a regular file")
        if size <= self._n_ctx * _MOST_BYTES_A_TOKEN:
            text = read_text(path).removesuffix("\n")
            files = f"{self._files}File {name}:\n\n{text}\n\n"
            if self._tokens([], user_message(files, self._images)) < self._n_ctx:
                self._files = files
                note(f"{name} goes with the next message")
                return
        raise ValueError(f"{name} does not fit in the context of {self._n_ctx} tokens; {self._advice}")

    def _add_image(self, name: str) -> None:
        require_projector(self._answerer.generator.info)
        images = [*self._images, read_image(name)]
        if self._tokens([], user_message(self._files, images)) >= self._n_ctx:
            raise ValueError(f"{name} does not fit in the context of {self._n_ctx} tokens; {self._advice}")
        self._images = images
        note(f"{name} goes with the next message")

    def _answer(self, turns: list[Turn], question: Message, repeats: int) -> None:
        kept = self._fitting(turns, question)
        if dropped := len(turns) - len(kept):
            note(f"the context is full, so the chat forgets its oldest {counted(dropped, 'turn')}")
        seed = self._answerer.options.get("seed")
        if seed is not None and seed != -1:  # The same seed would give the same answer.
            seed = (seed + repeats) % 2**64
        messages = self._messages(kept, question)
        try:
            self._answerer.answer(messages, seed=seed)
        finally:  # An interrupted answer stays in the history, as far as it got.
            self._turns, self._repeats = [*kept, (question, self._as_message(messages))], repeats
            if not repeats:
                self._files, self._images = "", []

    def _as_message(self, messages: list[Message]) -> Message:
        """The answer to `messages`, with its reasoning apart, as the server would give it to a client."""
        answerer, fields = self._answerer, {}
        if answerer.text:
            request = ChatInputs(messages, (), answerer.options.get("chat_template_kwargs") or {})
            parts = ChatPrompt(answerer.generator.tokenizer, request).reader().feed(answerer.text, last=True)
            fields = {str(part.field): part.text for part in parts if isinstance(part, Text)}
        return {"role": "assistant"} | (fields if "content" in fields else {"content": answerer.text})

    def _fitting(self, turns: list[Turn], question: Message) -> list[Turn]:
        """The newest turns that leave room for an answer."""

        def newest_within(limit: int) -> list[Turn]:
            first = bisect_left(
                range(len(turns)), True, key=lambda i: self._tokens(turns[i:], question) <= limit
            )
            return turns[first:]

        room, asked = self._n_ctx // 4, self._answerer.options.get("max_tokens")
        limit = self._n_ctx - max(1, room if asked is None or asked < 0 else min(room, asked))
        if self._tokens(turns, question) <= limit:
            return turns
        if (tokens := self._tokens([], question)) >= self._n_ctx:
            raise ValueError(
                f"the context is full: this message alone makes {tokens} tokens, and it holds {self._n_ctx}; "
                f"{self._advice}"
            )
        # After a drop the whole chat is read again, so each drop makes room for several turns.
        return newest_within(self._n_ctx // 2) or newest_within(limit)[-1:]

    def _tokens(self, turns: list[Turn], question: Message) -> int:
        variables = self._answerer.options.get("chat_template_kwargs")
        return len(self._answerer.generator.encode(self._messages(turns, question), None, variables))

    def _messages(self, turns: list[Turn], question: Message) -> list[Message]:
        return [*self._system, *(message for turn in turns for message in turn), question]


def _unquoted(name: str) -> str:
    """A terminal puts quotes around the name of a file that is dropped on it."""
    return name[1:-1] if name[0] == name[-1] and name[0] in "'\"" else name
