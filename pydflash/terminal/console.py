"""The commands' messages, JSON and sizes, and the encoding of their streams."""

import codecs
import io
import json
import logging
import sys

from pydflash._version import __version__
from pydflash.core.hardware import build_info


def note(message: str) -> None:
    if sys.stderr:  # `print` would fall back on standard output.
        print(message, file=sys.stderr, flush=True)


class StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))


log = logging.getLogger("pydflash")
"""For what --log-file keeps and --log-disable hides. `note` is for what the user must see in any case."""
log.setLevel(logging.INFO)
log.addHandler(StandardError())


def warn(message: object, *_: object, **__: object) -> None:
    """It can stand in for `warnings.showwarning`."""
    log.warning("warning: %s", explain(message))


def explain(problem: object) -> str:
    """An error or a warning as one line of text."""
    if isinstance(problem, OSError) and problem.strerror:
        problem = f"{problem.filename}: {problem.strerror}" if problem.filename else problem.strerror
    return " ".join(line.strip() for line in str(problem).splitlines()) or type(problem).__name__


def print_json(value: object) -> None:
    """On one line. JSON has no infinity or NaN, so they become null."""
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    print(json.dumps(finite), flush=True)


def version() -> str:
    build = build_info()
    return f"pydflash {__version__} (llama.cpp {build['llama.cpp']}, ggml {build['ggml']})"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def size(nbytes: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes} B"


def use_unicode() -> None:
    """The C locale gets UTF-8. Another keeps its encoding, and escapes what it cannot show."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = "utf-8" if codecs.lookup(stream.encoding).name == "ascii" else stream.encoding
            if stream is not sys.stdin:
                stream.reconfigure(encoding=encoding, errors="backslashreplace")
            elif stream.isatty():
                stream.reconfigure(encoding=encoding, errors="replace")
