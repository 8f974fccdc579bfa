"""A head's random weights, in the form that each contender takes."""

import math
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from pydflash.arrays import Quantized
from pydflash.bench.machine import Machine
from pydflash.bench.weights import BLOCKS, random_rows

_FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_POOL = 4096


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
