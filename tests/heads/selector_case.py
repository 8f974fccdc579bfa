"""A random selector with its float64 twin, and the checks of each of its calls."""

import functools
from dataclasses import dataclass, replace

import numpy as np

import pydflash
from tests.heads.checks import assert_best, assert_close, rounding, stored
from tests.support.reference import selector as reference
from tests.support.reference.layers import log_softmax, scale_and_cap
from tests.support.reference.noise import gumbel
from tests.support.weights import RandomWeights

SPREAD = 2.0  # of the logits; the codebooks' term has 1


@functools.lru_cache(maxsize=8)
def random_case(type="f32", vocab=700, hidden=256, rank=32, codebooks="f32", seed=0):
    random = RandomWeights(seed)
    pairs = [
        stored(random.linear(vocab, hidden, gain=SPREAD), type),
        stored(random.linear(rank, hidden), "f32"),
        stored(random.normal(vocab, rank), codebooks),
        stored(random.linear(vocab, rank), codebooks),
    ]
    weights, exact = zip(*pairs, strict=True)
    return Case(type, weights, reference.Selector(*exact))


@dataclass(frozen=True)
class Case:
    type: str
    weights: tuple
    exact: reference.Selector

    def but(self, **settings):
        """With another top_k, output_multiplier or soft_cap."""
        return replace(self, exact=replace(self.exact, **settings))

    def with_head(self, head):
        weights, exact = stored(head.astype(np.float32), self.type)
        return Case(self.type, (weights, *self.weights[1:]), replace(self.exact, lm_head=exact))

    def build(self, **options):
        exact = self.exact
        return pydflash.Selector(
            *self.weights, exact.top_k, exact.output_multiplier, exact.soft_cap, **options
        )

    def inputs(self, sequences, q_len=8, seed=1):
        """Hidden states [sequences, q_len, H] and anchors [sequences]."""
        random, (vocab, width) = RandomWeights(seed), self.exact.lm_head.shape
        return random.normal(sequences, q_len, width), random.rng.integers(
            vocab, size=sequences, dtype=np.int32
        )

    def logits(self, hidden):
        raw = hidden[..., 1:, :].astype(np.float64) @ self.exact.lm_head.T
        return scale_and_cap(raw, self.exact.output_multiplier, self.exact.soft_cap)

    def slack(self, selector):
        return rounding(selector, self.type) * SPREAD * self.exact.output_multiplier

    def score_slack(self, selector):
        return self.slack(selector) + 2 * rounding(selector, "f32") + 4 * self.decoding(selector)

    def scores(self, hidden, chains):
        """The score of every token at each position, after the token that `chains` has before it."""
        queries = hidden[..., 1:, :].astype(np.float64) @ self.exact.hidden_projection.T
        queries *= self.exact.predecessor_codebook[chains[..., :-1]]
        return self.logits(hidden) + queries @ self.exact.successor_codebook.T

    def decoding(self, selector):
        """CUDA's kernels decode quantised codebooks to float16."""
        return 2e-3 * (selector.device != "cpu" and isinstance(self.weights[2], pydflash.Quantized))

    def check(self, selector, sequences=2, q_len=8):
        """Every call. The barest goes first, so that a failure names the earliest stage that is wrong."""
        hidden, anchors = self.inputs(sequences, q_len)
        self.check_candidates(selector, hidden[0], int(anchors[0]))
        self.check_sampled(selector, hidden, anchors)
        self.check_chains(selector, selector.select_chains(hidden, anchors), hidden, anchors)

    def check_candidates(self, selector, hidden, anchor, temperature=1.0):
        scores = selector.score_candidates(hidden, anchor, temperature)
        self.check_scores(selector, scores, hidden, anchor, temperature)

    def check_scores(self, selector, scores, hidden, anchor, temperature):
        logits, slack = self.logits(hidden), self.slack(selector)
        assert scores.ids.shape == (len(hidden) - 1, self.exact.top_k)
        assert_best(scores.ids, logits, slack, "candidates [position, place]")
        logprobs = np.take_along_axis(log_softmax(logits / temperature), scores.ids, axis=-1)
        assert_close(
            scores.logprobs, logprobs, 1.5 * slack / temperature + 1e-5, "logprobs [position, place]"
        )

        exact = reference.TreeScores(
            anchor,
            scores.ids,
            scores.logprobs.astype(np.float64),
            hidden[1:].astype(np.float64) @ self.exact.hidden_projection.T,
            self.exact.successor_codebook[scores.ids],
            self.exact.predecessor_codebook[[anchor, *scores.ids.flat]],
        )
        assert_close(scores.hproj, exact.hproj, rounding(selector, "f32"), "hproj [position, r]")
        decoded = 1e-5 + self.decoding(selector) * abs(exact.pred).max()
        assert_close(scores.succ, exact.succ, decoded, "succ [position, place, r]")
        assert_close(scores.pred, exact.pred, decoded, "pred [row, r]")

        last_places = scores.ids[:, -1].tolist()
        for depth in sorted({1, min(2, len(logits)), len(logits)}):
            prefix = last_places[: depth - 1]
            values, ids = map(np.asarray, scores.topk(prefix, depth))
            places = [scores.ids[depth - 1].tolist().index(token) for token in ids]
            expected, pair_slack = (
                log_softmax(exact.after(prefix)),
                4 * rounding(selector, "f32") + 4 * self.decoding(selector),
            )
            assert_close(values, expected[places], pair_slack, f"topk at depth {depth}")
            assert_best(places, expected, pair_slack, f"the order of topk at depth {depth}")

    def check_sampled(self, selector, hidden, anchors):
        """Sequences take turns at temperatures 1, 0 and 0.7."""
        sequences = np.arange(len(hidden))
        temperatures = np.resize(np.float32([1, 0, 0.7]), len(sequences))
        seeds, positions = (sequences - 2) * (2**40 + 7), 100 + 3 * sequences
        tokens, ids, probabilities = selector.sample_chains(hidden, anchors, temperatures, seeds, positions)

        assert_best(ids, self.logits(hidden), self.slack(selector), "candidates [sequence, position, place]")
        assert_close(tokens[:, 0], anchors, 0, "the anchors")
        picked = ids == tokens[:, 1:, None]
        assert_close(picked.sum(axis=-1), np.ones(ids.shape[:2]), 0, "picks among the candidates")

        greedy = (temperatures == 0)[:, None, None]
        divisor = np.where(greedy, 1, temperatures[:, None, None])
        scores = np.take_along_axis(self.scores(hidden, tokens), ids, axis=-1) / divisor
        slack = self.score_slack(selector) / divisor
        expected = np.where(greedy, picked, np.exp(log_softmax(scores)))
        assert_close(probabilities, expected, 1.5 * slack * expected + 1e-6, "probabilities")

        steps = positions[:, None] + np.arange(1, hidden.shape[1])
        noise = np.where(greedy, 0, gumbel(seeds[:, None, None], steps[..., None], ids))
        assert_best(
            picked.argmax(axis=-1)[..., None], scores + noise, slack, "places picked [sequence, position]"
        )

    def check_chains(self, selector, chains, hidden, anchors):
        """Each token may be a candidate, and no token that must be one scores better."""
        assert (chains.shape, chains.dtype) == (hidden.shape[:-1], np.int32)
        assert_close(chains[..., 0], anchors, 0, "the anchors")
        picks, logits, slack = chains[..., 1:, None], self.logits(hidden), self.slack(selector)
        assert picks.min() >= 0 and picks.max() < logits.shape[-1], f"outside the vocabulary: {chains}"

        last = np.sort(logits)[..., -self.exact.top_k, None]
        shortfall = np.maximum(last - np.take_along_axis(logits, picks, axis=-1), 0)
        assert_close(shortfall, 0 * last, 2 * slack, "the pick's distance below the K-th logit")
        rivals = (logits > last + 2 * slack) | (np.arange(logits.shape[-1]) == picks)
        scores = np.where(rivals, self.scores(hidden, chains), -np.inf)
        assert_best(picks, scores, self.score_slack(selector), "tokens [sequence, position]")
