"""The references agree with other people's implementations, and the tiny models exercise every tensor."""

import struct

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from tests.support import drafters, scripted, targets
from tests.support.checkpoint import Checkpoint
from tests.support.reference import arctic, backbone, layers, markov, noise, target, tree
from tests.support.reference.selector import Selector


def test_dflash2_matches_its_authors(shared):
    golden = np.load(shared / "golden/dflash2_blocks.npz")
    drafter = Checkpoint.load(shared / "drafters/smollm2-135m-dflash2")
    files = ["config.json", "model.safetensors"]
    smollm2 = Checkpoint.load(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
    embedding = smollm2.tensors["model.embed_tokens.weight"]
    features = target.forward(smollm2, golden["tokens"], np.float32).features(
        drafter.setting("target_layer_ids")
    )
    selector = Selector.from_checkpoint(drafter, embedding)

    for i, position in enumerate(golden["anchor_positions"]):
        anchor, expected = golden["tokens"][position], golden["hidden"][i]
        hidden = backbone.hidden_block(drafter, features[:position], embedding, anchor)
        assert np.linalg.norm(hidden - expected) < 1e-3 * np.linalg.norm(expected)
        assert np.array_equal(np.sort(selector.score_candidates(hidden, anchor).ids), golden["candidates"][i])
        assert np.array_equal(selector.select_chain(hidden, anchor), golden["chains"][i])


def test_arctic_matches_its_authors(shared):
    golden = np.load(shared / "golden/arctic_steps.npz")
    model = Checkpoint.load(shared / "drafters/smollm2-135m-arctic")
    tokens, logits = arctic.propose(model, golden["hidden"], golden["last_tokens"], 3)
    assert np.array_equal(tokens, golden["proposals"])
    np.testing.assert_allclose(np.sort(logits)[..., :-3:-1], golden["top2_logits"], atol=1e-3)


def test_indices_of_the_documented_mask():
    mask = np.array([[[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]]], bool)
    assert np.array_equal(tree.tree_mask([-1, 0, 0, 2]), mask[0])
    assert [output.tolist() for output in tree.reconstruct_indices_from_tree_mask(mask, [12])] == [
        [12, 13, 13, 14],
        [[0, 1, 2, 3]],
        [[1, -1, 3, -1]],
        [[-1, 2, -1, -1]],
    ]


def test_cells_above_the_diagonal_make_no_links():
    mask = np.triu(np.ones((2, 3, 3), bool))
    positions, index, first_child, next_sibling = tree.reconstruct_indices_from_tree_mask(mask, [5, 7])
    assert positions.tolist() == [5, 5, 5, 7, 7, 7]
    assert index.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert first_child.max() == next_sibling.max() == -1


@pytest.mark.parametrize(
    ("data", "seed", "expected"),
    [
        (b"", 1, 0x514E28B7),
        (b"\0\0\0\0", 0, 0x2362F9DE),
        (b"\xff\xff\xff\xff", 0, 0x76293B50),
        (b"\x21\x43\x65\x87", 0x5082EDEE, 0x2362F9DE),
        (b"test", 0, 0xBA6BD213),
        (b"abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq", 0, 0xEE925B90),
    ],
)
def test_murmur3_gives_the_known_hashes(data, seed, expected):
    assert noise.murmur3(struct.unpack(f"<{len(data) // 4}I", data), seed) == expected


def test_noisy_picks_follow_the_softmax():
    logits, ids, draws = np.array([1.0, 0.0, 0.5, -1.0]), np.arange(4), 2000
    picks = [noise.pick(logits, ids, 0.8, 2**63 + 5, position) for position in range(draws)]
    expected = draws * np.exp(layers.log_softmax(logits / 0.8))
    chi_square = ((np.bincount(picks) - expected) ** 2 / expected).sum()
    assert chi_square < 16.27  # p = 0.001, with 3 degrees of freedom


def test_ties_go_to_the_lower_id_and_nan_comes_last():
    selector = Selector(
        np.array([[np.nan], [1], [2], [1], [2]]), np.ones((1, 1)), *np.zeros((2, 5, 1)), top_k=5
    )
    assert selector.score_candidates(np.ones((2, 1)), 0).ids.tolist() == [[2, 4, 1, 3, 0]]
    assert selector.select_chain(np.ones((2, 1)), 0).tolist() == [0, 2]
    assert selector.select_chain(np.full((2, 1), np.nan), 3).tolist() == [3, 0]


def test_a_tree_holds_the_heaviest_paths_or_begins_with_the_chain():
    selector = Selector.from_checkpoint(drafters.dflash2(top_k=3), targets.tiny().head)
    hidden = np.random.default_rng(0).standard_normal((5, 128))
    scores = selector.score_candidates(hidden, 7)
    paths = [((), 0.0)]
    for path, weight in paths:
        if len(path) < 4:
            values, ids = scores.topk(path, len(path) + 1)
            paths += [((*path, token), weight + value) for value, token in zip(values, ids, strict=True)]
    heaviest = [(7, *path) for path, _ in sorted(paths, key=lambda entry: -entry[1])]

    for budget in (1, 20, 500):
        built = tree.build_tree(scores, budget)
        assert [tuple(built.tokens[row]) for row in built.mask] == heaviest[: budget + 1]
    seeded = tree.build_tree(scores, 20, chain_seed=True)
    assert np.array_equal(seeded.tokens[:5], selector.select_chain(hidden, 7))
    assert seeded.parents[:5].tolist() == [-1, 0, 1, 2, 3]


@pytest.mark.parametrize(
    ("is_causal", "sliding", "full"),
    [
        (None, ["01100", "00110", "00011"], ["11111"] * 3),
        (False, ["01110", "00111", "00011"], ["11111"] * 3),
        (True, ["01100", "00110", "00011"], ["11100", "11110", "11111"]),
    ],
)
def test_what_a_block_row_sees(is_causal, sliding, full):
    config = drafters.dflash(
        window=2, layer_types=[drafters.SLIDING, drafters.FULL], is_causal=is_causal
    ).config
    for layer, rows in enumerate([sliding, full]):
        assert backbone.visibility(config, layer, 2, 3).tolist() == [[c == "1" for c in row] for row in rows]


def outputs(model):
    """The scores that a tiny drafter gives after a fixed text of the tiny target."""
    llama = targets.tiny()
    state = target.forward(llama.as_checkpoint(), range(12))
    if "n_predict" in model.config:
        return arctic.propose(model, state.hidden, np.arange(12), 3)[1]
    block = backbone.hidden_block(
        model, state.features(model.setting("target_layer_ids")), llama.embedding, 40
    )
    if "markov_rank" in model.config:
        steps = markov.draft(model, block, llama.head, 40)
        return np.append(steps.logits, steps.confidence)
    return Selector.from_checkpoint(model, llama.head).score_candidates(block, 40).after([])


@pytest.mark.parametrize(
    "model",
    [
        drafters.dflash2(layers=1, attention_bias=True, taps=3, own_head=True),
        drafters.dspark(layers=1, head_type="gated", confidence_with_markov=False),
        drafters.dspark(layers=1, head_type="rnn", draft_vocab=100),
        drafters.arctic("mlp", tied=False),
        drafters.arctic("sum_rnn", scale_input=False),
        drafters.arctic("sum_lstm"),
    ],
    ids=["dflash2", "gated", "rnn", "mlp", "sum_rnn", "sum_lstm"],
)
def test_every_tensor_of_a_tiny_drafter_matters(model, tmp_path):
    expected = outputs(Checkpoint.load(model.save(tmp_path)))
    for name, tensor in model.tensors.items():
        changed = outputs(Checkpoint(model.config, model.tensors | {name: np.ones_like(tensor)}))
        # The first forget gate multiplies an empty cell.
        assert (abs(changed - expected).max() > 0.01) == (name != "forget_proj.0.weight"), name


@pytest.mark.parametrize(
    "option",
    [
        {"window": 8},
        {"is_causal": True},
        {"rope_theta": 1000.0},
        {"rope_scaling": drafters.LINEAR},
        {"rope_scaling": drafters.YARN},
        {"output_multiplier": 0.5},
        {"soft_cap": 5.0},
        {"input_embedding_scale": 2.0},
        {"feature_layers": (0, 3)},
    ],
    ids=str,
)
def test_every_setting_of_a_tiny_drafter_matters(option):
    assert abs(outputs(drafters.dflash2(**option)) - outputs(drafters.dflash2())).max() > 0.01


def test_scripted_drafters():
    texts = [1, 10, 20, 30, 40], [2, 50, 60]
    assert scripted.Chain(*texts)([2], 3) == [50, 60]
    assert scripted.Chain(*texts, spoil_at=2)([1], 3) == [10, 19, 30]
    side = scripted.SideBranch(*texts, depths=[2], decoy_length=2)
    assert side([1], 5) == ([10, 19, 30, 20, 30], [-1, 0, 1, 0, 3])

    drafter = scripted.AlwaysWrong(*texts, right_from=3)
    assert [drafter(tokens, 2) for tokens in ([1], [1, 10, 20], [9])] == [[9, 19], [30, 40], []]
    drafter.right = True
    assert drafter([1], 2) == [10, 20]
    assert (drafter.calls, drafter.lost) == (4, 1)
