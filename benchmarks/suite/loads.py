"""What the checks add to a model's first load, and that the second load is spared them."""

import mmap
import os
import tempfile
import time
from pathlib import Path

import pydflash
from pydflash import formats

from .cases import Figures, Measure
from .worker import Worker


def first_and_second_load(worker: Worker, target: Path, device: str, threads: int | None) -> Figures:
    """`probe` is the probe load in a child process, and `load` is the rest, with the check against llama.cpp.

    The two loads differ only in that check, so `check` is the difference of their times.
    """
    with target.open("rb") as file:  # Neither load should wait for the disk.
        mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ).close()
    loads, verdicts = [], []
    with tempfile.TemporaryDirectory() as cache:
        for number in 1, 2:
            worker.close()
            probe, load = worker.call(_load, target, cache, device, threads)
            worker.close()
            yield Measure("probe", (number,)), probe
            yield Measure("load", (number,)), load
            loads.append(load)
            verdicts.append({path: path.stat().st_mtime_ns for path in Path(cache).glob("checked/logits-*")})
    if not verdicts[0]:
        raise RuntimeError("the first load did not check the model against llama.cpp")
    if verdicts[0] != verdicts[1]:
        raise RuntimeError("the second load checked the model again")
    yield Measure("check"), loads[0] - loads[1]


def _load(target: Path, cache: str, device: str, threads: int | None) -> tuple[float, float]:
    os.environ["PYDFLASH_CACHE"] = cache
    pydflash.devices()  # A GPU's driver starts here, in a time that varies.
    start = time.perf_counter()
    formats.resolve_target(target)
    probed = time.perf_counter()
    with pydflash.Generator(target, False, device=device, n_threads=threads, n_ctx=1024):
        return 1e3 * (probed - start), 1e3 * (time.perf_counter() - probed)
