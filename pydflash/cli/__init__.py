"""The `pydflash` command."""

import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from pydflash.terminal.console import explain, note, use_unicode, warn

_COMMANDS = {
    "serve": "pydflash.server",
    "bench": "pydflash.bench",
    "convert": "pydflash.cli.convert",
    "info": "pydflash.cli.info",
    "train": "pydflash.cli.train",
}
_SERVER_PACKAGES = ("fastapi", "prometheus_client", "pydantic", "starlette", "uvicorn")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line. The status is 0, 1 for a failure, 2 for a bad flag, or a shell's for a signal."""
    use_unicode()
    with warnings.catch_warnings():
        warnings.showwarning = warn
        try:
            status = _run(list(sys.argv[1:] if argv is None else argv))
            sys.stdout.flush()
            return status
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        except BrokenPipeError:
            _drop_unwritten_output()
            return 128 + signal.SIGPIPE
        except (ValueError, TypeError, OSError, RuntimeError, MemoryError, ImportError, Warning) as error:
            _drop_unwritten_output()
            note(f"pydflash: error: {explain(error)}")
            return 1


def _run(words: list[str]) -> int:
    if sys.stdout is None:
        raise ValueError("standard output is closed")
    module = _COMMANDS[words.pop(0)] if words and words[0] in _COMMANDS else "pydflash.cli.generate"
    try:
        return int(importlib.import_module(module).main(words))
    except SystemExit as stop:  # argparse's, after help or an error
        return int(stop.code or 0)
    except ModuleNotFoundError as error:
        if error.name not in _SERVER_PACKAGES:
            raise
        raise ImportError(
            f"the server needs {error.name}: run pip install '.[server]' in pydflash's source folder"
        ) from None


def _drop_unwritten_output() -> None:
    """Otherwise Python tries to flush a closed pipe again at exit, and prints an error."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
