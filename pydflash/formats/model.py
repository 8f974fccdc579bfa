"""A model between reading and writing: GGUF keys, and tensors that are read a piece at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from pydflash.errors import ModelError

Array = NDArray[Any]
Keys = dict[str, Any]

_PIECE_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    type: Type
    pieces: Callable[[], Iterable[Array]]
    """Yields runs of whole rows in order, as they are stored."""

    @staticmethod
    def of(array: Array) -> "Tensor":
        """A tensor of float32 or int64 values that are already in memory."""
        return Tensor(array.shape, Type.I64 if array.dtype == np.int64 else Type.F32, lambda: [array])

    def floats(self) -> Iterator[Array]:
        """The pieces as float32 [rows, columns]."""
        for piece in self.pieces():
            row_bytes = gguf.quant_shape_to_byte_shape(self.shape, self.type)[-1]
            yield gguf.dequantize(
                np.ascontiguousarray(piece).view(np.uint8).reshape(-1, row_bytes), self.type
            )

    def read(self) -> Array:
        if self.type == Type.I64:
            return np.concatenate([piece.view(np.int64) for piece in self.pieces()]).reshape(self.shape)
        return np.concatenate(list(self.floats())).reshape(self.shape)

    def transposed_heads(self, rows: int, columns: int) -> "Tensor":
        """Transposes each head's rows as a [rows, columns] grid, which maps one rope layout to the other."""

        def pieces() -> Iterator[Array]:
            heads = self.read().reshape(-1, rows, columns, *self.shape[1:])
            yield gguf.quantize(heads.swapaxes(1, 2).reshape(self.shape), self.type)

        return Tensor(self.shape, self.type, pieces)


@dataclass
class Model:
    architecture: str
    keys: Keys
    tensors: dict[str, Tensor]


def row_runs(shape: tuple[int, ...]) -> Iterator[slice]:
    """Cuts the first axis into pieces small enough to convert in little memory."""
    step = max(1, _PIECE_ELEMENTS // math.prod(shape[1:])) if len(shape) > 1 else shape[0]
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


@contextmanager
def naming(source: Path) -> Iterator[None]:
    """Puts the path in front of any ModelError raised inside."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{source}: {error}") from error.__cause__
