"""Reading a chat's turns: from a terminal, with editing and history, or a line each from a pipe."""

import select
import sys
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator
from functools import partial

from pydflash.core.text import decode_text


def at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def turn_reader() -> Callable[[], str]:
    """A function that gives the next turn, and raises `EOFError` after the last."""
    return _editor() if at_terminal() else partial(_piped_turn, _piped_lines())


def _piped_turn(lines: Iterator[str]) -> str:
    if (turn := next(lines, None)) is None:
        raise EOFError
    while turn.endswith("\\"):
        turn = turn[:-1] + "\n" + next(lines, "")
    return turn


def _piped_lines() -> Iterator[str]:
    """Each line as soon as it has come, since the writer may wait for the answer."""
    while data := sys.stdin and sys.stdin.buffer.readline():
        if b"\0" in data or data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
            data += sys.stdin.buffer.read()  # In UTF-16, a line end's byte may be part of another character.
        yield from decode_text(data).removesuffix("\n").split("\n")


def _editor() -> Callable[[], str]:
    # Imported here, since it would slow every other start.
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
    from prompt_toolkit.keys import Keys
    from prompt_toolkit.output import create_output
    from prompt_toolkit.output.vt100 import Vt100_Output

    keys = KeyBindings()

    @keys.add("enter")
    def enter(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        # Most terminals mark a paste, which then is one key. In the others, keys wait behind its line ends.
        waiting = any(press.key != Keys.CPRResponse for press in event.key_processor.input_queue)
        if waiting or select.select([sys.stdin], [], [], 0.01)[0]:
            buffer.insert_text("\n")
        elif buffer.text.endswith("\\") and buffer.document.is_cursor_at_the_end:
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    output = create_output(always_prefer_tty=True)  # standard error, if the answers go to a file
    if isinstance(output, Vt100_Output):
        output.enable_cpr = False  # Asking where the cursor is stalls on a terminal that does not answer.
    session = PromptSession[str](
        [("ansicyan", "> ")], multiline=True, prompt_continuation=". ", key_bindings=keys, output=output
    )
    return lambda: session.prompt().removesuffix("\n")
