"""The user's cache: converted models, and a marker for each file that passed a check."""

import atexit
import errno
import fcntl
import functools
import hashlib
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydflash.errors import ModelError
from pydflash.formats.files import is_public, state
from pydflash.formats.header import read_header

# Raise this whenever the same source would convert to different bytes.
_CONVERTER_REVISION = 2

_passed: set[Path] = set()


def cache_dir() -> Path:
    """`$PYDFLASH_CACHE`, else `$XDG_CACHE_HOME/pydflash`, else `~/.cache/pydflash`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pydflash")
    return Path(os.path.expanduser(os.environ.get("PYDFLASH_CACHE") or default))


def cached(source: Path, label: str, variant: str, build: Callable[[Path], None]) -> Path:
    """The cached conversion of `source`. `build` writes it, atomically, if it is missing or stale."""
    entry = f"{re.sub(r'[^A-Za-z0-9_-]', '_', label)[:64]}-{_digest(str(source.resolve()), variant)}"
    path = cache_dir() / "models" / f"{entry}-{_digest(_CONVERTER_REVISION, state(source))}.gguf"
    if _is_whole(path):
        if not is_public(source):  # Its folder may have been closed to others since.
            with suppress(OSError):
                _close_to_others(path)
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        message = f"cannot write to {path.parent} ({error.strerror}), so every run converts {label} again"
        warnings.warn(f"{message}; set PYDFLASH_CACHE to another folder", stacklevel=2)
        path = temporary_folder() / path.name
    try:
        _build_once(path, entry, build)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        message = f"{path.parent} has no room for {label} ({error.strerror})"
        raise OSError(error.errno, f"{message}; free some, or set PYDFLASH_CACHE to another folder") from None
    return path


def _build_once(path: Path, entry: str, build: Callable[[Path], None]) -> None:
    with open(path.with_name(f"{entry}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The kernel releases it if this process is killed.
        if not _is_whole(path):
            # Conversions of earlier states of the source, and what a killed process left.
            for stale in path.parent.glob(f"{entry}-*"):
                stale.unlink()
            build(path)


def _close_to_others(path: Path) -> None:
    if path.stat().st_mode & 0o077:  # Any chmod changes the file's state, which would repeat its checks.
        path.chmod(0o600)


def check_once(check: Callable[[], None], *sources: Path) -> None:
    """Calls `check`, unless it has already passed with these files as they are now."""
    marker = cache_dir() / "checked" / _digest([(str(path.resolve()), state(path)) for path in sources])
    if marker in _passed or os.path.exists(marker):
        return
    check()
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    except OSError:
        _passed.add(marker)


def _is_whole(path: Path) -> bool:
    try:
        read_header(path)
    except (OSError, ModelError):
        return False
    return True


@functools.cache
def temporary_folder() -> Path:
    """A private folder that lasts as long as the process."""
    folder = tempfile.mkdtemp(prefix="pydflash-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]
