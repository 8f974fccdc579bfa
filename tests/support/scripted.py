"""Drafters that know the right text, so that a test chooses how much of each draft is accepted.

Each is a `draft=` callable, made from one or more texts: a prompt's tokens, then what plain decoding gave.
"""

import random


def wrong(token):
    """Another token, in any vocabulary that has `token`."""
    return abs(token - 1)


class Chain:
    """Proposes the true continuation, but for a wrong token at depth `spoil_at` (1 is the first drafted).

    The tokens after the wrong one are true again, which tempts a verifier to go on. `spoil_at` may be changed
    between rounds. `calls` counts rounds; `lost` counts those whose tokens began none of the texts.
    """

    def __init__(self, *texts, spoil_at=None):
        self.texts = [[int(token) for token in text] for text in texts]
        self.spoil_at = spoil_at
        self.calls = self.lost = 0

    def __call__(self, tokens, budget):
        truth = self.truth(tokens, budget)
        return [wrong(token) if depth == self.spoil_at else token for depth, token in enumerate(truth, 1)]

    def truth(self, tokens, budget):
        self.calls += 1
        for text in self.texts:
            if text[: len(tokens)] == tokens:
                return text[len(tokens) : len(tokens) + budget]
        self.lost += 1
        return []


class AlwaysWrong(Chain):
    """Wrong at every depth, until `right` is set or the text is `right_from` tokens long."""

    def __init__(self, *texts, right_from=float("inf")):
        super().__init__(*texts)
        self.right, self.right_from = False, right_from

    def __call__(self, tokens, budget):
        truth = self.truth(tokens, budget)
        return truth if self.right or len(tokens) >= self.right_from else list(map(wrong, truth))


class SideBranch(Chain):
    """A tree in which the true token at each of `depths` is the second child, behind a decoy branch.

    A decoy is a wrong token and then true ones, `decoy_length` nodes in all. The budget cuts the tree short.
    """

    def __init__(self, *texts, depths=(1,), decoy_length=1):
        super().__init__(*texts)
        self.depths, self.decoy_length = depths, decoy_length

    def __call__(self, tokens, budget):
        truth, nodes, parents = self.truth(tokens, budget), [], []

        def add_branch(parent, branch):
            for token in branch:
                nodes.append(token)
                parents.append(parent)
                parent = len(nodes) - 1
            return parent

        tip = -1
        for depth, token in enumerate(truth, 1):
            if depth in self.depths:
                add_branch(tip, [wrong(token), *truth[depth : depth + self.decoy_length - 1]])
            tip = add_branch(tip, [token])
        return nodes[:budget], parents[:budget]


class RandomTree(Chain):
    """Fills the budget with a tree of random shape, in which the true continuation runs for a random depth.

    A node hangs below the anchor with the chance `bushiness`, and else below any node.
    """

    def __init__(self, *texts, bushiness=0.1, deepest_truth=6, seed=0):
        super().__init__(*texts)
        self.bushiness, self.deepest_truth, self.random = bushiness, deepest_truth, random.Random(seed)

    def __call__(self, tokens, budget):
        truth = self.truth(tokens, min(budget, self.random.randint(0, self.deepest_truth)))
        true_nodes = dict(zip(sorted(self.random.sample(range(budget), len(truth))), truth, strict=True))
        decoys = iter(self.random.sample(sorted(set(range(256)) - set(truth)), budget - len(truth)))
        nodes, parents, tip = [], [], -1
        for node in range(budget):
            if node in true_nodes:
                nodes.append(true_nodes[node])
                parents.append(tip)
                tip = node
            else:
                nodes.append(next(decoys))
                parents.append(
                    -1 if self.random.random() < self.bushiness else self.random.randrange(-1, node)
                )
        return nodes, parents
