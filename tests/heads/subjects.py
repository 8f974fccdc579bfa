"""Each head behind one face, for the tests of what they have in common."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

import pydflash
from tests.heads.markov_case import Case, sampling
from tests.heads.selector_case import random_case
from tests.support import drafters
from tests.support.weights import RandomWeights


@dataclass
class Subject:
    weights: dict
    build: Callable  # (weights, **options) -> head
    inputs: Callable  # (batch) -> keywords, the main input first and the token ids second
    call: Callable  # (head, **keywords) -> an array, or a tuple of them

    def head(self, **options):
        return self.build(self.weights, **options)

    def run(self, head, inputs, out=None):
        """The results as a tuple, which is also how `out` is given."""
        results = self.call(head, **inputs, out=out[0] if out and len(out) == 1 else out)
        return results if isinstance(results, tuple) else (results,)


def selector(seed=0):
    case = random_case("f16", vocab=333, hidden=128, seed=seed)
    names = ["lm_head", "hidden_projection", "predecessor_codebook", "successor_codebook"]
    return Subject(
        dict(zip(names, case.weights, strict=True)),
        lambda weights, **options: pydflash.Selector(**weights, **options),
        lambda batch: dict(zip(["hidden", "last_tokens"], case.inputs(batch), strict=True)),
        lambda head, **inputs: head.select_chains(**inputs),
    )


def sampler(seed=0):
    greedy = selector(seed)

    def inputs(batch):
        counter = np.arange(batch, dtype=np.int32)
        temperatures = np.full(batch, 0.8, np.float32)
        return greedy.inputs(batch) | {
            "temperatures": temperatures,
            "seeds": counter,
            "positions": counter + 9,
        }

    return Subject(greedy.weights, greedy.build, inputs, lambda head, **inputs: head.sample_chains(**inputs))


def markov(seed=0):
    case = Case("rnn", "f16")
    weights = {"w1": np.roll(case.w1, seed, axis=0), "w2": case.w2}
    return Subject(
        weights | {name: case.options[name] for name in ("joint_weight", "joint_bias")},
        lambda weights, **options: pydflash.MarkovChain(**weights, **options),
        lambda batch: case.inputs(batch) | sampling(batch) | {"seeds": np.arange(batch)},
        lambda head, **inputs: head.run(**inputs),
    )


def arctic(seed=0):
    return Subject(
        drafters.arctic("mlp", vocab=333, seed=seed).tensors,
        lambda weights, **options: pydflash.ArcticSpeculator(
            weights, method="mlp", n_predict=3, scale_input=True, **options
        ),
        lambda batch: {"hidden": RandomWeights(1).normal(batch, 128), "last_tokens": np.arange(batch) % 333},
        lambda head, **inputs: head.propose(**inputs, n=3),
    )


every_head = pytest.mark.parametrize("make", [selector, markov, arctic])
every_call = pytest.mark.parametrize("make", [selector, sampler, markov, arctic])
