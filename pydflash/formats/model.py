"""A model between reading and writing: GGUF keys, and tensors that are read a piece at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from pydflash.errors import ModelError
from pydflash.formats.config import Keys

Array = NDArray[Any]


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

    @property
    def nbytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type))

    def floats(self) -> Iterator[Array]:
        """The pieces as float32 [rows, columns]."""
        row_bytes = self.nbytes // math.prod(self.shape[:-1])
        for piece in self.pieces():
            with np.errstate(all="ignore"):
                rows = gguf.dequantize(_bytes(piece).reshape(-1, row_bytes), self.type)
            yield rows

    def read(self) -> Array:
        if self.type == Type.I64:
            return np.concatenate([piece.view(np.int64) for piece in self.pieces()]).reshape(self.shape)
        return np.concatenate(list(self.floats())).reshape(self.shape)

    def transposed_heads(self, rows: int, columns: int) -> "Tensor":
        """Transposes each head's rows as a [rows, columns] grid, which maps one rope layout to the other."""

        def pieces() -> Iterator[Array]:
            head = (rows, columns, self.nbytes // self.shape[0])
            left = np.empty(0, np.uint8)
            for piece in self.pieces():
                data = np.concatenate([left, _bytes(piece)])
                whole, left = np.split(data, [data.size - data.size % math.prod(head)])
                if whole.size:
                    yield _bytes(whole.reshape(-1, *head).swapaxes(1, 2))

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


def take(tensors: dict[str, Tensor], name: str, shape: tuple[int, ...], *, padded: bool = False) -> Tensor:
    """Removes and returns a tensor that must have this shape, or more rows if it may be `padded`."""
    if name not in tensors:
        raise ModelError(f"tensor {name} is missing")
    tensor = tensors.pop(name)
    if tensor.shape != shape and not (padded and tensor.shape[1:] == shape[1:] and tensor.shape > shape):
        raise ModelError(
            f"tensor {name} has shape {list(tensor.shape)}, but the config implies {list(shape)}"
        )
    if (tensor.type == Type.I64) != (name == "d2t"):
        raise ModelError(f"tensor {name} cannot have type {tensor.type.name}")
    return tensor


def refuse_rest(tensors: dict[str, Tensor]) -> None:
    if tensors:
        more = f" (and {len(tensors) - 1} more)" if len(tensors) > 1 else ""
        raise ModelError(f"tensor {min(tensors)}{more} is unknown, or the config has no place for it")


def _bytes(piece: Array) -> Array:
    return np.ascontiguousarray(piece).view(np.uint8).ravel()
