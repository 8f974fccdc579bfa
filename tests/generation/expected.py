"""The draft that each kind of drafter must make, from the NumPy references."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations, permutations

import numpy as np

from tests.support.reference import arctic, backbone, markov, selector, target
from tests.support.reference.layers import log_softmax, ranking, scale_and_cap
from tests.support.reference.noise import gumbel
from tests.support.reference.tree import build_tree

CANDIDATES = 16  # a position, for heads that bring no number of their own
HALF_PRECISION = 0.01  # a few times what 16-bit arithmetic moves hidden states, as a share of their size
SLACK = 10  # how far a drafted token's log-probability may move, in such shares
NEAR = 2  # how far a logit may move, in such shares of a typical logit of its token


@dataclass
class Scores:
    """`after(prefix)` gives the next position's candidates, their scores, and the drafter's confidence.

    It gives them in a list. The reference's own come first, and then those of each other way that a near tie
    in the reference can fall.
    """

    anchor: int
    ids: range
    after: Callable
    noisy: Callable

    def outcomes(self, prefix):
        """Log-probabilities and their tokens, best first."""
        for ids, scores, confidence in self.after(tuple(prefix)):
            scores = self.noisy(scores, ids, len(prefix) + 1)
            order = ranking(scores)
            logprobs = log_softmax(scores)[order]
            if confidence is not None:
                logprobs = np.minimum([0, *logprobs[1:]], np.log(confidence))
            yield logprobs, ids[order]

    def topk(self, prefix, next_depth):
        return next(self.outcomes(prefix))


def _errors(logits, head, rounding):
    """How far rounding may move each logit. That is in proportion to the length of its row of the head."""
    lengths = np.linalg.norm(head, axis=1)
    return NEAR * rounding * logits.std() * lengths / np.sqrt(np.mean(lengths**2))


def _best_sets(values, errors, count):
    """The places of the best `count` values, and then each other set that errors this large can make best."""
    order = ranking(values)
    if count >= len(order):
        return [order]
    low, high = (values - errors)[order], (values + errors)[order]
    ranks = np.arange(len(order))
    open_ranks = np.flatnonzero(np.where(ranks < count, low < high[count:].max(), high > low[:count].min()))
    sure = np.setdiff1d(ranks[:count], open_ranks)
    sets = (np.array([*sure, *chosen], int) for chosen in combinations(open_ranks, count - len(sure)))
    return [order[own] for own in sets if low[np.setdiff1d(ranks, own)].max() <= high[own].min()]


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
        """Every node of `draft` has the reference's children and scores, within what `rounding` moves them.

        A near tie may decide a position's last candidate, or the chain that later scores rest on. Only where
        the reference itself has such a tie may a node follow its other outcome.
        """
        scores = self._scores(length, depth, budget, temperature, seed, rounding)
        chain, slack = budget is None, SLACK * rounding / (temperature or 1)
        assert len(draft) == len(self.paths(length, depth, budget, temperature, seed))
        assert all(len(path) <= depth for path in draft)
        for node in (), *draft:
            if len(node) < depth:
                agreements = (_has_children(*own, draft, node, chain, slack) for own in scores.outcomes(node))
                assert any(agreements), f"after {length} tokens, node {node} of {draft}"

    def _scores(self, length, depth, budget, temperature, seed, rounding=0):
        def noisy(scores, ids, depth):
            return scores / temperature + gumbel(seed, length - 1 + depth, ids) if temperature else scores

        def best_draws(logits, errors, ids, depth, count):
            return _best_sets(noisy(logits, ids, depth), errors / (temperature or 1), count)

        anchor = self.text[length - 1]
        if self.model.config["model_type"] == "mlp_speculator":
            after = self._arctic(self.forward.hidden[[length - 2]], anchor, rounding, best_draws)
        elif self.model.setting("markov_rank"):
            after = self._dspark(
                self._block(length, anchor), anchor, budget is not None, rounding, best_draws
            )
        else:
            after = self._dflash(self._block(length, anchor), anchor, rounding)
        return Scores(anchor, range(depth), cache(after), noisy)

    def _block(self, length, anchor):
        features = self.forward.features(self.model.setting("target_layer_ids"))[: length - 1]
        return backbone.hidden_block(self.model, features, self.target.embedding, anchor)

    def _dflash(self, block, anchor, rounding):
        setting = self.model.setting
        head, ids = backbone.head_and_ids(self.model, self.target.head)
        logits = scale_and_cap(
            block[1:] @ head.T, setting("output_multiplier", 1), setting("final_logit_softcapping")
        )
        count, paired = CANDIDATES, None
        if setting("selector_rank"):
            own = selector.Selector.from_checkpoint(self.model, self.target.head)
            count, paired = own.top_k, replace(own, top_k=len(ids)).score_candidates(block, anchor)

        def after(prefix):
            row = logits[len(prefix)]
            scores = paired.after(prefix)[np.argsort(ranking(row))] if paired else row
            sets = _best_sets(row, _errors(row, head, rounding), count)
            return [(ids[kept], scores[kept], None) for kept in sets]

        return after

    def _dspark(self, block, anchor, branching, rounding, best_draws):
        head, ids = backbone.head_and_ids(self.model, self.target.head)
        bases = block[0 if self.model.setting("sample_from_anchor", True) else 1 :] @ head.T

        @cache
        def step(before):
            """The logits and the confidence after these drafted tokens."""
            forced = [*before, *[0] * len(block)]
            steps = markov.draft(self.model, block, self.target.head, anchor, forced=forced)
            return steps.logits[len(before)], None if steps.confidence is None else steps.confidence[
                len(before)
            ]

        def candidate_sets(depth):
            count = CANDIDATES if branching else len(ids)
            return _best_sets(bases[depth], _errors(bases[depth], head, rounding), count)

        def picks(before):
            logits = step(before)[0]
            errors = _errors(logits, head, rounding)
            for kept in candidate_sets(len(before)):
                for best in best_draws(logits[kept], errors[kept], ids[kept], len(before) + 1, 1):
                    yield kept[best]

        def after(prefix):
            confidence = step(prefix)[1]
            if not branching:
                return [(ids[pick], step(prefix)[0][pick], confidence) for pick in picks(prefix)]
            # A gated or rnn head scores a position once, after its own chain.
            own_chains = self.model.setting("markov_head_type") != "vanilla"
            befores = (
                _chains(lambda chain: (ids[pick[0]] for pick in picks(chain)), len(prefix))
                if own_chains
                else [prefix]
            )
            sets = candidate_sets(len(prefix))
            return [(ids[kept], step(before)[0][kept], confidence) for before in befores for kept in sets]

        return after

    def _arctic(self, hidden, anchor, rounding, best_draws):
        """Each step follows the best token of the step before."""

        @cache
        def best(chain, count):
            depth = len(chain) + 1
            logits = arctic.propose(self.model, hidden, [anchor], depth, np.array([[*chain, 0]]))[1][0, -1]
            head = self.model.tensors[f"head.{0 if self.model.config['tie_weights'] else len(chain)}.weight"]
            sets = best_draws(logits, _errors(logits, head, rounding), np.arange(len(logits)), depth, count)
            return [(kept, logits[kept], None) for kept in sets]

        def after(prefix):
            chains = _chains(lambda chain: (kept[0] for kept, *_ in best(chain, 1)), len(prefix))
            return [outcome for chain in chains for outcome in best(chain, CANDIDATES)]

        return after


def _chains(picks, length):
    """The chains of this length in which each token is one of the `picks` after those before it."""
    chains = [()]
    for _ in range(length):
        chains = list(dict.fromkeys((*chain, int(token)) for chain in chains for token in picks(chain)))
    return chains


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


def _has_children(logprobs, ids, draft, node, chain, slack):
    """Whether `node`'s children have these scores, and no candidate that was left out is clearly better."""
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
