"""Draft trees: building one, and reading one back from its mask."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Tree:
    tokens: np.ndarray
    parents: np.ndarray
    depths: np.ndarray
    mask: np.ndarray


def build_tree(scores, budget=31, chain_seed=False):
    """DDTree, with nodes in the order taken. Of equal weights, the path that was offered first wins."""
    paths, offered = [()], {}

    def offer_children(path, weight):
        if len(path) < len(scores.ids):
            for value, token in zip(*scores.topk(list(path), len(path) + 1), strict=True):
                offered[*path, int(token)] = weight + float(value)

    offer_children((), 0.0)
    while offered and len(paths) <= budget:
        seeding = chain_seed and len(paths) <= len(scores.ids)
        choices = [path for path in offered if not seeding or path[:-1] == paths[-1]]
        paths.append(max(choices, key=offered.get))
        offer_children(paths[-1], offered.pop(paths[-1]))

    parents = np.array([paths.index(path[:-1]) if path else -1 for path in paths])
    return Tree(
        tokens=np.array([path[-1] if path else scores.anchor for path in paths]),
        parents=parents,
        depths=np.array([len(path) for path in paths]),
        mask=tree_mask(parents),
    )


def tree_mask(parents):
    """Cell (i, j) is set when j is i or an ancestor of i. Parents come before children; a root's is -1."""
    mask = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            mask[node] |= mask[parent]
    return mask


def reconstruct_indices_from_tree_mask(mask, verified_seq_len):
    """SGLang's positions, retrive_index, retrive_next_token and retrive_next_sibling, of a mask [B, N, N]."""
    batch, size, _ = mask.shape
    ancestors = np.tril(mask, -1)
    positions = np.asarray(verified_seq_len, np.int64)[:, None] + ancestors.sum(axis=-1)
    first_child, next_sibling = np.full((2, batch, size), -1, np.int64)
    for b in range(batch):
        for node in reversed(range(size)):
            if ancestors[b, node].any():
                parent = np.flatnonzero(ancestors[b, node])[-1]
                next_sibling[b, node] = first_child[b, parent]
                first_child[b, parent] = node
    index = np.arange(batch * size, dtype=np.int64).reshape(batch, size)
    return positions.ravel(), index, first_child, next_sibling
