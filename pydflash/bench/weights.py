"""Random weight matrices of any size and ggml type, made in milliseconds."""

import math
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from pydflash.arrays import Quantized, quantize
from pydflash.bench.machine import Machine
from pydflash.formats import header

_FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_POOL = 4096

# ggml's quantisers for these need an importance matrix, or seconds to start.
_CODEBOOK_TYPES = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")
# Rounding to these changes the standard deviation.
_COARSE_TYPES = ("q1_0", "q2_0", "tq1_0", "tq2_0")

# The weights and the bytes of a block, for each weight type.
BLOCKS = {
    name.lower(): (weights, size)
    for name, weights, size in header.TYPES.values()
    if name not in ("I32", "I64")
}
TYPES = tuple(BLOCKS)


def random_rows(rng: np.random.Generator, rows: int, width: int, type: str, scale: float) -> Quantized:
    """Rows in any type, whose weights have a standard deviation of about `scale`."""
    if type not in _CODEBOOK_TYPES:
        values = rng.standard_normal((rows, width), np.float32) * np.float32(scale)
        if type in _COARSE_TYPES:
            values *= scale / quantize(values, type).dequantize().std()
        return quantize(values, type)
    blocks = rng.integers(256, size=(rows * width // 256, BLOCKS[type][1]), dtype=np.uint8)
    _set_scales(blocks, type, 1)
    _set_scales(blocks, type, scale / Quantized(blocks[:256], type).dequantize().std())
    return Quantized(blocks.reshape(rows, -1), type)


def _set_scales(blocks: np.ndarray, type: str, scale: float) -> None:
    words, bits = blocks.view(np.uint16), np.array(scale, np.float16).view(np.uint16)
    if type == "iq1_m":  # the top nibbles of its last four words hold its scale
        words[:, -4:] = words[:, -4:] & 0x0FFF | bits >> np.array([0, 4, 8, 12], np.uint16) << 12
    else:
        words[:, 0] = bits


class Matrix:
    """Normal weights whose rows are random sequences of pieces from a small pool, which alone is quantised.

    Tiling the pool would repeat whole rows, and a top-k would meet no new winner after the first tile.
    """

    def __init__(
        self, machine: Machine, rows: int, width: int, type: str, scale: float, seed: int = 0
    ) -> None:
        block, block_bytes = BLOCKS[type]
        if width % block:
            raise ValueError(f"{type} needs rows of a multiple of {block} weights, not {width}")
        self.nbytes = rows * width // block * block_bytes
        self._machine, self._rows, self._type = machine, rows, type

        rng, piece = np.random.default_rng([seed, rows, width]), math.gcd(width, 256)
        pieces = rows * width // piece
        pool = random_rows(rng, min(pieces, _POOL), piece, type, scale)
        self._picks = rng.integers(len(pool.data), size=pieces, dtype=np.int32)
        self._pool: Any = pool.data.view(_FLOATS[type]) if type in _FLOATS else pool

    @cached_property
    def stored(self) -> Any:
        """The matrix in its own type, on the machine."""
        return self._stored(self._machine.put)

    @property
    def host(self) -> Any:
        """The matrix in its own type, on the host."""
        return self.stored if self._machine.is_cpu else self._stored(np.asarray)

    @cached_property
    def values(self) -> Any:
        """The same weights in the machine's float type, for peers that read no other."""
        if _FLOATS.get(self._type) == self._machine.dtype:
            return self.stored
        pool = self._pool if self._type in _FLOATS else self._pool.dequantize()
        return self._expand(pool.astype(self._machine.dtype), self._machine.put)

    def _stored(self, put: Any) -> Any:
        if self._type in _FLOATS:
            return self._expand(self._pool, put)
        return Quantized(self._expand(self._pool.data, put), self._type)

    def _expand(self, pool: np.ndarray, put: Any) -> Any:
        return put(np.array(pool))[put(self._picks)].reshape(self._rows, -1)
