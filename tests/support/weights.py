"""Seeded float32 weights, scaled so that each one visibly changes a tiny model's output."""

import numpy as np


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
