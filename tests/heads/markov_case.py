"""A random Markov head with its float64 twin."""

from dataclasses import dataclass

import numpy as np

import pydflash
from tests.heads.checks import assert_best, assert_close, rounding, stored
from tests.support.reference import markov
from tests.support.reference.noise import gumbel
from tests.support.weights import RandomWeights

KINDS = ["vanilla", "gated", "rnn"]
SPREAD = 2.0  # of the base logits, and of the Markov term


@dataclass
class Case:
    kind: str = "vanilla"
    type: str = "f32"
    vocab: int = 333
    rank: int = 32
    width: int = 24
    draft_vocab: int | None = None
    output_multiplier: float = 1.0
    soft_cap: float | None = None

    def __post_init__(self):
        random, rank = RandomWeights(0), self.rank
        self.w1 = random.normal(self.vocab, rank)
        self.w2, exact = stored(random.linear(self.draft_vocab or self.vocab, rank, gain=SPREAD), self.type)
        self.tensors = {"markov_w1.weight": self.w1, "markov_w2.weight": exact}
        self.options = {"output_multiplier": self.output_multiplier, "soft_cap": self.soft_cap}
        if self.kind != "vanilla":
            name, outputs, ranks = ("gate", rank, 1) if self.kind == "gated" else ("joint", 3 * rank, 2)
            weight, bias = random.linear(outputs, ranks * rank + self.width, gain=2), random.bias(outputs)
            self.tensors |= {f"{name}_proj.weight": weight, f"{name}_proj.bias": bias}
            self.options |= {f"{name}_weight": weight, f"{name}_bias": bias}
        self.target_ids = np.arange(self.vocab)
        if self.draft_vocab:
            self.target_ids = np.sort(random.rng.choice(self.vocab, self.draft_vocab, replace=False))
            self.options["target_ids"] = self.target_ids

    def build(self, **options):
        return pydflash.MarkovChain(self.w1, self.w2, **self.options, **options)

    def inputs(self, rows, steps=5):
        """The keywords of a greedy `run`."""
        random = RandomWeights(1)
        return {
            "base_logits": random.normal(rows, steps, len(self.target_ids), std=SPREAD),
            "prev": random.rng.integers(self.vocab, size=rows),
        } | ({} if self.kind == "vanilla" else {"hidden": random.normal(rows, steps, self.width)})

    def slack(self, chain):
        mixing = 0 if self.kind == "vanilla" else rounding(chain, "f32")
        return (rounding(chain, self.type) + mixing) * SPREAD * self.output_multiplier

    def walk(self, row, tokens, inputs, top_k=None):
        """The reference's steps for one row, along `tokens`."""
        return markov.run(
            self.tensors,
            inputs["base_logits"][row].astype(np.float64),
            inputs["prev"][inputs["prev_indices"][row] if "prev_indices" in inputs else row],
            hidden=inputs["hidden"][row].astype(np.float64) if "hidden" in inputs else None,
            target_ids=self.target_ids,
            output_multiplier=self.output_multiplier,
            soft_cap=self.soft_cap,
            top_k=top_k,
            forced=tokens,
        )

    def check(self, chain, inputs, top_k=None):
        """Runs the chain and checks each step. Returns the tokens and the reference's logits along them."""
        tokens, embeddings = chain.run(**inputs)
        assert (tokens.dtype, embeddings.dtype) == (np.int32, np.float32)
        assert tokens.shape == inputs["base_logits"].shape[:2]
        assert np.isin(tokens, self.target_ids).all(), f"outside the vocabulary: {tokens}"
        walks = [self.walk(row, forced, inputs, top_k) for row, forced in enumerate(tokens)]
        assert_close(embeddings, [walk.embeddings for walk in walks], 0, "embeddings [row, step, r]")

        scores = logits = np.array([walk.logits for walk in walks])
        slack = self.slack(chain)
        if "seeds" in inputs:
            slots = inputs.get("idx_map", np.indices(tokens.shape)[0])[..., None]
            temperatures = np.where(slots < 0, 0, inputs["temperatures"][slots])
            noise = gumbel(inputs["seeds"][slots], inputs["sample_pos"][..., None], self.target_ids)
            divisor = np.where(temperatures > 0, temperatures, 1)
            scores, slack = logits / divisor + (temperatures > 0) * noise, slack / divisor
        assert_best(np.searchsorted(self.target_ids, tokens)[..., None], scores, slack, "tokens [row, step]")
        return tokens, logits


def sampling(rows, steps=5):
    """The keywords that sample row r from slot r. Every third is greedy."""
    return {
        "seeds": (np.arange(rows) - 2) * (2**40 + 7),
        "temperatures": np.resize(np.float32([1.5, 0, 0.7]), rows),
        "sample_pos": 50 + np.arange(rows * steps).reshape(rows, steps),
    }
