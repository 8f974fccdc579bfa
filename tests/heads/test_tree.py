"""Building trees from a selector's scores, and reading their links back from a mask."""

import numpy as np
import pytest

import pydflash
from tests.heads.checks import assert_close
from tests.heads.frameworks import converter, to_numpy
from tests.heads.selector_case import random_case
from tests.support.reference import tree as reference


def scored(top_k=8, q_len=8, **options):
    """The selector's scores of one block, and the reference's."""
    case = random_case().but(top_k=top_k)
    hidden, anchors = case.inputs(1, q_len)
    arguments = hidden[0], int(anchors[0])
    return case.build(**options).score_candidates(*arguments), case.exact.score_candidates(*arguments)


def assert_same_tree(tree, expected):
    for field in "tokens", "parents", "depths", "mask":
        assert_close(getattr(tree, field), getattr(expected, field), 0, field)


@pytest.mark.parametrize("chain_seed", [False, True])
def test_every_budget_gives_the_reference_tree(chain_seed, device):
    scores, exact = scored(device=device)
    for budget in [*range(1, 65), 300]:
        tree = pydflash.build_tree(scores, budget, chain_seed)
        assert len(tree) == budget + 1
        assert_same_tree(tree, reference.build_tree(exact, budget, chain_seed))


@pytest.mark.parametrize(("top_k", "q_len", "size"), [(1, 5, 5), (3, 2, 4), (2, 4, 15)])
def test_a_small_lattice_runs_out_of_paths(top_k, q_len, size):
    scores, exact = scored(top_k, q_len, device="cpu")
    tree = pydflash.build_tree(scores, 31)
    assert len(tree) == size
    assert_same_tree(tree, reference.build_tree(exact, 31))


def test_weights_are_sums_along_the_path_and_the_threshold_prunes():
    scores, exact = scored(device="cpu")
    tree = pydflash.build_tree(scores, 200)
    assert tree.logprobs[0] == 0
    for node in range(1, len(tree)):
        *prefix, token = tree.tokens[tree.mask[node]][1:]
        values, ids = exact.topk(prefix, len(prefix) + 1)
        step = tree.logprobs[node] - tree.logprobs[tree.parents[node]]
        assert step == pytest.approx(values[ids == token][0], abs=1e-4)

    pruned = pydflash.build_tree(scores, 200, threshold=0.03)
    assert 1 < len(pruned) < 200
    assert np.array_equal(pruned.tokens, tree.tokens[np.exp(tree.logprobs) >= 0.03])


def test_equal_weights_go_to_the_better_ranked_candidate(placement):
    case = random_case().but(top_k=2)
    hidden = np.zeros((4, 256), np.float32)
    tree = pydflash.build_tree(case.build(**placement).score_candidates(hidden, 7), 9)
    assert_same_tree(tree, reference.build_tree(case.exact.score_candidates(hidden, 7), 9))


def test_a_tree_prints_a_line_for_each_node():
    tree = pydflash.build_tree(scored()[0], 12)
    lines = str(tree).splitlines()
    assert len(lines) == 13 and str(tree.tokens[0]) in lines[0]
    assert all(str(token) in str(tree) for token in tree.tokens)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"budget": -1}, "budget"),
        ({"budget": 10**6}, "budget"),
        ({"threshold": 1.5}, "threshold"),
        ({"threshold": float("nan")}, "threshold"),
    ],
)
def test_bad_options_are_refused_by_name(options, named):
    with pytest.raises(ValueError, match=named):
        pydflash.build_tree(scored()[0], **options)


def test_topk_refuses_a_path_that_is_not_in_the_lattice():
    scores, _ = scored(q_len=3)
    first, second = scores.ids[:, 0].tolist()
    stranger = min(set(range(9)) - set(scores.ids[0]))
    for prefix, depth, named in [
        ([], 0, "depth"),
        ([first, second], 3, "depth"),
        ([], 2, "prefix"),
        ([first], 1, "prefix"),
        ([stranger], 2, "candidate"),
    ]:
        with pytest.raises(ValueError, match=named):
            scores.topk(prefix, depth)


def random_masks(batch, size):
    """Bushy trees, deep ones and forests in turn."""
    rng, nodes = np.random.default_rng(size), np.arange(size)
    shapes = [
        lambda: np.floor(rng.random(size) * nodes).astype(int) - (nodes == 0),
        lambda: np.maximum(nodes - rng.integers(1, 4, size), -1),
        lambda: np.where(rng.random(size) < 0.3, -1, (nodes - 1) // 40),
    ]
    return np.stack([reference.tree_mask(shapes[b % 3]()) for b in range(batch)])


def assert_indices(indices, mask, lengths):
    expected = reference.reconstruct_indices_from_tree_mask(mask, lengths)
    for name, ours, theirs in zip(indices._fields, indices, expected, strict=True):
        assert_close(to_numpy(ours), theirs, 0, name)


@pytest.fixture
def place(device):
    """Puts a NumPy array on the device."""
    return np.asarray if device == "cpu" else converter("torch", device)


def test_the_documented_mask(place):
    mask = np.array([[[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]], bool)
    indices = pydflash.reconstruct_indices_from_tree_mask(place(mask), place(np.array([12])))
    assert indices.positions.tolist() == [12, 13, 13, 14]
    assert indices.retrive_index.tolist() == [[0, 1, 2, 3]]
    assert indices.retrive_next_token.tolist() == [[1, -1, 3, -1]]
    assert indices.retrive_next_sibling.tolist() == [[-1, 2, -1, -1]]
    assert all(to_numpy(output).dtype == np.int64 for output in indices)


@pytest.mark.parametrize(
    ("batch", "size"),
    [(1, 1), (3, 2), (3, 17), (32, 64), (300, 5), (3, 129), (3, 1024), (3, 1031), (2, 4096)],
)
def test_random_masks(batch, size, place):
    mask, lengths = random_masks(batch, size), 2**33 + np.arange(batch)
    assert_indices(pydflash.reconstruct_indices_from_tree_mask(place(mask), place(lengths)), mask, lengths)


@pytest.mark.parametrize("size", [33, 64])
def test_only_cells_below_the_diagonal_count(size, place):
    mask, lengths = random_masks(3, size), np.int32([5, 0, 7])
    noisy = np.tril(mask, -1) * 255 + np.triu(np.random.default_rng(0).integers(3, size=mask.shape))
    indices = pydflash.reconstruct_indices_from_tree_mask(place(noisy.astype(np.uint8)), place(lengths))
    assert_indices(indices, mask, lengths)


@pytest.mark.parametrize("offset", [0, 3])
def test_a_flat_mask_at_any_address_fills_the_callers_outputs(offset, place):
    mask, lengths = random_masks(3, 48), np.arange(3)
    flat = place(np.concatenate([np.ones(offset, bool), mask.ravel()]))[offset:]
    out = tuple(place(np.full(shape, 99)) for shape in [3 * 48, (3, 48), (3, 48), (3, 48)])
    indices = pydflash.reconstruct_indices_from_tree_mask(flat, place(lengths), out)
    assert all(ours is given for ours, given in zip(indices, out, strict=True))
    assert_indices(indices, mask, lengths)


def test_a_strided_mask(place):
    mask, lengths = random_masks(3, 20), np.arange(3)
    corner = place(mask)[:, :13, :13]
    assert_indices(
        pydflash.reconstruct_indices_from_tree_mask(corner, place(lengths)), mask[:, :13, :13], lengths
    )


@pytest.mark.parametrize(
    ("mask", "lengths", "out", "error", "named"),
    [
        (np.ones((2, 3, 4), bool), [1, 2], None, ValueError, "mask"),
        (np.ones(20, bool), [1, 2], None, ValueError, "mask"),
        (np.ones((2, 3, 3), bool), [1], None, ValueError, "verified_seq_len|mask"),
        (np.broadcast_to(True, (1, 4097, 4097)), [1], None, ValueError, "4096"),
        (np.ones((1, 3, 3), np.float32), [1], None, TypeError, "mask"),
        (np.ones((1, 3, 3), bool), [1.5], None, TypeError, "verified_seq_len"),
        (np.ones((1, 3, 3), bool), [1], tuple(np.zeros((4, 1, 2), np.int64)), ValueError, "out|positions"),
        (np.ones((1, 3, 3), bool), [1], tuple(np.zeros((4, 1, 3), np.int32)), TypeError, "out|positions"),
    ],
)
def test_bad_masks_are_refused_by_name(mask, lengths, out, error, named):
    with pytest.raises(error, match=named):
        pydflash.reconstruct_indices_from_tree_mask(mask, lengths, out)
