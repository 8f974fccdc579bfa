"""What the target's pass costs on this machine, kept between runs so that `auto` need not try again."""

import contextlib
import json
import math
import os
import time
from pathlib import Path

from pydflash import _native
from pydflash._version import __version__
from pydflash.formats.cache import note_path

_SECONDS_BETWEEN_SAVES = 30


class SavedCosts:
    """The file only saves a few trial rounds, so one that cannot be read or written is done without."""

    def __init__(self, engine: _native.Generator, target: Path, options: _native.TargetOptions) -> None:
        info = engine.info
        settings = [options.n_threads, options.n_gpu_layers, options.cache_type_k, options.cache_type_v]
        machine = [__version__, info.device, info.device_description, info.kernels, os.cpu_count()]
        self._path = note_path("costs", target, machine + settings)
        self._saved_at = -math.inf
        with contextlib.suppress(OSError, ValueError, TypeError):
            engine.restore_pass_costs(dict(json.loads(self._path.read_bytes())))

    def save(self, engine: _native.Generator, *, now: bool = False) -> None:
        if not now and time.monotonic() - self._saved_at < _SECONDS_BETWEEN_SAVES:
            return
        if costs := engine.pass_costs():
            self._saved_at = time.monotonic()
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_text(json.dumps(list(costs.items())))
