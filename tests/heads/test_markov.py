"""The DSpark Markov chain against float64, and against the `speculators` package."""

import importlib.util
import runpy
from pathlib import Path

import numpy as np
import pytest

import pydflash
from tests.heads.checks import (
    COMMON_TYPES,
    FLOATS,
    GGML_PATH_TYPES,
    assert_close,
    assert_drawn_from,
    rounding,
)
from tests.heads.markov_case import KINDS, SPREAD, Case, sampling
from tests.support import drafters
from tests.support.reference import markov
from tests.support.reference.layers import log_softmax, ranking
from tests.support.tokenizer import VOCAB
from tests.support.weights import RandomWeights


@pytest.mark.parametrize("rows", [1, 9, 33, 130])
@pytest.mark.parametrize("type", COMMON_TYPES)
def test_fused_types_at_every_batch(type, rows, device):
    case = Case(type=type, rank=256)
    chain = case.build(device=device)
    assert (chain.device, chain.path) == (device, "fused")
    case.check(chain, case.inputs(rows, 3))
    case.check(chain, case.inputs(rows, 3) | sampling(rows, 3))


@pytest.mark.parametrize("type", ["q5_0", "iq2_xs"])
def test_other_types_are_fused_too(type, device):
    case = Case(type=type, rank=256)
    case.check(case.build(device=device, path="fused"), case.inputs(9) | sampling(9))


@pytest.mark.parametrize("type", GGML_PATH_TYPES)
def test_ggml_fallback_takes_every_type(type, device):
    case = Case(type=type, rank=256)
    case.check(case.build(device=device, path="ggml"), case.inputs(9) | sampling(9))


@pytest.mark.parametrize("top_k", [None, 5])
@pytest.mark.parametrize("draft_vocab", [None, 101])
@pytest.mark.parametrize("kind", KINDS)
def test_head_types(kind, draft_vocab, top_k, placement):
    case = Case(kind, draft_vocab=draft_vocab, output_multiplier=0.7, soft_cap=6.0)
    chain = case.build(top_k=top_k, **placement)
    case.check(chain, case.inputs(10, 7), top_k)
    case.check(chain, case.inputs(10, 7) | sampling(10, 7), top_k)


@pytest.mark.parametrize(
    ("kind", "type", "vocab", "rank", "rows", "steps"),
    [
        ("vanilla", "f32", 1, 1, 1, 1),
        ("gated", "f16", 17, 7, 3, 63),
        ("rnn", "bf16", 1031, 33, 2, 4),
        ("rnn", "q8_0", 129, 288, 2, 4),
        ("gated", "f16", 50, 16, 450, 2),
        ("vanilla", "bf16", 40_003, 32, 2, 3),
    ],
)
def test_odd_sizes(kind, type, vocab, rank, rows, steps, placement):
    case = Case(kind, type, vocab, rank, width=19)
    chain, inputs = case.build(**placement), case.inputs(rows, steps) | sampling(rows, steps)
    case.check(chain, inputs)
    case.check(chain, inputs | {"top_k": min(vocab, 17)}, min(vocab, 17))


@pytest.mark.parametrize("dtype", FLOATS)
def test_inputs_of_every_float_type(dtype, placement):
    case = Case("gated", "bf16")
    inputs = case.inputs(4)
    inputs |= {name: inputs[name].astype(FLOATS[dtype]) for name in ("base_logits", "hidden")}
    case.check(case.build(**placement), inputs)
    case.check(case.build(top_k=16, **placement), inputs, 16)


def test_w2_is_quantised_on_request(placement):
    plain, case = Case(rank=256), Case(type="q6_k", rank=256)
    chain = plain.build(w2_type="q6_k", **placement)
    assert chain.weight_bytes < 0.7 * plain.build(**placement).weight_bytes
    case.check(chain, case.inputs(4))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("type", ["f32", "bf16"])
def test_slots_padding_rows_and_the_logits_cache(type, dtype, placement):
    case = Case(type=type, output_multiplier=0.7, soft_cap=6.0)
    slots = np.int32([4, -1, 0, 2, -1])
    cache = np.full((6, 5, case.vocab), 99, FLOATS[dtype])
    inputs = (
        case.inputs(5) | sampling(6) | {"logits_cache": cache, "idx_map": np.repeat(slots[:, None], 5, 1)}
    )
    inputs |= {"sample_pos": inputs["sample_pos"][:5], "prev": np.arange(9), "prev_indices": [8, 0, 3, 3, 1]}
    chain = case.build(**placement)
    _, logits = case.check(chain, inputs)

    expected = np.full(cache.shape, 99.0)
    expected[slots[slots >= 0]] = logits[slots >= 0]
    stored = {"f32": 0, "f16": 2**-9, "bf16": 2**-6}[dtype]
    assert_close(cache, expected, case.slack(chain) + stored, "the cache [slot, step, token]")


def test_sampled_picks_follow_the_softmax(placement):
    case, draws = Case(vocab=6, output_multiplier=0.3), 2000
    one, counter = case.inputs(1, 1), np.arange(draws)
    inputs = {name: np.repeat(value, draws, axis=0) for name, value in one.items()}
    inputs["temperatures"] = np.full(draws, 1.5, np.float32)
    expected = np.exp(log_softmax(case.walk(0, None, one).logits[0] / 1.5))
    chain = case.build(**placement)
    for seeds, positions in (counter, 0 * counter), (0 * counter + 7, counter):
        assert_drawn_from(
            chain.run(**inputs, seeds=seeds, sample_pos=positions[:, None]).tokens[:, 0], expected
        )


def test_picks_do_not_depend_on_the_row_the_batch_or_the_device(device):
    case = Case("rnn")
    inputs = case.inputs(20) | sampling(20)
    chain = case.build(device=device)
    tokens = case.build(device="cpu", path="ggml").run(**inputs).tokens
    for rows in slice(None), slice(None, None, -1), slice(17, 18):
        assert np.array_equal(chain.run(**{name: x[rows] for name, x in inputs.items()}).tokens, tokens[rows])


@pytest.mark.parametrize("top_k", [None, 4])
def test_ties_negative_logits_and_nan(top_k, placement):
    chain = pydflash.MarkovChain(*np.zeros((2, 131, 32), np.float16), top_k=top_k, **placement)
    base = np.full((4, 3, 131), -9, np.float32)
    base[1, :, [130, 64]], base[2, :, 1:], base[2, :, 0], base[3] = -8, -np.inf, np.nan, np.nan
    base[2, :, 77] = -1e30
    assert chain.run(base, [5] * 4).tokens.T.tolist() == [[0, 64, 77, 0]] * 3


@pytest.mark.parametrize("draft_vocab", [None, 101])
@pytest.mark.parametrize("kind", KINDS)
def test_tree_scores(kind, draft_vocab, placement):
    """A vanilla head scores every branch, and the others their own greedy chain."""
    case = Case(kind, draft_vocab=draft_vocab, output_multiplier=0.7, soft_cap=6.0)
    chain, inputs = case.build(**placement), case.inputs(1)
    scores = chain.score_candidates(**{name: value[0] for name, value in inputs.items()}, top_k=6)
    places = ranking(inputs["base_logits"][0])[:, :6]
    assert np.array_equal(scores.ids, case.target_ids[places])

    greedy = chain.run(**inputs, top_k=6).tokens[0].tolist()
    path = scores.ids[:, 3].tolist() if kind == "vanilla" else greedy
    for step, logits in enumerate(case.walk(0, path, inputs, top_k=6).logits):
        values, ids = scores.topk(path[:step], step + 1)
        expected = log_softmax(logits)[np.searchsorted(case.target_ids, ids)]
        assert_close(values, expected, 2 * case.slack(chain), f"topk at depth {step + 1}")
    tree = pydflash.build_tree(scores, 12, chain_seed=True)
    assert tree.tokens[:6].tolist() == [inputs["prev"][0], *greedy]


@pytest.mark.parametrize("kind", KINDS)
def test_agrees_with_speculators(kind, placement):
    package = importlib.util.find_spec("speculators") or pytest.skip("needs speculators")
    torch = pytest.importorskip("torch")
    # This one file needs torch alone; importing the package would need its whole training stack.
    definitions = runpy.run_path(str(Path(package.origin).parent / "models/dspark/model_definitions.py"))
    case = Case(kind, draft_vocab=101)
    theirs = definitions["MarkovHead"](
        verifier_vocab_size=333, draft_vocab_size=101, markov_rank=32, hidden_size=24, head_type=kind
    )
    theirs.load_state_dict({name: torch.from_numpy(tensor) for name, tensor in case.tensors.items()})

    chain, inputs, cache = case.build(**placement), case.inputs(16, 7), np.zeros((16, 7, 101), np.float32)
    tokens, embeddings = chain.run(**inputs, logits_cache=cache)
    before = torch.from_numpy(np.column_stack([inputs["prev"], tokens[:, :-1]]))
    hidden = torch.from_numpy(inputs["hidden"]) if "hidden" in inputs else None
    with torch.no_grad():
        logits = (
            inputs["base_logits"] + theirs.block_bias(prev_token_ids=before, hidden_states=hidden).numpy()
        )
        assert np.array_equal(embeddings, theirs.prev_embeddings(before))
    assert_close(cache, logits, case.slack(chain), "logits [row, step, token]")
    assert np.array_equal(tokens, case.target_ids[cache.argmax(axis=-1)])


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"w2": zeros(50, 9)}, "w2"),
        ({"w1": zeros(50)}, "w1"),
        ({"w2": zeros(60, 8), "target_ids": np.arange(60)}, "target_ids"),
        ({"w2": zeros(40, 8), "target_ids": np.arange(41)}, "target_ids"),
        ({"target_ids": np.arange(50) - 1}, "target_ids"),
        ({"gate_weight": zeros(7, 20), "gate_bias": zeros(7)}, "gate_weight"),
        ({"gate_weight": zeros(8, 8), "gate_bias": zeros(8)}, "gate_weight"),
        ({"gate_weight": zeros(8, 20), "gate_bias": zeros(9)}, "gate_bias"),
        ({"gate_bias": zeros(8)}, "gate_"),
        ({"joint_weight": zeros(8, 28), "joint_bias": zeros(8)}, "joint_weight"),
        ({"gate_weight": zeros(8, 20), "joint_weight": zeros(24, 28)}, "gate_weight|joint_weight"),
        ({"top_k": 65}, "top_k"),
        ({"soft_cap": -1.0}, "soft_cap"),
        ({"output_multiplier": float("nan")}, "output_multiplier"),
        ({"w2_type": "q4_k"}, "(?i)q4_k"),
    ],
)
def test_bad_weights_are_refused_by_name(options, named):
    with pytest.raises(ValueError, match=named):
        pydflash.MarkovChain(**{"w1": zeros(50, 8), "w2": zeros(50, 8)} | options)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"base_logits": zeros(2, 5, 332)}, "base_logits"),
        ({"base_logits": zeros(5, 333)}, "base_logits"),
        ({"prev": [1, 333]}, "333"),
        ({"prev": [-1, 0]}, "prev"),
        ({"prev": [1, 2, 3]}, "prev"),
        ({"prev_indices": [0, 2]}, "prev_indices"),
        ({"hidden": None}, "hidden"),
        ({"hidden": zeros(2, 4, 24)}, "hidden"),
        ({"seeds": [1, 2]}, "temperatures"),
        (sampling(2) | {"temperatures": [1.0, -1.0]}, "temperature"),
        (sampling(2) | {"seeds": [1]}, "seeds"),
        (sampling(2, steps=4), "sample_pos"),
        (sampling(2) | {"idx_map": [[0] * 5, [2] * 5]}, "idx_map"),
        ({"logits_cache": zeros(2, 5, 332)}, "logits_cache"),
        ({"logits_cache": zeros(1, 5, 333)}, "logits_cache"),
        ({"logits_cache": zeros(2, 5, 333), "top_k": 4}, "logits_cache"),
        ({"top_k": 65}, "top_k"),
        ({"out": (zeros(2, 4, dtype=np.int32), zeros(2, 5, 32))}, "out"),
    ],
)
def test_bad_inputs_are_refused_by_name(change, named, device):
    case = Case("gated")
    chain = case.build(device=device)
    with pytest.raises(ValueError, match=named):
        chain.run(**case.inputs(2) | change)
    case.check(chain, case.inputs(2))


@pytest.mark.usefixtures("private_cache")
@pytest.mark.parametrize(
    "options",
    [{"head_type": kind} for kind in KINDS]
    + [{"draft_vocab": 100}, {"output_multiplier": 0.3, "soft_cap": 2.0}],
    ids=str,
)
def test_load_gives_the_drafters_chain(options, device, tmp_path):
    model, random = drafters.dspark(**options), RandomWeights(1)
    hidden, target_head = random.normal(7, 128), random.linear(VOCAB, 128, gain=2)
    chain = pydflash.MarkovChain.load(model.save(tmp_path), device=device)
    base_logits = hidden @ model.tensors.get("lm_head.weight", target_head).T
    cache = np.zeros_like(base_logits[None])
    tokens = chain.run(base_logits[None], [40], hidden=hidden[None], logits_cache=cache).tokens[0]
    expected = markov.draft(model, hidden, target_head, 40)
    assert np.array_equal(tokens, expected.tokens)
    assert_close(cache[0], expected.logits, 2 * SPREAD * rounding(chain, "f32"), "logits")


@pytest.mark.usefixtures("private_cache")
def test_load_takes_options_and_refuses_other_kinds(tmp_path):
    file = drafters.dspark().save(tmp_path / "dspark")
    whole, small = (pydflash.MarkovChain.load(file, top_k=4, w2_type=type) for type in (None, "q8_0"))
    assert small.top_k == 4 and small.weight_bytes < whole.weight_bytes
    with pytest.raises(pydflash.ModelError, match="dflash2 drafter, which has no Markov head"):
        pydflash.MarkovChain.load(drafters.dflash2().save(tmp_path / "dflash2"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_is_scored_as_each_row_is(kind, device):
    case = Case(kind)
    chain, inputs = case.build(device=device), case.inputs(3)
    batch = chain.score_candidates(**inputs, top_k=4)
    assert len(batch) == 3
    for row, scores in enumerate(batch):
        alone = chain.score_candidates(**{name: value[row] for name, value in inputs.items()}, top_k=4)
        ours, theirs = pydflash.build_tree(scores, 9), pydflash.build_tree(alone, 9)
        assert np.array_equal(ours.tokens, theirs.tokens)
        assert_close(ours.logprobs, theirs.logprobs, 10 * case.slack(chain), "logprobs")


def test_one_temperature_serves_all_slots(device):
    case = Case()
    chain, inputs = case.build(device=device), case.inputs(2) | sampling(2)
    inputs |= {"seeds": np.arange(4), "idx_map": np.repeat([[3], [1]], 5, axis=1)}
    each, one = (chain.run(**inputs | {"temperatures": given}).tokens for given in ([1.5] * 4, 1.5))
    assert np.array_equal(one, each)
