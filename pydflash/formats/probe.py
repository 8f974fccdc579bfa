"""A probe load of a target in a child process, because llama.cpp aborts on some broken files.

The child runs this very file, so nothing but the standard library is imported at the top.
"""

import os
import resource
import signal
import subprocess
import sys
import types
from pathlib import Path

SECONDS = 60
MEMORY = 768 << 20

_PACKAGE = Path(__file__).parents[1]


def probe_load(
    path: Path, extension: Path, draft: Path | None = None, projector: Path | None = None
) -> str | None:
    """What went wrong, if anything. `extension` is the file of `pydflash._native`."""
    command = [sys.executable, "-P", "-S", __file__, str(extension.parent), str(path)]
    command += [str(draft or ""), str(projector or "")]
    # Without these, ggml starts gdb when it aborts, and every probe waits for the GPU's driver to load.
    environment = os.environ | {"GGML_NO_BACKTRACE": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYDFLASH_KERNELS"] = (
        "on"  # Then it builds both engines' graphs, so its result holds for both.
    )
    try:
        child = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"llama.cpp did not finish a probe load in {SECONDS} seconds"
    if child.returncode == 0:
        return None
    if child.stdout:
        return " ".join(child.stdout.decode(errors="replace").split())
    ending = signal.strsignal(-child.returncode) if child.returncode < 0 else f"status {child.returncode}"
    last_line = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
    return ": ".join([f"llama.cpp did not survive a probe load ({ending})", *map(str.strip, last_line)])


def _child(extension_folder: str, path: str, draft: str, projector: str) -> None:
    # A bare package spares the child pydflash's own imports, NumPy among them.
    package = sys.modules["pydflash"] = types.ModuleType("pydflash")
    package.__path__ = [extension_folder, str(_PACKAGE)]
    from pydflash._native import TargetOptions, check_target, dry_run

    _limit(resource.RLIMIT_CORE, 0)
    if (usage := Path("/proc/self/statm")).exists():
        used = int(usage.read_text().split()[5]) * resource.getpagesize()
        # mtmd allocates a projector's weights even where it does not read them.
        weights = Path(projector).stat().st_size if projector else 0
        _limit(resource.RLIMIT_DATA, used + weights + MEMORY)
    options = TargetOptions()
    options.device, options.n_ctx, options.n_threads = "cpu", 64, 1
    options.set_mmproj(projector)
    try:
        dry_run(path, draft, options) if draft or projector else check_target(path)
    except (ValueError, RuntimeError, MemoryError) as error:
        sys.stdout.buffer.write(str(error).removeprefix(f"{path}: ").encode(errors="replace"))
        sys.exit(1)


def _limit(kind: int, value: int) -> None:
    soft, hard = resource.getrlimit(kind)
    if soft == resource.RLIM_INFINITY or soft > value:
        resource.setrlimit(kind, (value, hard))


if __name__ == "__main__":
    _child(*sys.argv[1:])
