"""A GGUF file as a model that can be written again."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from gguf import GGMLQuantizationType as Type

from pydflash.errors import ModelError
from pydflash.formats.header import Entry, Header
from pydflash.formats.model import Array, Model, Tensor, row_runs


def from_header(header: Header) -> Model:
    # The writer sets these itself.
    keys = {k: v for k, v in header.keys.items() if k not in ("general.architecture", "general.alignment")}
    return Model(header.architecture, keys, {name: _tensor(name, e) for name, e in header.tensors.items()})


def _tensor(name: str, entry: Entry) -> Tensor:
    if entry.type not in Type.__members__:
        raise ModelError(f"tensor {name} has type {entry.type}, which the installed gguf package cannot read")
    return Tensor(entry.shape, Type[entry.type], partial(_pieces, entry))


def _pieces(entry: Entry) -> Iterator[Array]:
    for rows in row_runs(entry.shape):
        first, end = (row * entry.nbytes // entry.shape[0] for row in (rows.start, rows.stop))
        yield np.fromfile(entry.file, np.uint8, end - first, offset=entry.start + first)
