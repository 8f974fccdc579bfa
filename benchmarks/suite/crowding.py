"""Makes a large GPU look like a smaller one, by taking the rest of its memory."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from .worker import Worker

_held: list[object] = []


@contextmanager
def with_free_memory(device: str, gib: int | None, timeout: float) -> Iterator[None]:
    """Another process holds the memory, so that a server pays for its own start of CUDA."""
    with closing(Worker(timeout)) as holder:
        if gib and device != "cpu":
            holder.call(_hold, device, gib)
        yield


def _hold(device: str, gib: int) -> None:
    import torch

    free, _ = torch.cuda.mem_get_info(device)
    if free < gib << 30:
        raise RuntimeError(f"{device} has only {free / 2**30:.1f} GiB free, and the case needs {gib}")
    _held.append(torch.empty(free - (gib << 30), dtype=torch.uint8, device=device))
