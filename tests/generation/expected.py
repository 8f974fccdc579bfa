"""The draft that each kind of drafter must make, from the NumPy references."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import permutations

import numpy as np

from tests.support.reference import arctic, backbone, markov, selector, target
from tests.support.reference.layers import log_softmax, ranking, scale_and_cap
from tests.support.reference.noise import gumbel
from tests.support.reference.tree import build_tree

CANDIDATES = 16  # a position, for heads that bring no number of their own
HALF_PRECISION = 0.01  # a few times what 16-bit arithmetic moves hidden states, as a share of their size
SLACK = 10  # how far a drafted token's log-probability may move, in such shares
ROUNDINGS = 400  # tries to break a node's near ties as the device did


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
        self._block = cache(self._block)

    def paths(self, length, depth, budget=None, temperature=0, seed=0):
        """Each path's log-probability, after `length` tokens. Without a budget, the draft is a chain."""
        scores = self._scores(length, depth, budget, temperature, seed)
        tree, weights = build_tree(scores, budget or depth, chain_seed=budget is None), {(): 0.0}
        for path in _paths(tree)[1:]:
            logprobs, ids = scores.topk(path[:-1], len(path))
            weights[path] = weights[path[:-1]] + logprobs[list(ids).index(path[-1])]
        del weights[()]
        return weights

    def assert_near(self, draft, length, depth, budget=None, temperature=0, seed=0, *, rounding):
        """Every node of `draft` has the reference's children and scores, but for near ties.

        A near tie may decide a position's last candidate, or the chain that later scores rest on. So a node
        may also agree with the reference on hidden states that are off by `rounding` of their size.
        """
        scores = cache(partial(self._scores, length, depth, budget, temperature, seed, rounding))
        chain, slack = budget is None, SLACK * rounding
        assert len(draft) == len(self.paths(length, depth, budget, temperature, seed))
        assert all(len(path) <= depth for path in draft)
        for node in (), *draft:
            tries = (_has_children_of(scores(i), draft, node, chain, slack) for i in range(ROUNDINGS))
            assert len(node) == depth or any(tries), f"after {length} tokens, node {node} of {draft}"

    def _scores(self, length, depth, budget, temperature, seed, rounding=0, attempt=0):
        """Each attempt but the first adds other errors to the hidden states."""

        def noisy(scores, ids, depth):
            return scores / temperature + gumbel(seed, length - 1 + depth, ids) if temperature else scores

        def rounded(hidden):
            errors = np.random.default_rng(attempt).normal(0, rounding * hidden.std(), hidden.shape)
            return hidden + errors if attempt else hidden

        anchor, sampling = self.text[length - 1], {"temperature": temperature, "seed": seed}
        if self.model.config["model_type"] == "mlp_speculator":
            after = self._arctic(rounded(self.forward.hidden[[length - 2]]), anchor, noisy)
        elif self.model.setting("markov_rank"):
            block = rounded(self._block(length, anchor))
            after = self._dspark(block, length, anchor, budget is not None, sampling)
        else:
            after = self._dflash(rounded(self._block(length, anchor)), anchor)
        return Scores(anchor, range(depth), cache(after), noisy)

    def _block(self, length, anchor):
        features = self.forward.features(self.model.setting("target_layer_ids"))[: length - 1]
        return backbone.hidden_block(self.model, features, self.target.embedding, anchor)

    def _dflash(self, block, anchor):
        setting = self.model.setting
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

    def _dspark(self, block, length, anchor, branching, sampling):
        _, ids = backbone.head_and_ids(self.model, self.target.head)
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

    def _arctic(self, hidden, anchor, noisy):
        """Each step follows the best token of the step before."""
        steps, chain = [], []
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
    """Unless `exact`, two drafts may part at a near tie.

    Drafts do not show a tie for a position's last candidate, which moves the others' scores. So one pair in
    ten may differ more. Where there is a reference, `Drafts.assert_near` needs no such allowance.
    """
    assert any(expected)
    pairs = list(zip(drafts, expected, strict=True))
    if not exact:
        apart = [pair for pair in pairs if not _part_at_near_ties(*pair)]
        assert len(apart) <= min(len(pairs) - 1, math.ceil(len(pairs) / 10)), apart
        return
    for i, (got, wanted) in enumerate(pairs):
        assert got.keys() == wanted.keys(), f"draft {i}"
        np.testing.assert_allclose([got[path] for path in wanted], list(wanted.values()), atol=2e-3)


def _part_at_near_ties(first, second):
    """Shared paths weigh the same, and so do the best paths that each draft has alone."""
    alone = [
        [ours[path] for path in ours.keys() - theirs.keys()] for ours, theirs in permutations([first, second])
    ]
    gaps = [first[path] - second[path] for path in first.keys() & second.keys()]
    gaps.append(max(alone[0], default=0) - max(alone[1], default=0))
    return len(first) == len(second) and max(map(abs, gaps)) <= 2 * SLACK * HALF_PRECISION


def _has_children_of(scores, draft, node, chain, slack):
    """Whether `node`'s children have these scores, and no candidate that was left out is clearly better."""
    try:
        logprobs, ids = scores.topk(node, len(node) + 1)
    except ValueError:  # the node itself is no candidate
        return False
    weight = draft.get(node, 0)
    offered = dict(zip(ids.tolist(), weight + logprobs, strict=True))
    children = {path[-1]: own for path, own in draft.items() if path[:-1] == node}
    weakest = min((children if chain else draft).values(), default=-np.inf)
    return all(abs(own - offered.get(token, np.inf)) <= slack for token, own in children.items()) and all(
        offered[token] <= weakest + slack for token in offered.keys() - children.keys()
    )


def _paths(tree):
    paths = [()]
    for token, parent in zip(tree.tokens[1:].tolist(), tree.parents[1:], strict=True):
        paths.append((*paths[parent], token))
    return paths
