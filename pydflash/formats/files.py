"""Checks a model's files before they are parsed: their parts, their state, and failed downloads."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from stat import S_IROTH, S_IXOTH

from pydflash.errors import ModelError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.\w+$)")
_PLACEHOLDERS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
    b"<!doctype html": "a web page; download the file itself",
}


def part_names(name: str) -> list[str]:
    """Every part of a file that is named like `model-00002-of-00003.gguf`."""
    if (match := _PART.search(name)) is None:
        return [name]
    # A few publishers count from 0; their parts are taken as they are listed.
    numbers = sorted({int(match[1]), *range(1, int(match[2]) + 1)})
    return [_PART.sub(f"-{number:05}-of-{match[2]}", name) for number in numbers]


def parts(path: Path) -> list[Path]:
    return [path.with_name(name) for name in part_names(path.name)]


def state(source: Path) -> list[tuple[str, int, int, int]]:
    """A value that changes whenever a file of the model does."""
    stats = [(file.name, file.stat()) for file in _files(source)]
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def is_public(source: Path) -> bool:
    """Whether every user of this machine can read all files of the model."""
    files = [file.resolve() for file in _files(source)]
    folders = {folder for file in files for folder in file.parents}
    readable = all(file.stat().st_mode & S_IROTH for file in files)
    return readable and all(folder.stat().st_mode & S_IXOTH for folder in folders)


def _files(source: Path) -> list[Path]:
    return [
        file for file in (sorted(source.iterdir()) if source.is_dir() else parts(source)) if file.is_file()
    ]


def refuse_placeholder(path: Path) -> None:
    with open(path, "rb") as file:
        start = file.read(32).lower()
    if not start:
        raise ModelError(f"{path.name} is empty")
    for mark, meaning in _PLACEHOLDERS.items():
        if start.startswith(mark):
            raise ModelError(f"{path.name} is {meaning}")


@contextmanager
def written_whole(path: Path, *, private: bool) -> Iterator[Path]:
    """A file to write, which takes the place of `path` if nothing is raised.

    Only its owner can read a `private` file, from the moment that it is created.
    """
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.touch(0o600 if private else 0o666)
        yield partial
        with open(partial, "rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # A failed write names no file.
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def naming(source: Path) -> Iterator[None]:
    """Puts the path in front of any ModelError raised inside."""
    try:
        yield
    except ModelError as error:
        raise type(error)(f"{source}: {error}") from error.__cause__
