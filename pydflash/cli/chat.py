"""The chat: turns from a terminal, or a line each from a pipe."""

import contextlib
import sys

from pydflash.cli.answer import Answerer
from pydflash.core.text import decode_text
from pydflash.terminal.console import explain, note

_HELP = (
    "Ctrl-C stops an answer, Ctrl-D or /exit ends, /clear starts over, and \\ at a line's end continues it."
)

Message = dict[str, str]


def at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


class Chat:
    """At a terminal, the chat goes on after Ctrl-C or a refused message. In a pipe, either ends it."""

    def __init__(self, answerer: Answerer, system: list[Message]) -> None:
        self._answerer, self._system = answerer, system
        self._history: list[Message] = []

    def run(self, first: str | None, single_turn: bool) -> None:
        # A trial request reports a bad option now, not after the user has typed a question.
        self._answerer.generator.submit(self._messages("?"), **self._answerer.options).cancel()
        if at_terminal():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  It gives `input` editing and history.
            note(_HELP)
        while not (single_turn and self._history):
            try:
                question, first = first or _read_turn(), None
                if question.strip() == "/exit":
                    return
                if question.strip() == "/clear":
                    self._history.clear()
                    note("the chat starts over")
                elif question.strip():
                    self._turn(question)
            except EOFError:
                return
            except (KeyboardInterrupt, ValueError) as problem:
                if not at_terminal():
                    raise
                note("" if isinstance(problem, KeyboardInterrupt) else explain(problem))

    def _turn(self, question: str) -> None:
        answerer, messages = self._answerer, self._messages(question)
        tokens = answerer.generator.encode(messages, None, answerer.options.get("chat_template_kwargs"))
        if len(tokens) >= (n_ctx := answerer.generator.info.n_ctx):
            raise ValueError(
                f"the context is full: with this message the chat has {len(tokens)} tokens, and it holds "
                f"{n_ctx}; /clear starts over, and -c makes it larger"
            )
        try:
            answerer.answer(messages)
        finally:  # An interrupted answer stays in the history, as far as it got.
            self._history += [messages[-1], {"role": "assistant", "content": answerer.text}]

    def _messages(self, question: str) -> list[Message]:
        return [*self._system, *self._history, {"role": "user", "content": question}]


def _read_turn() -> str:
    turn = _read_line("> ")
    with contextlib.suppress(EOFError):
        while turn.endswith("\\"):
            turn = turn[:-1] + "\n"
            turn += _read_line(". ")
    return turn


def _read_line(prompt: str) -> str:
    if not at_terminal():
        if not (line := sys.stdin and sys.stdin.buffer.readline()):
            raise EOFError
        return decode_text(line).removesuffix("\n")
    if not sys.stdout.isatty():  # `input` would write the prompt among the answers.
        print(prompt, end="", file=sys.stderr, flush=True)
        prompt = ""
    try:
        return input(prompt)
    except EOFError:
        note("")
        raise
