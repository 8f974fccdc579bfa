"""The draft that each kind of drafter must make, from the NumPy references."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from tests.support.reference import arctic, backbone, markov, selector, target
from tests.support.reference.layers import log_softmax, ranking, scale_and_cap
from tests.support.reference.noise import gumbel
from tests.support.reference.tree import build_tree

CANDIDATES = 16  # a position, for heads that bring no number of their own


@dataclass
class Scores:
    """`after(prefix)` gives the next position's candidates, their scores, and the drafter's confidence."""

    anchor: int
    ids: range
    after: Callable
    noisy: Callable

    def topk(self, prefix, next_depth):
        ids, scores, confidence = self.after(tuple(prefix))
        scores = self.noisy(scores, ids, next_depth)
        order = ranking(scores)
        logprobs = log_softmax(scores)[order]
        if confidence is not None:
            logprobs = np.minimum([0, *logprobs[1:]], np.log(confidence))
        return logprobs, ids[order]


class Drafts:
    def __init__(self, tiny_target, model, text):
        """Serves any prefix of `text`."""
        self.target, self.model, self.text = tiny_target, model, text
        self.forward = target.forward(tiny_target.as_checkpoint(), text)

    def paths(self, length, depth, budget=None, temperature=0, seed=0):
        """Each path's log-probability, after `length` tokens. Without a budget, the draft is a chain."""

        def noisy(scores, ids, depth):
            return scores / temperature + gumbel(seed, length - 1 + depth, ids) if temperature else scores

        anchor, sampling = self.text[length - 1], {"temperature": temperature, "seed": seed}
        if self.model.config["model_type"] == "mlp_speculator":
            after = self._arctic(length, anchor, noisy)
        elif self.model.setting("markov_rank"):
            after = self._dspark(length, anchor, budget is not None, sampling)
        else:
            after = self._dflash(length, anchor)
        scores = Scores(anchor, range(depth), cache(after), noisy)
        tree, weights = build_tree(scores, budget or depth, chain_seed=budget is None), {(): 0.0}
        for path in _paths(tree)[1:]:
            logprobs, ids = scores.topk(path[:-1], len(path))
            weights[path] = weights[path[:-1]] + logprobs[list(ids).index(path[-1])]
        del weights[()]
        return weights

    def _block(self, length, anchor):
        features = self.forward.features(self.model.setting("target_layer_ids"))[: length - 1]
        return backbone.hidden_block(self.model, features, self.target.embedding, anchor)

    def _dflash(self, length, anchor):
        block, setting = self._block(length, anchor), self.model.setting
        if setting("selector_rank"):
            head = selector.Selector.from_checkpoint(self.model, self.target.head)
            scores = head.score_candidates(block, anchor)
            return lambda prefix: (scores.ids[len(prefix)], scores.after(prefix), None)
        head, ids = backbone.head_and_ids(self.model, self.target.head)
        logits = scale_and_cap(
            block[1:] @ head.T, setting("output_multiplier", 1), setting("final_logit_softcapping")
        )
        best = ranking(logits)[:, :CANDIDATES]
        return lambda prefix: (ids[best[len(prefix)]], logits[len(prefix), best[len(prefix)]], None)

    def _dspark(self, length, anchor, branching, sampling):
        block, (_, ids) = self._block(length, anchor), backbone.head_and_ids(self.model, self.target.head)
        options = sampling | {"top_k": branching * CANDIDATES, "positions": length + np.arange(len(block))}
        chain = markov.draft(self.model, block, self.target.head, anchor, **options)

        def after(prefix):
            i, forced = len(prefix), [*prefix, *chain.tokens[len(prefix) :]]
            steps = markov.draft(self.model, block, self.target.head, anchor, forced=forced, **options)
            # A gated or rnn head scores a position once, after its own chain.
            logits = (steps if self.model.setting("markov_head_type") == "vanilla" else chain).logits[i]
            kept = np.isfinite(logits) if branching else ids == chain.tokens[i]
            return ids[kept], logits[kept], None if steps.confidence is None else steps.confidence[i]

        return after

    def _arctic(self, length, anchor, noisy):
        """Each step follows the best token of the step before."""
        hidden, steps, chain = self.forward.hidden[[length - 2]], [], []
        for depth in range(1, self.model.config["n_predict"] + 1):
            logits = arctic.propose(self.model, hidden, [anchor], depth, np.array([[*chain, 0]]))[1][0, -1]
            best = ranking(noisy(logits, np.arange(len(logits)), depth))[:CANDIDATES]
            steps.append((best, logits[best], None))
            chain.append(best[0])
        return lambda prefix: steps[len(prefix)]


def paths_of(draft):
    """Each path's log-probability in a `Chunk.draft`."""
    return {} if draft is None else dict(zip(_paths(draft)[1:], draft.logprobs[1:].tolist(), strict=True))


def assert_same_drafts(drafts, expected, *, exact):
    """Rounding may swap a position's last candidate, and all that follows. Wrong drafts share little."""
    assert any(expected)
    pairs = list(zip(drafts, expected, strict=True))
    if not exact:
        near = [abs(got.get(path, np.inf) - wanted[path]) < 0.25 for got, wanted in pairs for path in wanted]
        assert np.mean(near) > 0.5
        return
    for i, (got, wanted) in enumerate(pairs):
        assert got.keys() == wanted.keys(), f"draft {i}"
        np.testing.assert_allclose([got[path] for path in wanted], list(wanted.values()), atol=2e-3)


def _paths(tree):
    paths = [()]
    for token, parent in zip(tree.tokens[1:].tolist(), tree.parents[1:], strict=True):
        paths.append((*paths[parent], token))
    return paths
