"""Reads a GGUF file's keys and tensors.

The gguf package's reader builds an array object for each string and trusts each count, so it takes many
seconds over a real vocabulary and has no bound on a damaged file.
"""

import math
import os
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np

from pydflash.errors import ModelError
from pydflash.formats.model import Array, Keys, Model, Tensor, Type, row_runs

MAX_ENTRIES = 1 << 16
MAX_ITEMS = 1 << 22
MAX_STRING = 1 << 26

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_NOT_WEIGHTS = (Type.I8, Type.I16, Type.I32, Type.F64, Type.Q8_1, Type.Q8_K)


class _Header:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.items_left = MAX_ITEMS
        if file.read(4) != b"GGUF":
            raise ModelError("not a GGUF file")
        if (version := self.scalar("I")) not in (2, 3):
            raise ModelError(f"GGUF version {version} is not supported")
        self.tensor_count = self.count("tensors", MAX_ENTRIES)
        self.key_count = self.count("keys", MAX_ENTRIES)

    def read(self, size: int) -> bytes:
        if len(data := self.file.read(size)) < size:
            raise ModelError("the GGUF header is truncated")
        return data

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.read(struct.calcsize(code)))[0]

    def count(self, what: str, limit: int) -> int:
        if (count := int.from_bytes(self.read(8), "little")) > limit:
            raise ModelError(f"the GGUF header claims {count} {what}; the limit is {limit}")
        return count

    def string(self) -> str:
        return self.read(self.count("bytes in a string", MAX_STRING)).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY or (kind := self.scalar("I")) == _ARRAY:
            raise ModelError(f"GGUF value type {kind} is not supported here")
        count = self.count("array items", self.items_left)
        self.items_left -= count
        if kind in _SCALARS:
            return np.frombuffer(self.read(count * struct.calcsize(_SCALARS[kind])), _SCALARS[kind]).tolist()
        return [self.value(kind) for _ in range(count)]

    def keys(self) -> Iterator[tuple[str, Any]]:
        return ((self.string(), self.value(self.scalar("I"))) for _ in range(self.key_count))

    def tensor(self) -> tuple[str, tuple[int, ...], Type, int]:
        name = self.string()
        if not 1 <= (axes := self.scalar("I")) <= 4:
            raise ModelError(f"tensor {name} has {axes} axes")
        shape = tuple(reversed([self.scalar("Q") for _ in range(axes)]))
        if (kind := self.scalar("I")) not in gguf.GGML_QUANT_SIZES or kind in _NOT_WEIGHTS:
            raise ModelError(f"tensor {name} has ggml type {kind}, which is not supported")
        if 0 in shape or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise ModelError(f"tensor {name} of type {Type(kind).name} cannot have shape {list(shape)}")
        return name, shape, Type(kind), self.scalar("Q")


def read_architecture(path: Path) -> object:
    """Reads no further than that key, which as a rule is the first."""
    with open(path, "rb") as file:
        return next((value for key, value in _Header(file).keys() if key == "general.architecture"), None)


def read_keys(path: Path) -> Keys:
    with open(path, "rb") as file:
        return dict(_Header(file).keys())


def read_gguf(path: Path) -> Model:
    with open(path, "rb") as file:
        header = _Header(file)
        keys = dict(header.keys())
        entries = [header.tensor() for _ in range(header.tensor_count)]
        header_size, file_size = file.tell(), os.fstat(file.fileno()).st_size
    alignment = keys.pop("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise ModelError(f"general.alignment must be a power of two, not {alignment!r}")
    tensors: dict[str, Tensor] = {}
    for name, shape, kind, offset in entries:
        start = header_size + -header_size % alignment + offset
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        if start + size > file_size:
            raise ModelError(f"the file is truncated: tensor {name} ends past its {file_size} bytes")
        if name in tensors:
            raise ModelError(f"tensor {name} appears twice")
        tensors[name] = Tensor(shape, kind, partial(_pieces, path, start, size, shape))
    return Model(str(keys.pop("general.architecture", "")), keys, tensors)


def _pieces(path: Path, start: int, size: int, shape: tuple[int, ...]) -> Iterator[Array]:
    for rows in row_runs(shape):
        first, end = rows.start * size // shape[0], rows.stop * size // shape[0]
        yield np.fromfile(path, np.uint8, end - first, offset=start + first)
