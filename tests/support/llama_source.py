"""Where the build has put the pinned llama.cpp. Tests read its templates and flags in place."""

import os
import re
from pathlib import Path

_PIN = (Path(__file__).parents[2] / "ggml" / "pin.cmake").read_text()
_CACHES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
_CACHE = Path(os.environ.get("PYDFLASH_CACHE") or _CACHES / "pydflash")

LLAMA_SOURCE = Path(
    os.environ.get("PYDFLASH_LLAMA_SOURCE")
    or _CACHE / "build" / f"llama.cpp-{re.search(r'pin_commit ([0-9a-f]+)', _PIN)[1]}"
)
