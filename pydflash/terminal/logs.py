"""llama.cpp's flags for the log, which holds what a command says besides its answer."""

import argparse
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pydflash.terminal.console import explain, log

_FILE_FORMAT = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z")


def add_log_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("log").add_argument
    add("-v", "--verbose", "--log-verbose", action="store_true", help="log more, and show llama.cpp's log")
    add("--log-file", metavar="FILE", help="also append the log to this file, with times")
    add("--log-disable", action="store_true", help="keep the log off standard error")


@contextmanager
def logging_as_asked(args: argparse.Namespace, on_stderr: logging.Handler, *others: str) -> Iterator[None]:
    """Sends our log, and that of the loggers named in `others`, where the flags say."""
    handlers = [] if args.log_disable else [on_stderr]
    file = None
    with ExitStack() as undo:
        if args.log_file is not None:
            file = logging.FileHandler(args.log_file, encoding="utf-8", errors="backslashreplace")
            file.setFormatter(_FILE_FORMAT)
            undo.callback(file.close)
            handlers.append(file)
        for logger in log, *map(logging.getLogger, others):
            undo.callback(setattr, logger, "handlers", logger.handlers)
            logger.handlers = handlers or [logging.NullHandler()]
        if args.verbose:
            undo.callback(log.setLevel, log.level)
            log.setLevel(logging.DEBUG)
            if not args.log_disable:
                os.environ["PYDFLASH_VERBOSE"] = "1"
        try:
            yield
        except Exception as error:
            if file:  # The command itself tells standard error.
                file.handle(logging.makeLogRecord({"msg": f"error: {explain(error)}"}))
            raise
