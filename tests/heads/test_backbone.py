"""The DFlash network and its cache against float64."""

import numpy as np
import pytest

import pydflash
from pydflash.heads.backbone import Backbone
from tests.support import drafters
from tests.support.drafters import FULL, SLIDING
from tests.support.reference.backbone import hidden_block
from tests.support.tokenizer import VOCAB
from tests.support.weights import RandomWeights

pytestmark = pytest.mark.usefixtures("private_cache")

EMBEDDING = RandomWeights(5).normal(VOCAB, 128)
FEATURES = RandomWeights(6).normal(700, 256)


def assert_block(backbone, model, features, device, *, anchor=40, lane=0, rounding=0.0):
    """Each row is near the reference's. CUDA multiplies float32 as TF32, and keeps keys in float16."""
    hidden, expected = backbone.block(anchor, lane), hidden_block(model, features, EMBEDDING, anchor)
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
    follow(model, tmp_path, device, [24, 25, 31, 32, 33, 200])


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
        (lambda: Backbone(tmp_path, EMBEDDING[:, :64], device=device), "64"),
        (lambda: Backbone(tmp_path, EMBEDDING[:10], device=device), "mask|vocab"),
        (lambda: Backbone(tmp_path, EMBEDDING, n_ctx=0, device=device), "n_ctx"),
    ]:
        with pytest.raises(ValueError, match=named):
            call()
    assert_block(backbone, model, FEATURES[:10], device)


def test_it_names_its_feature_layers_and_its_layout(tmp_path):
    plain = Backbone(drafters.dflash(feature_layers=(0, 3)).save(tmp_path / "plain"), EMBEDDING)
    assert (plain.feature_layers, plain.sample_from_anchor) == ((1, 4), False)
    assert Backbone(drafters.dspark().save(tmp_path / "dspark"), EMBEDDING).sample_from_anchor
