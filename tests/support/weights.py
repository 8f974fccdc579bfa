"""Seeded float32 weights, scaled so that each one visibly changes a tiny model's output."""

import numpy as np

import pydflash


class RandomWeights:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape, std=1.0):
        return (self.rng.standard_normal(shape) * std).astype(np.float32)

    def uniform(self, *shape, low, high):
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def linear(self, outputs, inputs, gain=1.0):
        """A matrix that multiplies its input's root mean square by about `gain`."""
        return self.normal(outputs, inputs, std=gain * inputs**-0.5)

    def norm(self, width):
        """Far from all ones, which would hide a dropped or swapped norm weight."""
        return self.uniform(width, low=0.5, high=1.5)

    def bias(self, width):
        return self.normal(width, std=0.3)


# Bytes in a block of 256 weights, for the types whose quantisers are slow or need an importance matrix.
_CODEBOOK_BLOCKS = {
    "iq1_s": 50,
    "iq1_m": 56,
    "iq2_xxs": 66,
    "iq2_xs": 74,
    "iq2_s": 82,
    "iq3_xxs": 98,
    "iq3_s": 110,
}
_MOST_BLOCKS = 384  # that a quantiser which searches is given


def in_type(matrix, type):
    """The matrix in a ggml type, or where that would be slow, random blocks of about its scale."""
    rng = np.random.default_rng(matrix.view(np.uint32).flat[0])
    if type in _CODEBOOK_BLOCKS:
        blocks = rng.integers(256, size=(4096, _CODEBOOK_BLOCKS[type]), dtype=np.uint8)
        with np.errstate(invalid="ignore", over="ignore"):
            scales = pydflash.Quantized(blocks, type).dequantize().std(axis=1) / matrix.std()
        blocks = blocks[(scales > 0.5) & (scales < 1.5)]
    elif matrix.size > 256 * _MOST_BLOCKS and (type.endswith("_K") or type.startswith("iq4")):
        blocks = pydflash.quantize(matrix.reshape(-1, 256)[:_MOST_BLOCKS], type).data.reshape(
            _MOST_BLOCKS, -1
        )
    else:
        return pydflash.quantize(matrix, type)
    return pydflash.Quantized(rng.choice(blocks, matrix.size // 256).reshape(len(matrix), -1), type)
