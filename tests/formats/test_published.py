"""What is peculiar to each publisher's drafters, on tiny random weights."""

import json
import math
from functools import partial

import numpy as np
import pytest

import pydflash
from pydflash import ModelError, formats
from tests.formats.dialects import (
    as_llama_cpp,
    as_lucebox,
    assert_same_tensors,
    contents,
    speculators,
    target_folder,
    types,
)
from tests.formats.test_scores import ANCHOR, FEATURES, TARGET, hidden_block
from tests.support import drafters, targets
from tests.support.checkpoint import Checkpoint
from tests.support.drafters import FULL, SLIDING, YARN
from tests.support.reference import backbone, gemma
from tests.support.targets import Target
from tests.support.weights import RandomWeights

GEMMA_SCALE = math.sqrt(128)


def assert_reads_as(draft, model):
    expected = backbone.hidden_block(model, FEATURES, TARGET.embedding, ANCHOR)
    np.testing.assert_allclose(hidden_block(draft), expected, atol=1e-3)


@pytest.fixture(scope="module")
def gemma_file(tmp_path_factory):
    """Gemma 4 has Qwen3's tensors, and a norm after each sublayer."""
    qwen, random = targets.tiny("qwen3"), RandomWeights(3)
    keys = {key.replace("qwen3.", "gemma4."): value for key, value in qwen.metadata.items()} | {
        "gemma4.attention.sliding_window": 32,
        "gemma4.attention.sliding_window_pattern": [True, False] * 2,
        "gemma4.attention.key_length_swa": 64,
        "gemma4.attention.value_length_swa": 64,
        "gemma4.embedding_length_per_layer_input": 0,
    }
    norms = [f"blk.{i}.post_{part}_norm.weight" for i in range(4) for part in ("attention", "ffw")]
    tensors = qwen.tensors | {name: random.norm(128) for name in norms}
    tensors["rope_freqs.weight"] = np.ones(32, np.float32)
    return Target("gemma4", keys, tensors).save(tmp_path_factory.mktemp("gemma") / "gemma.gguf")


def test_a_drafter_for_gemma_scales_the_embeddings_that_it_borrows(gemma_file, tmp_path):
    def drafts(scale):
        folder = drafters.dflash(input_embedding_scale=scale).save(tmp_path / str(scale))
        with pydflash.Generator(gemma_file, folder, device="cpu", n_ctx=64, n_threads=1) as generator:
            chunks = generator.stream([1, 2, 3], max_tokens=6, temperature=0, speculation="tree")
            return [chunk.draft.tokens.tolist() for chunk in chunks if chunk.draft]

    assert drafts(None) == drafts(GEMMA_SCALE) != drafts(1.0)


def test_a_conversion_for_gemma_states_the_scale(gemma_file, target_file, tmp_path):
    folder = drafters.dflash().save(tmp_path / "draft")
    for target, scale in (gemma_file, np.float32(GEMMA_SCALE)), (target_file, None):
        keys, _ = contents(formats.convert(folder, tmp_path / "draft.gguf", target=target))
        assert keys.get("dflash.embedding_scale") == scale


def test_lucebox_for_gemma_scales_embeddings_and_ends_with_a_full_layer(tmp_path):
    build = partial(drafters.dflash, window=16, layer_types=[SLIDING, SLIDING, FULL])
    file = as_lucebox(build(), "gemma4-dflash-draft")
    del file.metadata["gemma4-dflash-draft.attention.sliding_window_pattern"]
    file.metadata["gemma4-dflash-draft.tie_word_embeddings"] = False
    assert_reads_as(file.save(tmp_path / "draft.gguf"), build(input_embedding_scale=GEMMA_SCALE))


def test_lucebox_without_layer_ids_spreads_them_over_each_target(tmp_path):
    file = as_lucebox(drafters.dflash(feature_layers=range(3)))
    del file.metadata["qwen35-dflash-draft.dflash.target_layer_ids"]
    draft = file.save(tmp_path / "draft.gguf")
    for depth, inputs in (9, [2, 5, 8]), (6, [2, 4, 6]):
        target = targets.tiny(layers=depth, ffn=32).save(tmp_path / f"{depth}.gguf")
        pair = formats.fit(target, draft)
        assert pair.fits and pair.draft.settings["target_layers"] == inputs
        with pydflash.Generator(target, draft, device="cpu", n_ctx=64) as generator:
            assert contents(generator.info.draft)[0]["dflash.target_layers"] == inputs
    converted = formats.convert(draft, tmp_path / "out.gguf", target=target)
    assert pydflash.Backbone(converted, TARGET.embedding).feature_layers == (2, 4, 6)

    with pytest.raises(ModelError, match="depend on the target: name the target too"):
        formats.describe(draft)
    with pytest.raises(ModelError, match="reads 3 layers, which a target of 3 layers cannot give"):
        formats.resolve_draft(draft, target=targets.tiny(layers=3).save(tmp_path / "3.gguf"))


def as_muse(model):
    config = model.config | model.config["dflash_config"] | {"model_type": "muse_glimmer_assistant"}
    for key in "dflash_config", "vocab_size", "is_causal", "use_sliding_window", "num_target_layers":
        config.pop(key, None)
    names = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
    tensors = {names.get(name, name): tensor for name, tensor in model.tensors.items()}
    return Checkpoint(config | {"architectures": ["MuseGlimmerAssistantModel"]}, tensors)


def test_a_muse_assistant_sees_its_whole_block_and_takes_the_targets_vocabulary(target_file, tmp_path):
    folder = as_muse(drafters.dflash(window=16)).save(tmp_path)
    assert_reads_as(folder, drafters.dflash(window=17, is_causal=False))  # a distance of 16 is inside
    assert formats.fit(target_file, folder).fits


def test_speculators_rotates_whole_heads_whatever_its_config_says(tmp_path):
    leaked = drafters.dflash(rope_scaling={"partial_rotary_factor": 0.25})
    assert_reads_as(speculators(leaked, tmp_path), drafters.dflash())


def test_yarn_with_unrounded_ends(tmp_path):
    model = drafters.dspark(rope_scaling=YARN | {"truncate": False, "factor": 32.0}, attention_bias=True)
    assert_reads_as(folder := model.save(tmp_path), model)
    with pytest.raises(AssertionError):
        assert_reads_as(folder, drafters.dspark(rope_scaling=YARN | {"factor": 32.0}, attention_bias=True))


@pytest.mark.parametrize("kernels", ["ours", "ggml"])
@pytest.mark.parametrize("build", [drafters.mimo, drafters.dspark_gemma4])
def test_other_kinds_of_layer(build, kernels, device, target_file, tmp_path, monkeypatch):
    if kernels == "ggml":
        monkeypatch.setenv("PYDFLASH_KERNELS", "off")
    model = build()
    network = pydflash.Backbone(folder := model.save(tmp_path), TARGET.embedding, n_ctx=64, device=device)
    network.append(FEATURES)
    if build is drafters.mimo:
        expected = backbone.hidden_block(model, FEATURES, TARGET.embedding, ANCHOR)
    else:
        expected = gemma.hidden_block(model, FEATURES, ANCHOR)
    errors = np.linalg.norm(network.block(ANCHOR) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < (1e-3 if device == "cpu" else 1e-2)

    with pydflash.Generator(target_file, folder, device=device, n_ctx=64, n_threads=1) as generator:
        assert (generator.info.draft_kernels == "ggml") == (kernels == "ggml")
        assert generator.generate([1, 2, 3], max_tokens=4, speculation="chain").stats.drafted_tokens


def test_an_arctic_lstm_with_its_embedding_saved_for_every_gate(tmp_path):
    model = drafters.arctic()
    expected = contents(formats.resolve_draft(model.save(tmp_path / "once")))[1]
    for gate in "input", "output", "cell":
        model.tensors[f"{gate}_emb.0.weight"] = model.tensors["forget_emb.0.weight"].copy()
    assert_same_tensors(contents(formats.resolve_draft(model.save(tmp_path / "copies")))[1], expected)


@pytest.mark.parametrize("resolve", [formats.resolve_draft, formats.resolve_target])
def test_other_kinds_of_drafter_are_refused_by_their_names(resolve, tmp_path):
    model = drafters.dflash()
    lilicorr_file = as_llama_cpp(model)
    lilicorr_file.metadata["dflash.lilicorr.hidden_size"] = 64
    for i, (file, name) in enumerate(
        [
            (Checkpoint({"architectures": ["LlamaForCausalLMEagle3"]}, model.tensors), "EAGLE-3"),
            (Checkpoint(model.config | {"speculators_model_type": "eagle3"}, model.tensors), "EAGLE-3"),
            (Target("eagle3", {}, model.tensors), "EAGLE-3"),
            (Checkpoint(model.config | {"architectures": ["LiLiCorrDraftModel"]}, model.tensors), "LiLiCorr"),
            (Checkpoint({"dflash_config": {"projector_type": "lilicorr"}}, model.tensors), "LiLiCorr"),
            (lilicorr_file, "LiLiCorr"),
        ]
    ):
        with pytest.raises(ModelError, match=f"{name} drafters are not supported"):
            resolve(file.save(tmp_path / str(i)))


def test_the_default_target_says_that_it_is_quantised(monkeypatch, capsys, tmp_path):
    folder = target_folder(targets.tiny().as_checkpoint(), tmp_path)
    monkeypatch.setattr(formats.hub, "find", lambda name, _: formats.hub.HubModel(name, (), folder))
    path = formats.resolve_target(formats.DEFAULT_TARGET)
    assert "quantised to Q8_0" in capsys.readouterr().err
    assert "Q8_0" in path.name and types(path)["token_embd.weight"] == "Q8_0"
    assert types(formats.resolve_target("lab/other"))["token_embd.weight"] == "F32"


REFUSED = {"eagle3": "EAGLE-3", "LiLiCorr": "LiLiCorr"}
TINY = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY |= {"head_dim": 64, "vocab_size": 300, "draft_vocab_size": 300, "mask_token_id": 299}
TINY |= {"markov_rank": 32, "selector_rank": 32, "global_head_dim": 64, "v_head_dim": 64}


def shrunk(config):
    return {key: shrunk(v) if isinstance(v, dict) else TINY.get(key, v) for key, v in config.items()}


def test_published_configs_open_or_are_refused_by_name(shared, tmp_path):
    """Each keeps its settings, but gets tiny sizes. Arctic's and Lucebox's have tests above."""
    files = (shared / "users" / "drafter_configs").glob("*.json")
    files = [file for file in files if not file.name.startswith(("Lucebox", "Snowflake"))]
    assert files
    for file in files:
        config = shrunk(json.loads(file.read_text()))
        flat = config | config.get("transformer_layer_config", {}) | config.get("dflash_config", {})
        build = drafters.dflash2 if "selector_rank" in flat else drafters.dflash
        build = drafters.dspark if "markov_rank" in flat else drafters.mimo if "MiMo" in file.name else build
        model = (drafters.dspark_gemma4 if "dspark_gemma4" in file.name else build)(
            layers=flat["num_hidden_layers"],
            feature_layers=flat.get("target_layer_ids") or flat.get("aux_hidden_state_layer_ids", [0]),
            attention_bias=flat.get("attention_bias", False),
        )
        tensors = (as_muse(model) if "assistant" in file.name else model).tensors
        folder = Checkpoint(config, tensors).save(tmp_path / file.stem)
        if refusal := next((message for mark, message in REFUSED.items() if mark in file.name), None):
            with pytest.raises(ModelError, match=refusal):
                formats.describe(folder)
        else:
            assert formats.describe(folder).layers == flat["num_hidden_layers"], file.name
