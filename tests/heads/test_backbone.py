"""The DFlash network and its cache against float64."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pydflash
from pydflash.heads.backbone import Backbone
from tests.heads.frameworks import converter, to_numpy
from tests.support import drafters
from tests.support.drafters import FULL, SLIDING
from tests.support.hooks import kernels
from tests.support.reference.backbone import hidden_block
from tests.support.tokenizer import VOCAB
from tests.support.weights import RandomWeights

pytestmark = pytest.mark.usefixtures("private_cache")

EMBEDDING = RandomWeights(5).normal(VOCAB, 128)
FEATURES = RandomWeights(6).normal(700, 256)


def assert_block(backbone, model, features, device, *, anchor=40, lane=0, rounding=0.0):
    assert_hidden(backbone.block(anchor, lane), model, features, device, anchor, rounding)


def assert_hidden(hidden, model, features, device, anchor, rounding=0.0, embedding=EMBEDDING):
    """Each row is near the reference's. CUDA multiplies float32 as TF32, and keeps keys in float16."""
    expected = hidden_block(model, features, embedding, anchor)
    assert (hidden.shape, hidden.dtype) == (expected.shape, np.float32)
    errors = np.linalg.norm(hidden - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    limit = rounding + (1e-3 if device == "cpu" else 1e-2)
    assert errors.max() < limit, f"after {len(features)} tokens, the rows are off by {errors}"


def follow(model, folder, device, lengths, features=FEATURES, **options):
    """Grows the context to each length in turn, and checks the block there."""
    backbone, committed = Backbone(model.save(folder), EMBEDDING, device=device, **options), 0
    for length in lengths:
        backbone.append(features[committed:length])
        assert_block(backbone, model, features[:length], device, anchor=length % VOCAB)
        committed = length
    return backbone


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (drafters.dflash, {}),
        (drafters.dspark, {}),
        (drafters.dflash2, {}),
        (drafters.dflash2, {"taps": 3, "group_size": 32}),
        (drafters.dflash2, {"taps": 1, "block_size": 2}),
        (drafters.dflash2, {"taps": 4, "block_size": 2}),
        (drafters.dflash2, {"block_size": 64}),
        (drafters.dflash2, {"is_causal": True}),
        (drafters.dflash2, {"attention_bias": True}),
        (drafters.dflash2, {"input_embedding_scale": 2.5}),
        (drafters.dflash2, {"heads": 3, "kv_heads": 3, "head_dim": 24, "ffn": 77}),
        (drafters.dflash2, {"heads": 4, "kv_heads": 1, "head_dim": 128}),
        (drafters.dflash2, {"rope_theta": 500.0}),
        (drafters.dflash2, {"rope_scaling": drafters.LINEAR}),
        (drafters.dflash2, {"rope_scaling": drafters.YARN}),
        (drafters.dflash2, {"rope_scaling": drafters.YARN | {"beta_fast": 8, "attention_factor": 1.3}}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_settings(build, options, device, tmp_path):
    follow(build(**options), tmp_path, device, [1, 2, 9, 150])


@pytest.mark.parametrize("is_causal", [None, False, True])
@pytest.mark.parametrize("layer_types", [(SLIDING, SLIDING), (SLIDING, FULL), (FULL, SLIDING)], ids="+".join)
def test_a_sliding_window(layer_types, is_causal, device, tmp_path):
    model = drafters.dflash2(window=32, layer_types=layer_types, is_causal=is_causal)
    follow(model, tmp_path, device, [24, 25, 31, 32, 33, 200, 400])


def test_a_window_smaller_than_the_block(device, tmp_path):
    follow(drafters.dflash2(window=3, is_causal=False), tmp_path, device, [1, 2, 3, 4, 50])


def test_many_wraps_of_the_cache(device, tmp_path):
    """Rounds of every length go round the cache, and then one prompt is longer than all of it."""
    lengths = np.cumsum([*np.resize([1, 8, 3, 64, 5, 31, 2, 150, 7], 36), 600])
    features = RandomWeights(7).normal(lengths[-1], 256)
    follow(drafters.dflash2(window=32, layers=1), tmp_path, device, lengths, features)


def test_a_sliding_cache_does_not_grow_with_the_context(device, tmp_path):
    def cache_bytes(window, n_ctx):
        folder = drafters.dflash2(window=window).save(tmp_path / str(window))
        return Backbone(folder, EMBEDDING, n_ctx=n_ctx, device=device).cache_bytes

    assert cache_bytes(32, 800) == cache_bytes(32, 8000) < cache_bytes(None, 800) < cache_bytes(None, 8000)


@pytest.mark.parametrize(
    ("name", "shape"), [("mask_embedding", [128]), ("embed_tokens.weight", [VOCAB, 128])]
)
def test_a_drafters_own_embeddings(name, shape, device, tmp_path):
    model = drafters.dflash2()
    model.tensors[name] = RandomWeights(8).normal(*shape)
    follow(model, tmp_path, device, [5])


def test_lanes_are_apart_and_a_block_leaves_no_trace(device, tmp_path):
    model = drafters.dflash2(window=32, layer_types=[SLIDING, FULL])
    backbone = Backbone(model.save(tmp_path), EMBEDDING, n_lanes=3, n_ctx=256, device=device)
    contexts = [FEATURES[:70], FEATURES[100:103], FEATURES[200:240]]
    for lane, features in enumerate(contexts):
        backbone.append(features, lane)
    for lane in 2, 0, 1, 0:
        assert_block(backbone, model, contexts[lane], device, lane=lane, anchor=lane)

    backbone.append(np.full((40, 256), np.nan, np.float32), 0)
    backbone.reset(0)
    backbone.append(FEATURES[300:305], 0)
    assert_block(backbone, model, FEATURES[300:305], device)
    assert_block(backbone, model, contexts[1], device, lane=1)


@pytest.fixture(params=[True, False], ids=["fused", "ggml"])
def on_each_path(request):
    with kernels(request.param):
        yield


@pytest.mark.usefixtures("on_each_path")
@pytest.mark.parametrize("block_size", [8, 64])
def test_blocks_of_several_lanes_in_any_order(block_size, device, tmp_path):
    """Six blocks of 64 rows are more than one pass takes."""
    model = drafters.dflash2(window=32, layer_types=[SLIDING, FULL], block_size=block_size)
    backbone = Backbone(model.save(tmp_path), EMBEDDING, n_lanes=6, n_ctx=256, device=device)
    contexts = [FEATURES[50 * lane :][: 1 + 30 * lane] for lane in range(6)]
    for lane, features in enumerate(contexts):
        backbone.append(features, lane)
    for lanes in [4, 1], [5, 0, 3, 2, 1, 4], []:
        anchors = [7 + lane for lane in lanes]
        hidden = backbone.blocks(anchors, lanes)
        assert hidden.shape == (len(lanes), backbone.block_size, backbone.hidden_size)
        for lane, anchor, block in zip(lanes, anchors, hidden, strict=True):
            assert_hidden(block, model, contexts[lane], device, anchor)
    assert_hidden(backbone.blocks([3, 4])[1], model, contexts[1], device, 4)


@pytest.mark.usefixtures("on_each_path")
@pytest.mark.parametrize("window", [None, 32])
def test_a_rewind_forgets_the_newest_tokens(window, device, tmp_path):
    """Tokens go whether they still wait, or a block has read them. Another lane's stay."""
    model, text = drafters.dflash2(window=window), FEATURES[:0]
    backbone = Backbone(model.save(tmp_path), EMBEDDING, n_lanes=2, device=device)
    for i, (added, dropped) in enumerate([(9, 4), (8, 8), (3, 0), (400, 64), (70, 1), (20, 50)]):
        backbone.append(FEATURES[i : i + 1], 0)
        backbone.append(new := FEATURES[10 * i :][:added], 1)
        if i % 2:
            backbone.block(1, 1)
        text = np.r_[text, new][: len(text) + added - dropped]
        backbone.rewind(len(text), 1)
        assert (backbone.length(0), backbone.length(1)) == (i + 1, len(text))
        assert_block(backbone, model, text, device, lane=1)
    assert_block(backbone, model, FEATURES[:6], device)

    if window:
        with pytest.raises(ValueError, match="lane 1 cannot go back to 10 tokens: the drafter's sliding"):
            backbone.rewind(10, 1)
    else:
        backbone.rewind(len(text := text[:10]), 1)
    assert_block(backbone, model, text, device, lane=1)


@pytest.mark.usefixtures("on_each_path")
@pytest.mark.parametrize("framework", ["torch", "cupy", "jax"])
def test_arrays_stay_in_their_framework_and_on_their_device(framework, device, tmp_path):
    if framework == "cupy" and device == "cpu":
        pytest.skip("CuPy has no arrays on the host")
    convert, model = converter(framework, device), drafters.dflash2()
    table, features = EMBEDDING.astype(np.float16), FEATURES[:150].astype(np.float16)
    backbone = Backbone(model.save(tmp_path), convert(table), n_lanes=3, device=device)
    backbone.append(convert(features), 2)
    backbone.append(convert(FEATURES[:0]), 0)
    backbone.append(convert(FEATURES[:6])[::2], 0)
    backbone.append(FEATURES[6:7], 0)

    anchors = convert(np.array([VOCAB - 1, 0], np.int32))
    hidden = backbone.blocks(anchors, convert(np.array([2, 0], np.int32)))
    assert (type(hidden), hidden.device) == (type(anchors), anchors.device)
    out = convert(np.zeros(hidden.shape, np.float32))
    assert backbone.blocks([VOCAB - 1, 0], [2, 0], out=out) is out
    for first, second in to_numpy(hidden), to_numpy(out), backbone.blocks([VOCAB - 1, 0], [2, 0]):
        assert_hidden(
            first, model, features.astype(np.float32), device, VOCAB - 1, embedding=table.astype(np.float32)
        )
        assert_hidden(second, model, FEATURES[:7:2], device, 0, embedding=table.astype(np.float32))


def test_arrays_on_another_device_are_refused(gpu, tmp_path):
    convert, folder = converter("torch", gpu), drafters.dflash2().save(tmp_path)
    backbone = Backbone(folder, EMBEDDING, device="cpu")
    for call in (
        lambda: Backbone(folder, convert(EMBEDDING), device="cpu"),
        lambda: backbone.append(convert(FEATURES)),
        lambda: backbone.blocks(convert(np.array([1]))),
    ):
        with pytest.raises(ValueError, match="is on cuda:0, but the backbone is on cpu"):
            call()


def test_threads_share_a_backbone(device, tmp_path):
    model = drafters.dflash2()
    backbone = Backbone(model.save(tmp_path), EMBEDDING, n_lanes=3, device=device)

    def decode(lane):
        for row in FEATURES[lane : lane + 20]:
            backbone.append(row[None], lane)
            hidden = backbone.block(lane, lane)
        return hidden

    with ThreadPoolExecutor(3) as pool:
        for lane, hidden in enumerate(pool.map(decode, range(3))):
            assert_hidden(hidden, model, FEATURES[lane : lane + 20], device, lane)


@pytest.mark.parametrize(("type", "rounding"), [("f32", 0), ("f16", 5e-3), ("bf16", 4e-2), ("q8_0", 8e-2)])
def test_activations_past_float16(type, rounding, device, tmp_path):
    """The features, the first MLP's inner values and the residual stream all pass 65,504."""
    model, features = drafters.dflash2(), 1e5 * FEATURES[:40]
    for name in "gate", "up":
        model.tensors[f"layers.0.mlp.{name}_proj.weight"] *= 300
    file = pydflash.formats.convert(model.save(tmp_path), tmp_path / "draft.gguf", type=type)
    backbone = Backbone(file, EMBEDDING, device=device)
    backbone.append(features)
    assert_block(backbone, model, features, device, rounding=rounding)


def test_bad_inputs_are_refused_by_name(device, tmp_path):
    model = drafters.dflash2()
    backbone = Backbone(model.save(tmp_path), EMBEDDING, n_ctx=64, device=device)
    backbone.append(FEATURES[:10])
    for call, named in [
        (lambda: backbone.append(FEATURES[:3, :255]), "features"),
        (lambda: backbone.append(FEATURES[:3], lane=1), "lane"),
        (lambda: backbone.append(FEATURES), "n_ctx|context"),
        (lambda: backbone.block(VOCAB), str(VOCAB)),
        (lambda: backbone.block(0, lane=-1), "lane"),
        (lambda: backbone.reset(1), "lane"),
        (lambda: backbone.length(1), "lane"),
        (lambda: backbone.rewind(11), "length must be from 0 to 10"),
        (lambda: backbone.rewind(-1), "length must be from 0 to 10"),
        (lambda: backbone.blocks([1, 2]), "lane must be from 0 to 0"),
        (lambda: backbone.blocks([1, 2], [0, 0]), "lane 0 is named twice"),
        (lambda: backbone.blocks([1, 2], [0]), "2 anchors for 1 lanes"),
        (lambda: backbone.blocks([[1]]), "anchors has shape"),
        (lambda: backbone.blocks([1], out=np.empty((1, 7, 128), np.float32)), "out has shape"),
        (lambda: Backbone(tmp_path, EMBEDDING[:, :64], device=device), "64"),
        (lambda: Backbone(tmp_path, EMBEDDING[:10], device=device), "mask|vocab"),
        (lambda: Backbone(tmp_path, EMBEDDING, n_ctx=0, device=device), "n_ctx"),
    ]:
        with pytest.raises(ValueError, match=named):
            call()
    with pytest.raises(TypeError, match="anchors must be an integer"):
        backbone.blocks([1.5])
    assert_block(backbone, model, FEATURES[:10], device)


def test_it_names_its_feature_layers_and_its_layout(tmp_path):
    plain = Backbone(drafters.dflash(feature_layers=(0, 3)).save(tmp_path / "plain"), EMBEDDING)
    assert (plain.feature_layers, plain.sample_from_anchor) == ((1, 4), False)
    assert Backbone(drafters.dspark().save(tmp_path / "dspark"), EMBEDDING).sample_from_anchor
