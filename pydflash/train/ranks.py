"""The processes of a run under `torchrun`. A lone process is rank 0 of 1."""

import os
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import distributed

T = TypeVar("T")


class Ranks:
    def __init__(self, device: str) -> None:
        """Uses the caller's process group, or starts the one that `torchrun` has described."""
        self.rank, self.count = 0, 1
        self._owns_group = not distributed.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1
        if self._owns_group:
            distributed.init_process_group("gloo" if device == "cpu" else "nccl")
        if distributed.is_initialized():
            self.rank, self.count = distributed.get_rank(), distributed.get_world_size()
            self._host_group = distributed.new_group(backend="gloo")

    def close(self) -> None:
        if self._owns_group:
            distributed.destroy_process_group()

    def of_first(self, value: T) -> T:
        """Rank 0's value, in every rank."""
        box = [value]
        if self.count > 1:
            distributed.broadcast_object_list(box, 0, self._host_group)
        return box[0]

    def largest(self, *values: float) -> list[float]:
        """Each value's maximum over the ranks."""
        numbers = torch.tensor(values, dtype=torch.float64)
        if self.count > 1:
            distributed.all_reduce(numbers, distributed.ReduceOp.MAX, self._host_group)
        return list(numbers.tolist())

    def average(self, tensors: Iterable[torch.Tensor]) -> None:
        """In place."""
        if self.count > 1:
            for work in [
                distributed.all_reduce(tensor.div_(self.count), async_op=True) for tensor in tensors
            ]:
                work.wait()
