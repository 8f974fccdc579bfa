"""Loading a selector from files, quantising, and the errors for bad arguments."""

import numpy as np
import pytest

import pydflash
from tests.heads.checks import GGML_PATH_TYPES, stored
from tests.heads.selector_case import random_case
from tests.support import drafters, targets
from tests.support.reference import selector as reference
from tests.support.reference.layers import log_softmax
from tests.support.weights import RandomWeights

pytestmark = pytest.mark.usefixtures("private_cache")


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {}),
        (True, {}),
        (False, {"own_head": True}),
        (False, {"draft_vocab": 100}),
        (False, {"output_multiplier": 0.196116, "soft_cap": 2.0}),
    ],
    ids=str,
)
@pytest.mark.parametrize("source", ["file", "memory", "padded"])
def test_load_takes_the_right_head(source, tied, options, device, tmp_path):
    target, model = targets.tiny(tied=tied), drafters.dflash2(**options)
    head = {
        "file": {"target": target.save(tmp_path / "t.gguf")},
        "memory": {"lm_head": target.head},
        "padded": {"lm_head": np.concatenate([target.head, 100 * target.head[:9]])},
    }[source]
    selector = pydflash.Selector.load(**head, draft=model.save(tmp_path / "d"), device=device)
    exact, hidden = reference.Selector.from_checkpoint(model, target.head), RandomWeights(1).normal(8, 128)
    scores, expected = selector.score_candidates(hidden, 40), exact.score_candidates(hidden, 40)
    assert np.array_equal(scores.ids, expected.ids)
    for field in "logprobs", "hproj", "succ", "pred":
        np.testing.assert_allclose(getattr(scores, field), getattr(expected, field), atol=1e-4, err_msg=field)
    assert np.array_equal(selector.select_chain(hidden, 40), exact.select_chain(hidden, 40))
    sampled = selector.sample_chains(hidden[None], [40], [0.9], [5], [20]).tokens[0]
    assert np.array_equal(sampled, exact.select_chain(hidden, 40, 0.9, 5, position=21))


def test_load_applies_the_scale_of_an_nvfp4_head(tmp_path):
    target, draft = targets.tiny(tied=False), drafters.dflash2().save(tmp_path / "d")
    head = pydflash.quantize(8 * target.head, "nvfp4")
    target.tensors |= {"output.weight": head, "output.scale": np.float32([1 / 8])}
    selector = pydflash.Selector.load(target.save(tmp_path / "t.gguf"), draft, device="cpu")
    hidden = RandomWeights(1).normal(8, 128)
    scores = selector.score_candidates(hidden, 40)
    expected = log_softmax(hidden[1:] @ head.dequantize().T / 8)
    np.testing.assert_allclose(scores.logprobs, np.take_along_axis(expected, scores.ids, -1), atol=0.1)


def test_load_takes_options_and_refuses_what_does_not_fit(tmp_path):
    target, draft = targets.tiny().save(tmp_path / "t.gguf"), drafters.dflash2().save(tmp_path / "d")
    selector = pydflash.Selector.load(target, draft, top_k=3, head_type="q8_0", screen=True)
    assert (selector.top_k, selector.head_type) == (3, "q8_0") and selector.screen_bytes > 0

    with pytest.raises(pydflash.ModelError, match=r"\b64\b"):
        pydflash.Selector.load(target, drafters.dflash2(hidden=64).save(tmp_path / "narrow"))
    with pytest.raises(pydflash.ModelError, match=r"(?i)selector"):
        pydflash.Selector.load(target, drafters.dflash().save(tmp_path / "plain"))
    with pytest.raises(FileNotFoundError, match="absent"):
        pydflash.Selector.load(target, tmp_path / "absent.gguf")
    for head, named in (
        (zeros(9000, 64), "lm_head.*128"),
        (zeros(100, 128), "100 rows"),
        (zeros(9000, 128), "9000"),
    ):
        with pytest.raises(ValueError, match=named):
            pydflash.Selector.load(draft=draft, lm_head=head)
    with pytest.raises(ValueError, match="not both"):
        pydflash.Selector.load(target, draft, lm_head=zeros(4, 128))


@pytest.mark.parametrize("sequences", [0, 1, 3, 40])
def test_a_batch_is_scored_as_each_block_is(sequences, placement):
    case = random_case()
    selector, (hidden, anchors) = case.build(**placement), case.inputs(sequences)
    batch = selector.score_candidates(hidden, anchors, 0.7)
    assert len(batch) == sequences
    for scores, block, anchor in zip(batch, hidden, anchors.tolist(), strict=True):
        case.check_scores(selector, scores, block, anchor, 0.7)


def test_one_temperature_serves_all_sequences(device):
    case = random_case()
    selector, (hidden, anchors) = case.build(device=device), case.inputs(3)
    expected = selector.sample_chains(hidden, anchors, [0.7] * 3, [1, 2, 3], [4, 5, 6])
    for temperature in 0.7, np.float32(0.7), np.array(0.7):
        sampled = selector.sample_chains(hidden, anchors, temperature, [1, 2, 3], [4, 5, 6])
        assert all(map(np.array_equal, sampled, expected))


@pytest.mark.parametrize("type", GGML_PATH_TYPES[3:])
def test_quantize_writes_ggmls_layout(type):
    matrix = RandomWeights(0).normal(33, 512)
    quantized, values = stored(matrix, type)
    assert (quantized.shape, quantized.type, quantized.nbytes) == ((33, 512), type, quantized.data.size)
    np.testing.assert_allclose(quantized.dequantize(), values, atol=1e-6)
    assert (values - matrix).std() < 2 * 2.0 ** -int(type[1])


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def test_bad_quantisations_are_refused_by_name():
    for call, named in [
        (lambda: pydflash.quantize(zeros(4, 576), "q4_k"), "256"),
        (lambda: pydflash.quantize(zeros(4, 32), "q9_9"), "q9_9"),
        (lambda: pydflash.quantize(zeros(4, 256), "iq2_xxs"), "(?i)iq2_xxs"),
        (lambda: pydflash.quantize(zeros(4, 256), "i32"), "(?i)i32"),
        (lambda: pydflash.Quantized(zeros(4, 35, dtype=np.uint8), "q8_0").dequantize(), "35"),
    ]:
        with pytest.raises(ValueError, match=named):
            call()


@pytest.mark.parametrize(
    ("change", "error", "named"),
    [
        ({"lm_head": zeros(50, 31)}, ValueError, "lm_head|hidden_projection"),
        ({"lm_head": zeros(50)}, ValueError, "lm_head"),
        ({"lm_head": zeros(0, 32)}, ValueError, "lm_head"),
        ({"lm_head": zeros(50, 32, dtype=np.int32)}, TypeError, "lm_head"),
        ({"lm_head": "weights"}, TypeError, "lm_head"),
        ({"hidden_projection": None}, ValueError, "hidden_projection"),
        ({"predecessor_codebook": zeros(50, 9)}, ValueError, "predecessor_codebook"),
        ({"successor_codebook": zeros(50, 9)}, ValueError, "successor_codebook"),
        ({"top_k": 0}, ValueError, "top_k"),
        ({"top_k": 51}, ValueError, "top_k"),
        ({"top_k": 65}, ValueError, "top_k"),
        ({"top_k": 1.5}, TypeError, "top_k"),
        ({"output_multiplier": 0.0}, ValueError, "output_multiplier"),
        ({"output_multiplier": float("inf")}, ValueError, "output_multiplier"),
        ({"soft_cap": -1.0}, ValueError, "soft_cap"),
        ({"soft_cap": float("nan")}, ValueError, "soft_cap"),
        ({"head_type": "q9_9"}, ValueError, "q9_9"),
        ({"head_type": "q6_k"}, ValueError, "256"),
        ({"codebook_type": "q8_0"}, ValueError, "32"),
        ({"lm_head": None, "screen": True}, ValueError, "screen"),
    ],
)
def test_bad_weights_are_refused_by_name(change, error, named):
    weights = {"lm_head": zeros(50, 32), "hidden_projection": zeros(8, 32)}
    weights |= {"predecessor_codebook": zeros(50, 8), "successor_codebook": zeros(50, 8)}
    with pytest.raises(error, match=named):
        pydflash.Selector(**weights | change)


BLOCK, BLOCKS = zeros(8, 256), zeros(2, 8, 256)


@pytest.mark.parametrize(
    ("method", "arguments", "error", "named"),
    [
        ("select_chain", (zeros(8, 255), 0), ValueError, "hidden.*255"),
        ("select_chain", (zeros(1, 256), 0), ValueError, "rows in a block"),
        ("select_chain", (zeros(65, 256), 0), ValueError, "64"),
        ("select_chain", (BLOCKS, 0), ValueError, "hidden"),
        ("select_chain", (BLOCK.astype(np.int32), 0), TypeError, "hidden"),
        ("select_chain", (BLOCK.astype(np.complex64), 0), TypeError, "hidden"),
        ("select_chain", (None, 0), TypeError, "hidden"),
        ("select_chain", (BLOCK, 700), ValueError, "700"),
        ("select_chain", (BLOCK, -1), ValueError, "-1"),
        ("select_chain", (BLOCK, 2**32), ValueError, str(2**32)),
        ("select_chain", (BLOCK, 1.5), TypeError, "last_token"),
        ("select_chains", (BLOCK, [0]), ValueError, "hidden"),
        ("select_chains", (BLOCKS, [0]), ValueError, "last_tokens"),
        ("select_chains", (BLOCKS, [0, 700]), ValueError, "700"),
        ("select_from_logits", (zeros(2, 6, 700), BLOCKS, [0, 0]), ValueError, "logits"),
        ("select_from_logits", (zeros(2, 7, 15), BLOCKS, [0, 0]), ValueError, "logits"),
        ("score_candidates", (BLOCK, 700), ValueError, "700"),
        ("score_candidates", (BLOCK, 0, 0.0), ValueError, "temperature"),
        ("score_candidates", (BLOCK, 0, float("nan")), ValueError, "temperature"),
        ("sample_chains", (BLOCKS, [0, 0], [1.0, -1.0], [0, 0], [0, 0]), ValueError, "temperature"),
        ("score_candidates", (BLOCKS, [0]), ValueError, "last_tokens"),
        ("sample_chains", (BLOCKS, [0, 0], -1, [0, 0], [0, 0]), ValueError, "temperature"),
        ("sample_chains", (BLOCKS, [0, 0], [1.0], [0, 0], [0, 0]), ValueError, "temperatures"),
        ("sample_chains", (BLOCKS, [0, 0], [1.0, 1.0], [0], [0, 0]), ValueError, "seeds"),
        ("sample_chains", (BLOCKS, [0, 0], [1.0, 1.0], [0, 0], [0]), ValueError, "positions"),
    ],
)
def test_bad_inputs_are_refused_by_name(method, arguments, error, named, device):
    selector = random_case().build(device=device)
    with pytest.raises(error, match=named):
        getattr(selector, method)(*arguments)
    assert selector.select_chain(BLOCK, 3).tolist() == [3] + [0] * 7


def test_without_a_head_only_logits_will_do():
    with pytest.raises(ValueError, match="lm_head"):
        pydflash.Selector(None, *random_case().weights[1:]).select_chain(BLOCK, 0)
