"""Random weight matrices of any size and ggml type, made in milliseconds."""

import numpy as np

from pydflash.arrays import Quantized, quantize
from pydflash.formats import header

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
