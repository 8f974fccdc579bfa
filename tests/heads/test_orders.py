"""The best K of a vocabulary that many blocks of threads share, in orders that defeat their shortcuts.

All logits are whole numbers that every path computes exactly, so no near tie is excused.
"""

import numpy as np
import pytest

import pydflash
from tests.heads.checks import assert_best

VOCAB = 70_013  # three tiles for a block of the widest scan, and a last run that is not whole


def patterns():
    """Logits [patterns, V], of magnitudes below 2^18."""
    tokens, random = np.arange(VOCAB), np.random.default_rng(0)
    shuffled = random.permutation(VOCAB)
    rows = [tokens, -tokens, tokens // 1000, 0 * tokens, -1 - shuffled, shuffled, shuffled % 7]
    rows += [tokens % 16 * 8192 + tokens // 16, -abs(tokens - 40_000), tokens % 2112]
    return np.stack([*rows, np.where(tokens == VOCAB - 1, 5, -3)])


@pytest.mark.parametrize("top_k", [1, 16, 17, 64])
@pytest.mark.parametrize("type", ["f32", "f16", "bf16"])
def test_from_a_head(type, top_k, device):
    """Three columns hold a pattern's digits in base 64, and a row of hidden states adds them up."""
    logits, places = patterns(), np.array([1, 64, 4096])
    digits = np.sign(logits)[..., None] * (abs(logits)[..., None] // places % 64)
    head = np.zeros((VOCAB, 64), np.float32)
    head[:, : 3 * len(logits)] = digits.transpose(1, 0, 2).reshape(VOCAB, -1)
    readers = np.zeros((len(logits), 64), np.float32)
    readers[:, : 3 * len(logits)] = np.kron(np.eye(len(logits)), places)
    codebook = np.zeros((VOCAB, 4), np.float32)
    selector = pydflash.Selector(head, readers[:4], codebook, codebook, top_k, head_type=type, device=device)

    expected = np.argsort(-logits, kind="stable")[:, :top_k]
    for sequences in [2] if device == "cpu" else [1, 2, 4, 8, 16, 32, 40]:
        which = (np.arange(sequences * 8).reshape(sequences, 8) * 3) % len(logits)
        zeros = np.zeros(sequences, np.int64)
        sampled = selector.sample_chains(readers[which], zeros, zeros.astype(np.float32), zeros, zeros)
        np.testing.assert_array_equal(sampled.ids, expected[which[:, 1:]], f"{sequences} sequences")


@pytest.mark.parametrize("top_k", [1, 16, 17, 64])
@pytest.mark.parametrize("copies", [1, 5], ids=["one-round", "many-rounds"])
def test_from_ready_logits(copies, top_k, device):
    masked = np.full(VOCAB, -np.inf)
    masked[[9, 50_000]], masked[::3], masked[69_998] = 1, np.nan, np.inf
    logits = np.tile(np.vstack([patterns(), masked]), (copies, 1)).astype(np.float32)
    table = np.zeros((VOCAB, 4), np.float32)
    scores = pydflash.MarkovChain(table, table, device=device).score_candidates(logits, 0, top_k=top_k)
    assert_best(scores.ids, logits, 0)


@pytest.mark.parametrize("rows", [1, 11, 33, 70])
def test_from_a_head_and_base_logits(rows, device):
    base = np.resize(patterns(), (rows, 2, VOCAB)).astype(np.float32)
    w1, w2 = np.zeros((2, VOCAB, 64), np.float16)
    w1[:, 0], w2[:, 0] = 1, np.arange(VOCAB) % 5
    tokens = pydflash.MarkovChain(w1, w2, device=device).run(base, [0] * rows).tokens
    np.testing.assert_array_equal(tokens, (base + w2[:, 0]).argmax(axis=-1))
