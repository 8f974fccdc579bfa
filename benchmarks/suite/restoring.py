"""Saves a conversation through llama-server's routes, and restores it from disk in a new server."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from .cases import OWN_TOKENS, Figures, Measure
from .servers import Client

_NAME = "conversation.bin"


def save_and_restore(serve: Callable[[], AbstractContextManager[Client]], folder: Path, size: int) -> Figures:
    """`serve` starts a server whose --slot-save-path is the empty `folder`."""
    with serve() as client:
        prompt, next_turn = client.tokens(size), client.tokens(OWN_TOKENS)
        yield Measure("prompt", (size,)), client.first_tokens([prompt])[0]
        yield Measure("save", (size,)), client.slot_action("save", _NAME)

    files = list(folder.iterdir())
    yield Measure("file", (size,)), sum(file.stat().st_size for file in files) / 2**20
    yield Measure("disk", (size,)), sum(map(_time_to_read, files))

    with serve() as client:
        for file in files:
            _evict(file)
        restoring = client.slot_action("restore", _NAME)
        answering, read = client.first_tokens([prompt + next_turn])
        yield Measure("restore", (size,)), restoring + answering
        yield Measure("read", (size,)), read


def _evict(path: Path) -> None:
    """Takes the file out of the page cache, so that the next reader waits for the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _time_to_read(path: Path) -> float:
    _evict(path)
    start, buffer = time.perf_counter(), bytearray(1 << 24)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return 1e3 * (time.perf_counter() - start)
