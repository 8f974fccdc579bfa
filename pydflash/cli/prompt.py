"""The prompt and the system message, joined from flags, files and standard input."""

import argparse
import io
import os
import select
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from pydflash.core.text import read_text
from pydflash.terminal import values
from pydflash.terminal.console import note, warn
from pydflash.terminal.parser import Group

PIPE_SECONDS = 3
"""How long a script's pipe may stay silent, if there is a prompt without it."""


class Part(NamedTuple):
    text: str
    path: str | None = None
    """The file that the text came from; None if it was typed."""


def add_prompt_flags(group: Group) -> None:
    for names, dest, read, help in (
        (
            "-p --prompt",
            "prompt",
            _typed,
            "follows standard input; with no prompt at a terminal, a chat starts",
        ),
        ("-f --file", "prompt", _file, "the same, from a file; all of these are joined in order"),
        ("-sys --system-prompt", "system", _typed, "a system message"),
        ("-sysf --system-prompt-file", "system", _file, "the same, from a file"),
    ):
        value = "TEXT" if read is _typed else "FILE"
        group.add_argument(*names.split(), dest=dest, action="append", type=read, metavar=value, help=help)


def read_prompt(args: argparse.Namespace) -> str | None:
    """None means that there is no prompt, so a chat starts by asking for one."""
    parts: list[Part] = args.prompt or []
    # With -cnv, standard input holds the later turns.
    if not args.conversation and not (sys.stdin and sys.stdin.isatty()):
        if not parts:
            parts = [_piped()]
            if not parts[0].text:
                raise ValueError("there is no prompt: give -p or -f, or text on standard input")
        elif not any(map(_is_standard_input, [*parts, *(args.system or [])])) and _has_input():
            parts = [_piped(), *parts]
    if not parts:
        return None

    def unescaped(part: Part) -> str:
        escapes = part.path is None if args.escape is None else args.escape
        return values.unescape(part.text) if escapes else part.text

    prompt = _joined(map(unescaped, parts))
    if not prompt and args.conversation is not False:
        raise ValueError("the prompt is empty")
    return prompt


def system_messages(args: argparse.Namespace) -> list[dict[str, str]]:
    return [{"role": "system", "content": _joined(part.text for part in args.system)}] if args.system else []


def _typed(value: str) -> Part:
    return Part(values.text(value))


def _file(path: str) -> Part:
    return Part(values.file_text(path), path)


def _piped() -> Part:
    return Part(read_text("-").removesuffix("\n"), "-")


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _is_standard_input(part: Part) -> bool:
    with suppress(OSError):
        return part.path == "-" or (part.path is not None and os.path.samefile(part.path, "/dev/stdin"))
    return False


def _has_input() -> bool:
    """A script may pass on a standard input that is not meant for us, and that never ends."""
    if sys.stdin is None:
        return False
    try:
        descriptor = sys.stdin.fileno()
    except io.UnsupportedOperation:  # A program that calls `main` has put a stream in memory there.
        return sys.stdin.readable()
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        # A file that is partly read belongs to its reader, such as a shell's `while read` loop.
        return os.lseek(descriptor, 0, os.SEEK_CUR) == 0
    if select.select([descriptor], [], [], PIPE_SECONDS)[0]:
        return True
    if _ends_a_typed_pipeline():
        note("waiting for standard input")
        return True
    warn(
        f"standard input is left out, since it gave nothing in {PIPE_SECONDS} seconds; "
        "-f - waits for it, and < /dev/null skips the wait"
    )
    return False


def _ends_a_typed_pipeline() -> bool:
    """An interactive shell gives a pipeline its own process group, led by its first command."""
    return os.getpgrp() not in (os.getpid(), os.getpgid(os.getppid()))
