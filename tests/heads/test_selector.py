"""The selector's arithmetic against float64, at sizes that reach every branch of its kernels."""

import numpy as np
import pytest

import pydflash
from tests.heads.checks import (
    COMMON_TYPES,
    FLOATS,
    GGML_PATH_TYPES,
    OTHER_TYPES,
    assert_best,
    assert_close,
    assert_drawn_from,
    rounding,
)
from tests.heads.selector_case import SPREAD, random_case
from tests.support.reference.layers import log_softmax, scale_and_cap

# Sequences and block sizes that give 1, 7, 15, 30, 56, 120, 224, 448 and 490 rows.
BATCHES = [(1, 2), (1, 8), (1, 16), (2, 16), (8, 8), (8, 16), (32, 8), (64, 8), (70, 8)]
SOME_TYPES = ["f32", "bf16", "q8_0", "q4_k"]


def rows(batch):
    return f"{batch[0] * (batch[1] - 1)}rows"


@pytest.mark.parametrize("type", COMMON_TYPES)
def test_every_weight_is_read_from_its_own_column(type, placement):
    """One-hot rows lose nothing to rounding, and with K = V they read the whole head back."""
    vocab, width = 40, 512
    case = random_case(type, vocab, width).but(top_k=vocab)
    selector, seen = case.build(**placement), np.zeros((width, vocab))
    for first in range(0, width, 32):
        scores = selector.score_candidates(np.eye(33, width, first - 1, np.float32), 0)
        np.put_along_axis(seen[first : first + 32], scores.ids, scores.logprobs, axis=-1)
    slack = min(rounding(selector, type), 0.02) * SPREAD / width**0.5 + 2e-6
    assert_close(seen, log_softmax(case.exact.lm_head.T), slack, "weights [column, token]")


@pytest.mark.parametrize("batch", BATCHES, ids=rows)
@pytest.mark.parametrize("type", COMMON_TYPES)
def test_fused_types_at_every_batch(type, batch, device):
    case = random_case(type, vocab=333, hidden=512)
    selector = case.build(device=device)
    assert (selector.device, selector.path, selector.head_type) == (device, "fused", type)
    case.check(selector, *batch)


@pytest.mark.parametrize("type", GGML_PATH_TYPES)
def test_ggml_fallback_takes_every_type(type, device):
    case = random_case(type, vocab=333)
    selector = case.build(device=device, path="ggml")
    assert (selector.device, selector.path, selector.head_type) == (device, "ggml", type)
    for batch in (1, 2), (1, 8), (8, 8), (70, 8):
        case.check(selector, *batch)


@pytest.mark.parametrize("type", OTHER_TYPES)
def test_the_other_types_are_fused_too(type, device):
    case = random_case(type, vocab=333, hidden=768, rank=256, codebooks=type)
    selector = case.build(device=device)
    assert (selector.path, selector.head_type) == ("fused", type)
    for batch in (1, 2), (1, 16), (8, 8):
        case.check(selector, *batch)


@pytest.mark.parametrize(
    ("type", "hidden"), [("q4_1", 96), ("q1_0", 384), ("nvfp4", 320), ("mxfp4", 96), ("f8_e4m3", 67)]
)
def test_the_other_types_with_odd_rows(type, hidden, device):
    case = random_case(type, vocab=131, hidden=hidden)
    case.check(case.build(device=device))


@pytest.mark.parametrize("sequences", [1, 8, 33])
@pytest.mark.parametrize("top_k", [1, 16, 17, 33, 64])
def test_top_k(top_k, sequences, placement):
    case = random_case("f16", hidden=128).but(top_k=top_k)
    case.check(case.build(**placement), sequences)


def test_every_block_size(placement):
    case = random_case("f16", vocab=200, hidden=64).but(top_k=5)
    selector = case.build(**placement)
    for q_len in range(2, 65):
        hidden, anchors = case.inputs(2, q_len, seed=q_len)
        case.check_chains(selector, selector.select_chains(hidden, anchors), hidden, anchors)


def test_the_largest_lattice(placement):
    case = random_case("f16", vocab=200, hidden=64, rank=130).but(top_k=64)
    case.check(case.build(**placement), sequences=8, q_len=64)


@pytest.mark.parametrize(
    ("type", "vocab", "hidden", "rank"),
    [
        ("f32", 1, 1, 1),
        ("f32", 17, 3, 5),
        ("f32", 1031, 67, 33),
        ("f32", 129, 1027, 257),
        ("f16", 5, 64, 8),
        ("f16", 257, 67, 7),
        ("f16", 301, 72, 300),
        ("bf16", 127, 129, 1),
        ("bf16", 301, 1096, 31),
        ("q8_0", 31, 32, 9),
        ("q8_0", 301, 96, 33),
        ("q8_0", 301, 576, 64),
        ("q8_0", 129, 1056, 16),
        ("q4_0", 301, 160, 33),
        ("q4_0", 129, 1152, 16),
        ("q6_k", 129, 256, 16),
        ("q6_k", 131, 1280, 16),
        ("q5_k", 131, 1280, 16),
        ("q4_k", 19, 768, 16),
        ("q4_k", 67, 8448, 16),
    ],
)
def test_odd_sizes(type, vocab, hidden, rank, placement):
    case = random_case(type, vocab, hidden, rank).but(top_k=min(16, vocab))
    selector = case.build(**placement)
    assert (selector.vocab_size, selector.hidden_size, selector.rank) == (vocab, hidden, rank)
    for sequences in 1, 10:
        case.check(selector, sequences)


@pytest.mark.parametrize("type", ["f32", "bf16", "q8_0"])
def test_a_large_vocabulary(type, placement):
    case = random_case(type, vocab=40_003, hidden=64, rank=8)
    case.check(case.build(**placement), sequences=1, q_len=4)


@pytest.mark.parametrize("type", [*COMMON_TYPES, "iq4_xs", "iq2_s"])
def test_many_tiles_of_many_chunks(type, gpu):
    """Each block of threads takes several tiles, and its ring of stages wraps inside a tile."""
    case = random_case.__wrapped__(type, vocab=40_003, hidden=1280, rank=8)
    selector = case.build(device=gpu, path="fused")
    case.check(selector, sequences=1)
    for sequences in 4, 8, 16, 32:
        case.check_sampled(selector, *case.inputs(sequences))


@pytest.mark.parametrize("top_k", [16, 33])
@pytest.mark.parametrize("codebooks", COMMON_TYPES[1:])
def test_quantised_codebooks(codebooks, top_k, placement):
    case = random_case(vocab=150, hidden=64, rank=256, codebooks=codebooks).but(top_k=top_k)
    case.check(case.build(**placement))


@pytest.mark.parametrize("type", ["f16", "bf16", "q8_0", "q6_k"])
def test_weights_are_quantised_on_request(type, placement):
    plain, case = random_case(vocab=150, rank=256), random_case(type, 150, rank=256, codebooks=type)
    selector = plain.build(head_type=type, codebook_type=type, **placement)
    assert selector.head_type == type
    assert selector.weight_bytes < 0.75 * plain.build(**placement).weight_bytes
    case.check(selector)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("type", ["f32", "q8_0"])
def test_hidden_states_of_every_float_type(type, dtype, placement):
    case = random_case(type)
    hidden, anchors = case.inputs(3)
    case.check_sampled(case.build(**placement), hidden.astype(FLOATS[dtype]), anchors.astype(np.int64))


@pytest.mark.parametrize(("multiplier", "cap"), [(0.196116, 20.0), (3.0, None), (1.0, 4.0)])
def test_multiplier_cap_and_temperature(multiplier, cap, placement):
    case = random_case("f16").but(output_multiplier=multiplier, soft_cap=cap)
    selector, (hidden, anchors) = case.build(**placement), case.inputs(1)
    case.check(selector, sequences=9)
    for temperature in 0.3, 2.5:
        case.check_candidates(selector, hidden[0], int(anchors[0]), temperature)


def test_one_sequence_is_the_reference_chain(device):
    case = random_case()
    selector, (hidden, anchors) = case.build(device=device), case.inputs(5)
    expected = [case.exact.select_chain(*sequence).tolist() for sequence in zip(hidden, anchors, strict=True)]
    assert [
        selector.select_chain(*sequence).tolist() for sequence in zip(hidden, anchors, strict=True)
    ] == expected
    assert selector.select_chains(hidden, anchors).tolist() == expected
    assert [chain[1:] for chain in expected] != case.logits(hidden).argmax(axis=-1).tolist()


def test_the_anchors_row_is_not_read(placement):
    case = random_case("f16")
    selector, (hidden, anchors) = case.build(**placement), case.inputs(3)
    expected = selector.select_chains(hidden, anchors)
    hidden[:, 0] = np.nan
    assert np.array_equal(selector.select_chains(hidden, anchors), expected)


def candidates(selector, hidden):
    """The ids [sequences, n, K] of a batch."""
    zeros = np.zeros(len(hidden), np.int64)
    return selector.sample_chains(hidden, zeros, zeros.astype(np.float32), zeros, zeros).ids


@pytest.mark.parametrize("sequences", [1, 10])
@pytest.mark.parametrize("type", SOME_TYPES)
class TestHardLogits:
    def test_equal_logits_go_to_the_lower_id(self, type, sequences, placement):
        case = random_case(type)
        rows = case.exact.lm_head[:90]
        case = case.with_head(np.resize(rows, (700, 256)))
        selector, (hidden, _) = case.build(**placement), case.inputs(sequences)
        ids = candidates(selector, hidden)
        assert_best(ids, case.logits(hidden), case.slack(selector))
        copies_before = np.tril(ids[..., None] % 90 == ids[..., None, :] % 90, -1).sum(axis=-1)
        assert_close(ids // 90, copies_before, 0, "which copy of a repeated row was taken")

    def test_a_zero_state_gives_the_first_ids(self, type, sequences, placement):
        selector = random_case(type).build(**placement)
        hidden = np.zeros((sequences, 8, 256), np.float32)
        assert_close(
            candidates(selector, hidden), np.broadcast_to(np.arange(16), (sequences, 7, 16)), 0, "ids"
        )
        assert not selector.select_chains(hidden, [9] * sequences)[:, 1:].any()
        assert_close(
            selector.score_candidates(hidden[0], 9).logprobs, np.full((7, 16), -np.log(700)), 1e-5, "p"
        )

    def test_all_logits_negative(self, type, sequences, placement):
        """The zeros that pad the last tile must not win."""
        case = random_case(type, vocab=131)
        case = case.with_head(case.exact.lm_head - 0.08)
        selector, hidden = case.build(**placement), abs(case.inputs(sequences)[0])
        assert case.logits(hidden).max() < 0
        assert_best(candidates(selector, hidden), case.logits(hidden), 2 * case.slack(selector))

    @pytest.mark.parametrize("order", [1, -1], ids=["rising", "falling"])
    def test_a_sorted_vocabulary(self, type, sequences, order, placement):
        """All winners lie in one tile, and when logits rise, every token displaces one."""
        case = random_case(type).but(top_k=33)
        hidden = np.broadcast_to(case.inputs(1)[0][0, 1], (sequences, 8, 256))
        case = case.with_head(case.exact.lm_head[np.argsort(case.logits(hidden)[0, 0])[::order]])
        selector = case.build(**placement)
        assert_best(candidates(selector, hidden), case.logits(hidden), case.slack(selector))

    def test_nan_stays_in_its_sequence_and_gives_valid_ids(self, type, sequences, placement):
        case = random_case(type)
        selector, (hidden, anchors) = case.build(**placement), case.inputs(sequences + 1)
        hidden[0, 1, 5], hidden[0, 3], hidden[0, 4, 200], hidden[0, 6, :2] = np.nan, np.nan, np.inf, -np.inf
        chains, ids = selector.select_chains(hidden, anchors), candidates(selector, hidden)
        assert chains.min() >= 0 and chains.max() < 700 and ids.min() >= 0 and ids.max() < 700
        assert np.diff(np.sort(ids)).all()
        case.check_chains(selector, chains[1:], hidden[1:], anchors[1:])
        tree = pydflash.build_tree(selector.score_candidates(hidden[0], 0), 20)
        assert tree.tokens.min() >= 0 and tree.tokens.max() < 700


@pytest.mark.parametrize("scale", [2.0**-30, 2.0**17, 2.0**40], ids=["tiny", "past-float16", "huge"])
@pytest.mark.parametrize("type", COMMON_TYPES)
def test_activations_outside_float16(type, scale, placement):
    case = random_case(type, vocab=333)
    selector, (hidden, _) = case.build(**placement), case.inputs(10)
    hidden[::2] *= scale
    slack = case.slack(selector) * np.resize([scale, 1], (10, 1, 1))
    for sequences in 1, 10:
        assert_best(
            candidates(selector, hidden[:sequences]), case.logits(hidden[:sequences]), slack[:sequences]
        )


@pytest.mark.parametrize("type", FLOATS)
def test_infinite_and_nan_logits(type, placement):
    case = random_case(type, vocab=20, hidden=64).but(top_k=20)
    head = case.exact.lm_head.copy()
    head[[13, 4], 0], head[2, 0], head[[1, 17], 0] = np.inf, np.nan, -np.inf
    selector, (hidden, _) = case.with_head(head).build(**placement), case.inputs(1)
    hidden[..., 0] = 1
    scores = selector.score_candidates(hidden[0], 0)
    assert scores.ids[:, [0, 1, -3, -2, -1]].tolist() == [[4, 13, 1, 2, 17]] * 7
    assert not np.isnan(scores.logprobs).any()
    assert set(selector.select_chain(hidden[0], 0)[1:]) <= {4, 13}


@pytest.mark.parametrize("padded", [[0], [2, 3]], ids=["head", "codebooks"])
def test_padding_rows_are_never_proposed(padded, placement):
    case = random_case("f16", vocab=131)
    weights = list(case.weights)
    for i in padded:
        weights[i] = np.concatenate([weights[i], 50 * weights[i][:61]])
    selector = pydflash.Selector(*weights, **placement)
    assert selector.vocab_size == 131
    case.check(selector, sequences=10)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("vocab", "sequences", "top_k"), [(19, 1, 16), (1031, 70, 33), (40_003, 1, 16)])
def test_chains_from_ready_logits(vocab, sequences, top_k, dtype, placement):
    case = random_case(vocab=vocab, hidden=16, rank=8).but(top_k=top_k, output_multiplier=0.5, soft_cap=9.0)
    hidden, anchors = case.inputs(sequences, q_len=8)
    logits = (hidden @ case.weights[0].T).astype(FLOATS[dtype])
    selector = pydflash.Selector(None, *case.weights[1:], top_k, 0.5, 9.0, **placement)
    chains = selector.select_from_logits(logits, hidden, anchors)

    given = scale_and_cap(logits[:, 1:].astype(np.float64), 0.5, 9.0)
    scores = case.scores(hidden, chains) - case.logits(hidden) + given
    np.put_along_axis(scores, np.argsort(-given, kind="stable")[..., top_k:], -np.inf, axis=-1)
    assert_best(chains[:, 1:, None], scores, 2 * rounding(selector, "f32"))
    assert np.array_equal(chains[:, 0], anchors)
    assert np.array_equal(selector.select_from_logits(logits[:, 1:], hidden, anchors), chains)
    assert np.array_equal(selector.select_from_logits(logits[0], hidden[0], anchors[0]), chains[0])


def test_masked_logits_are_not_proposed(placement):
    case = random_case()
    hidden, anchors = case.inputs(2)
    logits = np.full((2, 7, 700), -np.inf, np.float32)
    logits[0, :, 699], logits[1, :, 300], logits[1, :, :50] = -1e4, 0, np.nan
    chains = case.build(**placement).select_from_logits(logits, hidden, anchors)
    assert chains[:, 1:].tolist() == [[699] * 7, [300] * 7]


def test_sampled_picks_follow_their_probabilities(placement):
    case, draws = random_case(vocab=40, hidden=16).but(top_k=6, output_multiplier=0.3), 2000
    hidden = np.repeat(case.inputs(1, q_len=2)[0], draws, axis=0)
    selector, counter = case.build(**placement), np.arange(draws)
    for seeds, positions in (counter, 0 * counter), (0 * counter + 7, counter):
        sampled = selector.sample_chains(
            hidden, [3] * draws, np.full(draws, 1.5, np.float32), seeds, positions
        )
        scores = case.scores(hidden[:1], sampled.tokens[:1])[0, 0, sampled.ids[0, 0]]
        places = (sampled.tokens[:, 1:] == sampled.ids[0]).argmax(axis=-1)
        assert_drawn_from(places, np.exp(log_softmax(scores / 1.5)))


def test_a_seed_gives_one_chain_in_any_sequence_on_any_device(device):
    case = random_case()
    selector, (hidden, anchors) = case.build(device=device), case.inputs(70)
    sequences = [hidden, anchors, np.full(70, 0.9, np.float32), 2**62 + np.arange(70), np.arange(70)]
    tokens = selector.sample_chains(*sequences).tokens
    assert np.array_equal(selector.sample_chains(*(x[::-1] for x in sequences)).tokens[::-1], tokens)
    for i in 0, 69:
        expected = case.exact.select_chain(hidden[i], anchors[i], 0.9, 2**62 + i, position=i + 1)
        assert np.array_equal(tokens[i], expected)
        assert np.array_equal(selector.sample_chains(*(x[i : i + 1] for x in sequences)).tokens[0], expected)


@pytest.mark.parametrize("sequences", [1, 10])
@pytest.mark.parametrize("type", COMMON_TYPES)
class TestScreen:
    def test_is_exact_while_the_shortlist_holds_the_vocabulary(self, type, sequences, device):
        case = random_case(type, vocab=256)
        case.check(case.build(device=device, screen=True), sequences)

    def test_finds_planted_winners_and_scores_them_exactly(self, type, sequences, device):
        """The rows share a large mean, which would drown two bits if it were not taken out."""
        case = random_case(type, vocab=2001).but(top_k=4)
        hidden, _ = case.inputs(sequences)
        head = case.exact.lm_head + 3 * case.exact.lm_head[0]
        planted = np.random.default_rng(2).permutation(2001)[: sequences * 7 * 4].reshape(sequences, 7, 4)
        head[planted] += hidden[:, 1:, None] * np.linspace(16, 24, 4)[:, None] / 256
        case = case.with_head(head)
        selector = case.build(device=device, screen=True)
        logits, slack = case.logits(hidden), 3 * case.slack(selector)
        assert_best(candidates(selector, hidden), logits, slack)
        scores = selector.score_candidates(hidden[0], 0)
        expected = np.take_along_axis(log_softmax(logits[0]), scores.ids, axis=-1)
        assert_close(scores.logprobs, expected, slack + 0.02, "logprobs")


@pytest.mark.parametrize(("vocab", "hidden", "top_k"), [(40_003, 64, 16), (3001, 576, 33), (1031, 67, 1)])
def test_the_screen_keeps_nearly_every_candidate(vocab, hidden, top_k, device):
    case = random_case("f16", vocab, hidden, rank=8).but(top_k=top_k)
    states, _ = case.inputs(3)
    ids = candidates(case.build(device=device, screen=True), states)
    logits = case.logits(states)
    kept = np.take_along_axis(logits, ids, axis=-1) >= np.sort(logits)[..., -top_k, None]
    assert kept.mean() > 0.9 and np.diff(np.sort(ids)).all()


def test_the_screens_size_is_shown(device):
    case = random_case("f16", vocab=2001, hidden=512)
    assert case.build(device=device).screen_bytes == 0
    assert 2.5 <= case.build(device=device, screen=True).screen_bytes * 8 / (2001 * 512) < 2.7
