"""Trees from a caller's own candidates, and verifying drafts against a caller's own logits."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import pydflash
from pydflash import TreeScores
from tests.heads.checks import assert_drawn_from
from tests.heads.frameworks import converter
from tests.heads.selector_case import random_case
from tests.support.reference import noise
from tests.support.reference.layers import log_softmax
from tests.support.weights import RandomWeights

IDS = np.array([[5, 3, 9], [1, 2, 4], [8, 7, 6], [5, 0, 2]])


def paths(tree):
    return [tuple(tree.tokens[row][1:].tolist()) for row in tree.mask[1:]]


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 3)], ids=["independent", "pairs"])
def test_own_candidates_give_the_most_probable_paths(shape, normalize):
    given = log_softmax(RandomWeights(0).normal(*shape[:-1], 6, std=2))[..., :3]
    exact = log_softmax(given) if normalize else given
    exact = exact if exact.ndim == 3 else np.repeat(exact[:, None], 3, axis=1)
    weights = {}
    for depth in range(1, 5):
        for places in itertools.product(range(3), repeat=depth):
            steps = range(depth), (0, *places[:-1]), places
            weights[tuple(IDS[range(depth), places].tolist())] = exact[steps].sum()
    best = sorted(weights, key=weights.get, reverse=True)[:20]

    scores = TreeScores.from_top_k(42, IDS, given + 7 * normalize, normalize=normalize)
    tree = pydflash.build_tree(scores, 20)
    assert (tree.tokens[0], paths(tree)) == (42, best)
    np.testing.assert_allclose(tree.logprobs[1:], [weights[path] for path in best], atol=1e-5)


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        ({"anchor": -1}, ValueError, "anchor"),
        ({"ids": IDS[0]}, ValueError, "ids"),
        ({"ids": IDS[:0]}, ValueError, "positions"),
        ({"ids": np.arange(65)[None]}, ValueError, "candidates.*64"),
        ({"ids": IDS / 2}, TypeError, "ids"),
        ({"ids": IDS - 1}, ValueError, "-1"),
        ({"ids": IDS + 2**31}, ValueError, "ids"),
        ({"ids": IDS // 2}, ValueError, "twice"),
        ({"logprobs": np.zeros((3, 4))}, ValueError, r"logprobs.*\[4, 3\]"),
        ({"logprobs": np.full((4, 3), np.nan)}, ValueError, "NaN"),
        ({"logprobs": np.ones((4, 3))}, ValueError, "normalize=True"),
    ],
)
def test_bad_candidates_are_refused_by_name(change, error, named):
    with pytest.raises(error, match=named):
        TreeScores.from_top_k(**{"anchor": 0, "ids": IDS, "logprobs": -np.ones((4, 3))} | change)


TABLE = RandomWeights(2).normal(12, 12, std=2)
"""A target whose logits depend on the last token alone."""


def draft_from(anchor, shape):
    """A drafter that knows the target only roughly."""
    rough = log_softmax(TABLE + RandomWeights(3).normal(12, 12))
    pairs = np.stack([np.broadcast_to(rough[anchor], (12, 12)), rough, rough])
    scores = TreeScores.from_top_k(anchor, np.tile(np.arange(12), (3, 1)), pairs)
    if shape == "tree":
        return pydflash.build_tree(scores, 15)
    return pydflash.build_tree(scores, 3, chain_seed=True).tokens


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("shape", ["chain", "tree"])
def test_verified_drafts_give_the_plain_text(shape, temperature):
    seed, plain = 2**63 + 5, [0]
    while len(plain) < 60:
        plain.append(noise.pick(TABLE[plain[-1]], np.arange(12), temperature, seed, len(plain)))

    text, rounds = [0], 0
    while len(text) < 60:
        draft = draft_from(text[-1], shape)
        nodes = getattr(draft, "tokens", draft)
        path = pydflash.verify(
            draft, TABLE[nodes], temperature=temperature, seed=seed, position=len(text) - 1
        )
        assert nodes[path.nodes].tolist() == [text[-1], *path.tokens[:-1]]
        text, rounds = text + path.tokens, rounds + 1
    assert text[:60] == plain
    assert rounds < 45


def test_samples_have_the_targets_distribution():
    logits = RandomWeights(0).normal(2, 6, std=0.7)
    picks = [pydflash.verify([0, 3], logits, temperature=0.9, seed=s, position=4).tokens for s in range(3000)]
    expected = np.exp(log_softmax(logits / 0.9))
    assert_drawn_from([tokens[0] for tokens in picks], expected[0])
    assert_drawn_from([tokens[1] for tokens in picks if tokens[0] == 3], expected[1])


def test_a_target_that_scores_as_the_selector_does_accepts_its_whole_sampled_chain():
    case = random_case(vocab=16, hidden=32).but(top_k=16)
    hidden, anchors = case.inputs(1)
    chain = case.build(device="cpu").sample_chains(hidden, anchors, 1.5, [-9], [30]).tokens[0]
    logits = np.concatenate([case.scores(hidden[0], chain), np.zeros((1, 16))])
    path = pydflash.verify(chain, logits, temperature=1.5, seed=-9, position=30)
    assert path.tokens[:-1] == chain[1:].tolist()


def test_a_tiny_temperature_is_greedy_and_nan_is_never_drawn():
    logits = np.float32([[np.nan, 30, 40, -np.inf, 35]])
    assert pydflash.verify([0], logits, temperature=1e-38, seed=1, position=0).tokens == [2]


def test_a_callers_own_picks_choose_the_branch():
    tree = pydflash.build_tree(
        TreeScores.from_top_k(7, [[1, 2], [3, 4]], np.log([[0.6, 0.4], [0.9, 0.1]])), 4
    )
    assert paths(tree) == [(1,), (1, 3), (2,), (2, 3)]
    assert pydflash.accept(tree, [2, 3, 9, 3, 8]) == ([2, 3, 8], [0, 3, 4])
    assert pydflash.accept(tree, [3, 3, 9, 3, 8]) == ([3], [0])
    assert pydflash.accept([7, 1, 3], [1, 4, 5]) == ([1, 4], [0, 1])


@pytest.mark.parametrize("framework", ["torch", "cupy", "jax"])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_arrays_of_any_framework(framework, dtype, device):
    if (framework, device) == ("cupy", "cpu"):
        pytest.skip("CuPy has no host arrays")
    convert, logprobs = converter(framework, device), -RandomWeights(0).rng.random((4, 3)).astype(dtype)
    tree = pydflash.build_tree(TreeScores.from_top_k(0, convert(IDS.astype(np.int32)), convert(logprobs)))
    assert paths(tree) == paths(pydflash.build_tree(TreeScores.from_top_k(0, IDS, logprobs)))
    logits = TABLE[tree.tokens].astype(dtype)
    for options in {}, {"temperature": 2, "seed": 1, "position": 0}:
        expected = pydflash.verify(tree, logits.astype(np.float32), **options)
        assert pydflash.verify(tree, convert(logits), **options) == expected


@pytest.mark.parametrize(
    ("draft", "rows", "options", "error", "named"),
    [
        ([1, 2], 3, {}, ValueError, r"logits.*\[2, V\]"),
        ([], 0, {}, ValueError, "anchor"),
        ([[1, 2]], 2, {}, ValueError, "draft"),
        ([1.5, 2], 2, {}, TypeError, "draft"),
        ([1, 2], 2, {"temperature": 1}, ValueError, "seed"),
        ([1, 2], 2, {"temperature": -1, "seed": 0, "position": 0}, ValueError, "temperature"),
        ([1, 2], 2, {"temperature": 1, "seed": 2**64, "position": 0}, ValueError, "seed"),
        ([1, 2], 2, {"temperature": 1, "seed": 0, "position": -1}, ValueError, "position"),
    ],
)
def test_bad_drafts_are_refused_by_name(draft, rows, options, error, named):
    with pytest.raises(error, match=named):
        pydflash.verify(draft, TABLE[:rows], **options)


def test_picks_must_cover_the_draft():
    with pytest.raises(ValueError, match="picks has 1 tokens"):
        pydflash.accept([1, 2], [2])
