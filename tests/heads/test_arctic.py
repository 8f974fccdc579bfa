"""The Arctic speculators against float64."""

import numpy as np
import pytest

import pydflash
from tests.heads.checks import FLOATS, assert_best, rounding, stored
from tests.support import drafters
from tests.support.reference import arctic
from tests.support.weights import RandomWeights

pytestmark = pytest.mark.usefixtures("private_cache")


def inputs(speculator, batch):
    random = RandomWeights(1)
    return random.normal(batch, speculator.hidden_size), random.rng.integers(
        speculator.vocab_size, size=batch
    )


def check(speculator, model, batch, type="f32", dtype=np.float32, scale=1):
    hidden, last_tokens = inputs(speculator, batch)
    hidden, steps = (hidden * scale).astype(dtype), speculator.n_predict
    tokens = speculator.propose(hidden, last_tokens, steps)
    assert (tokens.shape, tokens.dtype) == ((batch, steps), np.int32)
    _, logits = arctic.propose(model, hidden, last_tokens, steps, forced=tokens % speculator.vocab_size)
    slack = (rounding(speculator, type) + 3 * rounding(speculator, "f32")) * logits.std()
    assert_best(tokens[..., None], logits, slack, "tokens [row, step]")


@pytest.mark.parametrize("scale_input", [False, True], ids=["raw", "scaled"])
@pytest.mark.parametrize(
    ("method", "tied"),
    [("mlp", True), ("mlp", False), ("sum_rnn", True), ("sum_rnn", False), ("sum_lstm", True)],
)
def test_methods(method, tied, scale_input, placement, tmp_path):
    model = drafters.arctic(method, tied=tied, scale_input=scale_input, steps=4)
    speculator = pydflash.ArcticSpeculator.load(model.save(tmp_path), **placement)
    assert (speculator.n_predict, speculator.hidden_size) == (4, 128)
    assert (speculator.device, speculator.path) == (placement["device"], placement["path"])
    check(speculator, model, 1)
    check(speculator, model, 19, scale=5)


@pytest.mark.parametrize(
    ("method", "hidden", "width", "vocab", "steps", "batch"),
    [
        ("mlp", 67, 0, 1031, 1, 3),
        ("sum_lstm", 5, 33, 17, 6, 3),
        ("sum_lstm", 40, 16, 100, 2, 450),
        ("mlp", 24, 1100, 50, 2, 2),
        ("mlp", 16, 16, 40_003, 2, 2),
    ],
)
def test_odd_sizes(method, hidden, width, vocab, steps, batch, placement, tmp_path):
    model = drafters.arctic(method, hidden=hidden, width=width, vocab=vocab, steps=steps)
    check(pydflash.ArcticSpeculator.load(model.save(tmp_path), **placement), model, batch)


@pytest.mark.parametrize("dtype", FLOATS)
def test_from_arrays_of_every_float_type(dtype, placement):
    model = drafters.arctic("mlp", tied=False)
    tensors = {name: tensor.astype(FLOATS[dtype]) for name, tensor in model.tensors.items()}
    model.tensors = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
    speculator = pydflash.ArcticSpeculator(tensors, method="mlp", n_predict=3, scale_input=True, **placement)
    check(speculator, model, 12, dtype, FLOATS[dtype])


def test_a_quantised_file(placement, tmp_path):
    model = drafters.arctic()
    file = pydflash.formats.convert(model.save(tmp_path), tmp_path / "arctic.gguf", type="q8_0")
    for name, tensor in model.tensors.items():
        model.tensors[name] = stored(tensor, "q8_0")[1] if tensor.ndim == 2 else tensor
    check(pydflash.ArcticSpeculator.load(file, **placement), model, 12, "q8_0")


def test_activations_past_float16(placement, tmp_path):
    model = drafters.arctic(scale_input=False)
    check(pydflash.ArcticSpeculator.load(model.save(tmp_path), **placement), model, 12, scale=1e6)


def test_fewer_steps_give_a_prefix_and_out_is_filled(placement, tmp_path):
    speculator = pydflash.ArcticSpeculator.load(drafters.arctic().save(tmp_path), **placement)
    hidden, last_tokens = inputs(speculator, 4)
    out = np.empty((4, 2), np.int64)
    assert speculator.propose(hidden, last_tokens, 2, out=out) is out
    assert np.array_equal(out, speculator.propose(hidden, last_tokens, 3)[:, :2])


@pytest.mark.parametrize("always", [False, True], ids=["up-to-32", "always"])
def test_the_quantised_head_serves_small_batches(always, placement, tmp_path):
    """One large weight in each block rounds the others to zero, so the two heads disagree."""
    model = drafters.arctic("mlp")
    model.tensors["head.0.weight"][:, ::32] = 100
    model.tensors["ln.0.weight"][::32] = model.tensors["ln.0.bias"][::32] = 0
    speculator = pydflash.ArcticSpeculator.load(
        model.save(tmp_path), head_type="q4_0", always_quantized=always, **placement
    )
    hidden, last_tokens = inputs(speculator, 33)
    assert not speculator.propose(hidden[:32], last_tokens[:32], 3).any()
    if always:
        assert not speculator.propose(hidden, last_tokens, 3).any()
    else:
        check(speculator, model, 33)


@pytest.mark.parametrize("type", ["q8_0", "q6_k", "q4_k"])
def test_quantised_heads(type, placement, tmp_path):
    model = drafters.arctic(width=256, vocab=150)
    speculator = pydflash.ArcticSpeculator.load(model.save(tmp_path), head_type=type, **placement)
    model.tensors["head.0.weight"] = stored(model.tensors["head.0.weight"], type)[1]
    check(speculator, model, 20, type)


def test_ties_negative_logits_and_nan(placement):
    tensors = drafters.arctic("mlp", vocab=131).tensors
    tensors["ln.0.bias"] += 10
    tensors["head.0.weight"][:] = -2
    tensors["head.0.weight"][[130, 70]] = -1
    speculator = pydflash.ArcticSpeculator(tensors, method="mlp", n_predict=3, **placement)
    hidden, last_tokens = inputs(speculator, 3)
    hidden[1, 0] = np.nan
    assert speculator.propose(hidden, last_tokens, 3).T.tolist() == [[70, 0, 70]] * 3


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"n": 4}, r"\b4\b"),
        ({"n": -1}, "-1"),
        ({"last_tokens": [0, 100]}, "100"),
        ({"last_tokens": [0]}, "last_tokens"),
        ({"hidden": np.zeros((2, 64), np.float32)}, "hidden"),
        ({"out": np.zeros((2, 2), np.int32)}, "out"),
    ],
)
def test_bad_inputs_are_refused_by_name(change, named, device):
    tensors = drafters.arctic("mlp", vocab=100).tensors
    speculator = pydflash.ArcticSpeculator(tensors, method="mlp", n_predict=3, device=device)
    with pytest.raises(ValueError, match=named):
        speculator.propose(
            **{"hidden": np.zeros((2, 128), np.float32), "last_tokens": [1, 2], "n": 3} | change
        )


@pytest.mark.parametrize(
    ("tensors", "options", "named"),
    [
        ({"ln.0.bias": None}, {}, "ln.0.bias"),
        ({"proj.1.weight": None}, {}, "proj.1.weight"),
        ({"proj.1.weight": np.zeros((64, 63), np.float32)}, {}, "proj.1.weight"),
        ({"ln.0.weight": np.zeros(63, np.float32)}, {}, "ln.0.weight"),
        ({"head.0.weight": np.zeros((100, 63), np.float32)}, {}, "head.0.weight|emb.0.weight"),
        ({"extra.weight": np.zeros(64, np.float32)}, {}, "extra.weight"),
        ({}, {"method": "lstm"}, "proj.0.weight|cell_ln"),
        ({}, {"method": "gru"}, "gru"),
        ({}, {"n_predict": 0}, "n_predict"),
        ({}, {"head_type": "q4_k"}, "(?i)q4_k"),
    ],
)
def test_bad_weights_are_refused_by_name(tensors, options, named):
    tensors = drafters.arctic("mlp", vocab=100).tensors | tensors
    present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    with pytest.raises(ValueError, match=named):
        pydflash.ArcticSpeculator(present, **{"method": "mlp", "n_predict": 3} | options)


def test_another_kind_of_drafter_is_refused(tmp_path):
    with pytest.raises(pydflash.ModelError, match=r"(?i)arctic"):
        pydflash.ArcticSpeculator.load(drafters.dflash2().save(tmp_path))
