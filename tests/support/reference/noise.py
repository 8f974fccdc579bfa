"""Seeded sampling: Gumbel noise that depends on the seed, the position and the token id alone."""

import numpy as np

from tests.support.reference.layers import ranking


def murmur3(words, seed=0):
    """MurmurHash3_x86_32 of little-endian 32-bit words. Each word may be an array; they broadcast."""

    def rotate(x, bits):
        return (x << bits) | (x >> (32 - bits))

    h = np.uint32(seed)
    with np.errstate(over="ignore"):
        for word in words:
            k = rotate(np.asarray(word).astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
            h = rotate(h ^ k, 13) * 5 + 0xE6546B64
        h = h ^ (4 * len(words))
        h = (h ^ (h >> 16)) * 0x85EBCA6B
        h = (h ^ (h >> 13)) * 0xC2B2AE35
    return h ^ (h >> 16)


def gumbel(seed, position, ids):
    h = murmur3([seed & 0xFFFFFFFF, seed >> 32, position, ids])
    return -np.log(-np.log(((h >> 9) + 0.5) / 2**23))


def pick(scores, ids, temperature=0.0, seed=0, position=0):
    """One of `ids`: the best at temperature 0, and otherwise the best with noise."""
    if temperature > 0:
        scores = np.asarray(scores, np.float64) / temperature + gumbel(seed, position, ids)
    return int(ids[ranking(scores)[0]])
