"""Reads the header of a GGUF model, whole or split, in bounded time and memory.

`gguf.GGUFReader` (0.19) meets neither limit, so it is not used. It makes NumPy arrays for each string: over
a vocabulary of Qwen's size it takes 8 s and 460 MB, where this takes 0.08 s. And it trusts each count, so a
49-byte file that claims a list of 2**40 items keeps it looping.
"""

import math
import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydflash.errors import ModelError
from pydflash.formats.config import Config, Keys
from pydflash.formats.files import parts, refuse_placeholder

MAX_BYTES = 1 << 27
MAX_ENTRIES = 1 << 14
MAX_ITEMS = 1 << 22
MAX_STRINGS = 1 << 21
MAX_NAME = 256

# The pinned ggml's types that weights can have, some newer than the gguf package: name, block, bytes a block.
# fmt: off
TYPES = {
    0: ("F32", 1, 4),         1: ("F16", 1, 2),         30: ("BF16", 1, 2),       26: ("I32", 1, 4),
    27: ("I64", 1, 8),        2: ("Q4_0", 32, 18),      3: ("Q4_1", 32, 20),      6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),      8: ("Q8_0", 32, 34),      10: ("Q2_K", 256, 84),    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),   13: ("Q5_K", 256, 176),   14: ("Q6_K", 256, 210),   16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),  18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50),   20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),  22: ("IQ2_S", 256, 82),   23: ("IQ4_XS", 256, 136), 29: ("IQ1_M", 256, 56),
    34: ("TQ1_0", 256, 54),   35: ("TQ2_0", 256, 66),   39: ("MXFP4", 32, 17),    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),    42: ("Q2_0", 64, 18),     43: ("F8_E4M3", 1, 1),
}
# fmt: on
_ID_TABLES = {"I64": "d2t", "I32": "tid2eid.weight"}

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q").unpack_from


class Entry(NamedTuple):
    """A tensor, and where its bytes lie."""

    shape: tuple[int, ...]
    type: str
    nbytes: int
    file: Path
    start: int


@dataclass
class Header:
    architecture: str
    keys: Keys
    tensors: dict[str, Entry]


def read_header(path: Path, *, vocabulary: bool = False) -> Header:
    """Every tensor is known to lie inside its file. Only with `vocabulary` are lists of strings kept.

    Without it each is a `range` of the same length.
    """
    files = parts(path)
    keys, tensors = _read_part(files[0], vocabulary)
    split = Config(keys)
    if (count := split.integer("split.count", 1, low=0) or 1) != len(files):
        raise ModelError(
            f"split.count is {count}, but the name says {len(files)}, as in -00001-of-00003.gguf"
        )
    for number, file in enumerate(files[1:], 1):
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing: it is part {number + 1} of {count}")
        try:
            own_keys, more = _read_part(file, vocabulary=False)
            if own_keys.get("split.no") != number or more.keys() & tensors.keys():
                raise ModelError(f"it is not part {number + 1} of this model")
        except ModelError as error:
            raise ModelError(f"{file.name}: {error}") from None
        tensors |= more
    if (expected := split.integer("split.tensors.count", len(tensors), low=0)) != len(tensors):
        raise ModelError(f"split.tensors.count is {expected}, but there are {len(tensors)} tensors")
    keys = {key: value for key, value in keys.items() if not key.startswith("split.")}
    return Header(split.text("general.architecture"), keys, tensors)


def is_cut_short(start: bytes) -> bool:
    """Whether these first bytes of a file are sound so far, and the header goes on after them."""
    try:
        _Parser(start).header(vocabulary=False)
    except struct.error:
        return True
    except (ModelError, OverflowError):
        pass
    return False


def _read_part(path: Path, vocabulary: bool) -> tuple[Keys, dict[str, Entry]]:
    refuse_placeholder(path)
    size = path.stat().st_size
    with (
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), min(size, MAX_BYTES), prot=mmap.PROT_READ) as data,
    ):
        parser = _Parser(data)
        try:
            keys, entries = parser.header(vocabulary)
        except (struct.error, OverflowError):
            cause = "is cut short or damaged" if size <= MAX_BYTES else f"runs past {MAX_BYTES >> 20} MiB"
            raise ModelError(f"the GGUF header {cause}") from None
    alignment = Config(keys).integer("general.alignment", 32)
    if alignment.bit_count() != 1:
        raise ModelError(f"general.alignment must be a power of two, not {alignment}")

    tensors: dict[str, Entry] = {}
    first = start = parser.at + -parser.at % alignment
    for name, shape, kind, offset in entries:
        if name in tensors:
            raise ModelError(f"tensor {name} appears twice")
        type, nbytes = _storage(name, shape, kind)
        if first + offset != start:
            raise ModelError(f"tensor {name} does not start where the one before it ends")
        if start + nbytes > size:
            raise ModelError(f"the file is truncated: tensor {name} ends past its {size} bytes")
        tensors[name] = Entry(shape, type, nbytes, path, start)
        start += nbytes + -nbytes % alignment
    return keys, tensors


def _storage(name: str, shape: tuple[int, ...], kind: int) -> tuple[str, int]:
    if kind not in TYPES:
        raise ModelError(f"tensor {name} has ggml type {kind}, which is not supported")
    type, block, block_bytes = TYPES[kind]
    if not name.endswith(_ID_TABLES.get(type, "")):
        raise ModelError(f"tensor {name} cannot have type {type}")
    if 0 in shape or shape[-1] % block:
        raise ModelError(f"tensor {name} of type {type} cannot have shape {list(shape)}")
    return type, math.prod(shape) // block * block_bytes


class _Parser:
    """Reading past the end raises struct.error or OverflowError."""

    def __init__(self, data: mmap.mmap | bytes) -> None:
        self.data = data
        self.at = 0
        self.items_left = {"numbers in lists": MAX_ITEMS, "strings in lists": MAX_STRINGS}

    def header(self, vocabulary: bool) -> tuple[Keys, list[tuple[str, tuple[int, ...], int, int]]]:
        if self.data[:4] != b"GGUF":
            raise ModelError("this is not a GGUF file")
        if (version := self.numbers("4sI")[1]) not in (2, 3):
            raise ModelError(f"GGUF version {version} is not supported")
        tensor_count, key_count = self.count("tensors", MAX_ENTRIES), self.count("keys", MAX_ENTRIES)
        keys: Keys = {}
        for _ in range(key_count):
            if (key := self.name()) in keys:
                raise ModelError(f"the key {key} appears twice")
            keys[key] = self.value(key, skip=not vocabulary)
        return keys, [self.tensor() for _ in range(tensor_count)]

    def numbers(self, layout: str) -> tuple[Any, ...]:
        start = self.at
        self.at += struct.calcsize(f"<{layout}")
        return struct.unpack_from(f"<{layout}", self.data, start)

    def count(self, what: str, limit: int) -> int:
        if (count := int(self.numbers("Q")[0])) > limit:
            raise ModelError(f"the GGUF header claims {count} {what}; the limit is {limit}")
        return count

    def string(self, limit: int = MAX_BYTES) -> str:
        return str(self.numbers(f"{self.count('bytes in a string', limit)}s")[0], errors="replace")

    def name(self) -> str:
        if not (name := self.string(MAX_NAME)).isprintable() or not name:
            raise ModelError(f"the GGUF header is damaged: {name!r} is not a name")
        return name

    def value(self, key: str, skip: bool) -> Any:
        (kind,) = self.numbers("I")
        if kind == _STRING:
            return self.string()
        if kind in _SCALARS:
            return self.numbers(_SCALARS[kind])[0]
        if kind != _ARRAY or (kind := self.numbers("I")[0]) not in (_STRING, *_SCALARS):
            raise ModelError(f"the key {key} has the unknown GGUF type {kind}")
        what = "strings in lists" if kind == _STRING else "numbers in lists"
        count = self.count(what, self.items_left[what])
        self.items_left[what] -= count
        if kind == _STRING:
            return self.strings(count, skip)
        return list(self.numbers(f"{count}{_SCALARS[kind]}"))

    def strings(self, count: int, skip: bool) -> Sequence[Any]:
        """The one hot loop: a vocabulary has up to a million strings."""
        data, at, strings = self.data, self.at, []
        for _ in range(count):
            start = at + 8
            at = start + _LENGTH(data, at)[0]
            if not skip:
                strings.append(data[start:at].decode(errors="replace"))
        self.numbers(f"{at - self.at}x")
        return range(count) if skip else strings

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self.name()
        if not 1 <= (axes := self.numbers("I")[0]) <= 4:
            raise ModelError(f"tensor {name} has {axes} axes")
        *shape, kind, offset = self.numbers(f"{axes}QIQ")
        return name, tuple(reversed(shape)), kind, offset
