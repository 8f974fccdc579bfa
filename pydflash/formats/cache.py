"""The user's cache of converted models."""

import fcntl
import hashlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

# Raise this whenever the same source would convert to different bytes.
_CONVERTER_REVISION = 1


def cache_dir() -> Path:
    """`$PYDFLASH_CACHE`, else `$XDG_CACHE_HOME/pydflash`, else `~/.cache/pydflash`."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pydflash")
    return Path(os.environ.get("PYDFLASH_CACHE") or default).expanduser()


def cached(source: Path, label: str, variant: str, build: Callable[[Path], None]) -> Path:
    """The file that `build` writes, atomically, from `source` as it is now. It is built at most once."""
    entry = f"{re.sub(r'[^A-Za-z0-9_-]', '_', label)[:64]}-{_digest(str(source.resolve()), variant)}"
    path = cache_dir() / "models" / f"{entry}-{_digest(_CONVERTER_REVISION, _state(source))}.gguf"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name(f"{entry}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The kernel releases it if this process is killed.
        if not path.exists():
            # Conversions of earlier states of the source, and what a killed process left.
            for stale in path.parent.glob(f"{entry}-*"):
                stale.unlink()
            print(f"converting {label}, once, into {path.parent}", file=sys.stderr)
            build(path)
    return path


def _state(source: Path) -> list[tuple[str, int, int, int]]:
    files = sorted(source.iterdir()) if source.is_dir() else [source]
    stats = [(file.name, file.stat()) for file in files if file.is_file()]
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]
