"""Progress bars on standard error. Only a terminal gets them, and each is wiped when it ends."""

import sys
from collections.abc import Iterable
from typing import Any


def shows_progress() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def progress_bar(label: str, unit: str, items: Iterable[Any] | None = None, **options: Any) -> Any:
    """A tqdm bar, which takes the `options`."""
    from tqdm import tqdm  # Imported here, since it would slow every other start.

    return tqdm(items, desc=label, unit=f" {unit}", leave=False, disable=not shows_progress(), **options)
