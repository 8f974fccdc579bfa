"""Random weight matrices of any size and ggml type, made in milliseconds."""

import math
from collections.abc import Iterator
from functools import lru_cache
from random import Random

import gguf
import numpy as np

from pydflash.arrays import Quantized, quantize
from pydflash.formats import header
from pydflash.formats.model import Array, Tensor, row_runs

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

# What llama-quantize takes where a row is not a whole number of a K-quant's blocks.
_TYPES_FOR_ODD_WIDTHS = {"q4_k": "q5_0", "q6_k": "q8_0"}
_POOL_BLOCKS = 1 << 16

# How many matrices have each type in unsloth's files of Qwen3.8-27B. The small Q8_0 ones are left out.
# fmt: off
MIXES = {
    "ud-q4_k_xl": {"q5_k": 191, "iq4_xs": 70, "q4_k": 69, "q6_k": 56, "iq4_nl": 6, "q3_k": 3, "iq3_s": 1},
    "ud-q2_k_xl": {
        "iq3_xxs": 112, "iq2_s": 67, "iq3_s": 57, "iq2_xxs": 48, "iq2_xs": 34, "q4_k": 21, "iq1_s": 20,
        "iq4_xs": 19, "q2_k": 16, "q6_k": 6, "q3_k": 5, "q5_k": 2, "iq1_m": 1,
    },
}
# fmt: on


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


@lru_cache(maxsize=64)
def _pool(width: int, kind: str) -> Array:
    """Runs of 256 weights that are scaled for rows of this width."""
    rng = np.random.default_rng(width)
    blocks = np.asarray(random_rows(rng, 1024, 256, kind, 1 / math.sqrt(width)).data)
    return blocks.take(rng.integers(len(blocks), size=_POOL_BLOCKS), axis=0)


class RandomTensors:
    """The tensors of a random model. `weights` is the type of its matrices, or one of `MIXES`."""

    def __init__(self, weights: str = "q4_k") -> None:
        self.rng, self._mix, self._picker = (
            np.random.default_rng(0),
            MIXES.get(weights, {weights: 1}),
            Random(0),
        )

    def matrix(self, *shape: int, kind: str | None = None) -> Tensor:
        chosen = kind or self._picker.choices(list(self._mix), list(self._mix.values()))[0]
        if shape[-1] % BLOCKS[chosen][0]:
            chosen = _TYPES_FOR_ODD_WIDTHS[chosen]

        def pieces() -> Iterator[Array]:
            pool, (block_weights, block_bytes) = _pool(shape[-1], chosen), BLOCKS[chosen]
            for rows in row_runs(shape):
                weights = (rows.stop - rows.start) * math.prod(shape[1:])
                first = self.rng.integers(_POOL_BLOCKS - math.ceil(weights / 256))
                yield pool[first:].reshape(-1).view(np.uint8)[: weights // block_weights * block_bytes]

        return Tensor(shape, gguf.GGMLQuantizationType[chosen.upper()], pieces)

    def uniform(self, *shape: int, low: float = 0.5, high: float = 1) -> Tensor:
        return Tensor.of(self.rng.uniform(low, high, shape).astype(np.float32))

    def router(self, experts: int, hidden: int) -> Tensor:
        """Float32 weights whose logits have a variance of about 1."""
        reach = math.sqrt(3 / hidden)
        return self.uniform(experts, hidden, low=-reach, high=reach)
