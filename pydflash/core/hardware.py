"""This build's options, and the devices that it can use on this machine."""

import os
from dataclasses import dataclass

from pydflash import _native
from pydflash.errors import warn


@dataclass(frozen=True)
class Device:
    name: str
    """What `device=` takes: "cpu", "cuda:0", ..."""
    description: str
    memory_free: int
    memory_total: int
    fused: bool
    """Whether the heads have kernels of their own for it."""


def devices() -> list[Device]:
    """The CPU, then the GPUs."""
    return [Device(d.name, d.description, *d.free_and_total_memory(), d.fused) for d in _native.devices()]


def build_info() -> dict[str, str]:
    """The versions of llama.cpp and ggml, the CPU code in use, and the CUDA architectures."""
    return _native.build_info()


def gpu_problem() -> str | None:
    """Why a GPU is left out, or none is in use, with the remedy."""
    return _native.gpu_problem()


def warn_of_unused_gpu(asked: str, chosen: str) -> None:
    """Says so when "auto" has ended on the CPU of a machine that has an NVIDIA GPU."""
    if asked != "auto" or chosen != "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    if _has_nvidia_driver() and (problem := gpu_problem()):
        warn(f"running on the CPU, since {problem}", RuntimeWarning)


def _has_nvidia_driver() -> bool:
    return os.path.exists("/dev/nvidiactl") or os.path.exists("/usr/lib/wsl/lib/libcuda.so.1")
