"""What each dialect of drafter becomes, and what is refused."""

import os
import re
import sys

import numpy as np
import pytest

from pydflash import ModelError
from pydflash.formats import convert, resolve_draft
from tests.formats import dialects
from tests.formats.dialects import DIALECTS, as_llama_cpp, as_lucebox, assert_same_tensors, contents
from tests.support import drafters
from tests.support.drafters import FULL, SLIDING, YARN

MODELS = {
    "dflash": lambda: drafters.dflash(is_causal=True, attention_bias=True, own_head=True),
    "dflash2": lambda: drafters.dflash2(
        window=32,
        layer_types=[SLIDING, FULL],
        is_causal=False,
        rope_scaling=YARN,
        output_multiplier=0.5,
        soft_cap=20.0,
        input_embedding_scale=2.0,
    ),
    "dspark": lambda: drafters.dspark(is_causal=False, confidence_with_markov=False),
}


def converted(model, tmp_path):
    return contents(resolve_draft(model.save(tmp_path / "draft")))


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("kind", MODELS)
def test_every_dialect_becomes_llama_cpps(kind, dialect, tmp_path):
    model = MODELS[kind]()
    keys, tensors = contents(resolve_draft(DIALECTS[dialect](model, tmp_path / "draft")))
    expected = as_llama_cpp(model)
    assert_same_tensors(tensors, expected.tensors)
    assert keys["tokenizer.ggml.mask_token_id"] == model.setting("mask_token_id")
    assert {key: value for key, value in keys.items() if key.startswith("dflash.")} == {
        key: np.float32(value) if type(value) is float else value
        for key, value in expected.metadata.items()
        if key.startswith("dflash.")
    }


def test_llama_cpps_own_dialect_is_used_in_place(tmp_path, private_cache):
    path = as_llama_cpp(drafters.dflash2()).save(tmp_path / "draft.gguf")
    assert resolve_draft(path) == path
    assert not list(private_cache.iterdir())


@pytest.mark.parametrize(
    ("is_causal", "layers"), [(None, [True, False]), (True, [True, True]), (False, [False, False])]
)
def test_without_is_causal_only_sliding_layers_are_causal(is_causal, layers, tmp_path):
    keys, _ = converted(
        drafters.dflash(window=32, layer_types=[SLIDING, FULL], is_causal=is_causal), tmp_path
    )
    assert keys["pydflash.causal_layers"] == layers
    assert keys.get("dflash.attention.causal") == is_causal


@pytest.mark.parametrize(("build", "causal"), [(drafters.dflash, True), (drafters.dflash2, False)])
def test_a_lucebox_file_that_does_not_state_causality(build, causal, tmp_path):
    keys, _ = converted(as_lucebox(build(window=32)), tmp_path)
    assert keys["pydflash.causal_layers"] == [causal, causal]


@pytest.mark.parametrize("architecture", ["dflash-draft", "gemma4-dflash-draft"])
def test_lucebox_files_with_older_names_and_no_vocabulary_size(architecture, tmp_path):
    model = drafters.dflash()
    file = as_lucebox(model, architecture)
    del file.metadata[f"{architecture}.vocab_size"]
    file.tensors = {
        name.replace("dflash.", "dflash_").replace("ffn_norm", "post_attention_norm"): tensor
        for name, tensor in file.tensors.items()
    }
    keys, tensors = converted(file, tmp_path)
    assert_same_tensors(tensors, as_llama_cpp(model).tensors)
    assert "pydflash.vocab_size" not in keys


def test_missing_layer_ids_are_spread_as_the_authors_do(tmp_path):
    model = drafters.dflash(layers=5, target_layers=36, hidden=32, ffn=32, feature_layers=range(5))
    del model.config["dflash_config"]["target_layer_ids"]
    assert converted(model, tmp_path)[0]["dflash.target_layers"] == [i + 1 for i in (1, 9, 17, 25, 33)]


def test_the_block_layout_defaults_differ_between_configs(tmp_path):
    model = drafters.dspark(sample_from_anchor=None)
    assert converted(model, tmp_path)[0]["dflash.sample_from_anchor"] is True
    model.config["aux_hidden_state_layer_ids"] = [i + 1 for i in model.config.pop("target_layer_ids")]
    assert converted(model, tmp_path)[0]["dflash.sample_from_anchor"] is False


def test_a_reduced_vocabulary_is_stored_as_target_ids(tmp_path):
    model = drafters.dspark(draft_vocab=100)
    _, tensors = converted(model, tmp_path)
    np.testing.assert_array_equal(tensors["d2t"], model.tensors["d2t"] + np.arange(100), strict=True)
    assert len(tensors["output.weight"]) == len(tensors["markov_w2.weight"]) == 100


@pytest.mark.parametrize(("head", "part"), [("gated", "gate"), ("rnn", "joint")])
def test_markov_heads_that_llama_cpp_lacks_get_our_names(head, part, tmp_path):
    model = drafters.dspark(head_type=head)
    keys, tensors = converted(model, tmp_path)
    assert keys["pydflash.markov_head_type"] == head
    for end in ("weight", "bias"):
        theirs = model.tensors[f"markov_head.{part}_proj.{end}"]
        np.testing.assert_array_equal(tensors[f"pydflash.markov_{part}.{end}"], theirs)


def test_interleaved_rope_is_stored_as_neox(tmp_path):
    model = drafters.dflash(attention_bias=True)
    expected = as_llama_cpp(model).tensors
    order = np.arange(64).reshape(2, 32).T.ravel()
    for name, tensor in model.tensors.items():
        if re.search(r"self_attn\.[qk]_", name):
            model.tensors[name] = tensor.reshape(-1, 64, *tensor.shape[1:])[:, order].reshape(tensor.shape)
    model.config["rope_is_neox_style"] = False
    assert_same_tensors(converted(model, tmp_path)[1], expected)


def test_padding_rows_are_kept(tmp_path):
    model = drafters.dflash2(vocab=320)
    model.config["vocab_size"] = 300
    keys, tensors = converted(model, tmp_path)
    assert (keys["pydflash.vocab_size"], len(tensors["selector_successor.weight"])) == (300, 320)


def test_a_mask_embedding_beside_the_weights(tmp_path):
    torch = pytest.importorskip("torch")
    model, row = drafters.dflash(), torch.arange(128, dtype=torch.bfloat16)
    file = model.save(tmp_path / "draft") / "mask_embedding.pt"
    torch.save({"mask_token_id": model.setting("mask_token_id"), "embedding": row}, file)
    np.testing.assert_array_equal(converted(model, tmp_path)[1]["pydflash.mask_embd.weight"], np.arange(128))
    torch.save({"mask_token_id": 1, "embedding": row}, file)
    with pytest.raises(ModelError, match="disagree on mask_token_id"):
        resolve_draft(file.parent)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("hidden_act", "gelu"),
        ("hidden_activation", "relu"),
        ("mlp_bias", True),
        ("quantization_config", {"bits": 4}),
        ("partial_rotary_factor", 0.3),
        ("attention_value_scale", -1),
        ("target_hidden_size", 256),
        ("rope_parameters", {"full_attention": {}}),
        ("layer_types", ["linear_attention", FULL]),
        ("markov_head_type", "lstm"),
        ("hidden_size", "128"),
        ("hidden_size", None),
        ("num_hidden_layers", 10**9),
        ("num_key_value_heads", 3),
        ("head_dim", 63),
        ("vocab_size", 2**30),
        ("rms_norm_eps", float("nan")),
        ("mask_token_id", 300),
        ("target_layer_ids", [0, 4]),
        ("target_layer_ids", []),
        ("output_multiplier", 0),
    ],
)
def test_a_setting_is_refused_by_name(setting, value, tmp_path):
    model = drafters.dspark()
    model.config[setting] = value
    with pytest.raises(ModelError, match=setting):
        resolve_draft(model.save(tmp_path))


def test_an_unknown_rope_is_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match=r"rope_type must be .* not 'longrope'"):
        resolve_draft(drafters.dflash(rope_scaling={"rope_type": "longrope"}).save(tmp_path))


@pytest.mark.parametrize(
    "build", [drafters.dflash2, lambda: drafters.dspark(head_type="rnn", layers=1), drafters.arctic]
)
def test_each_missing_or_misshapen_tensor_is_named(build, tmp_path):
    model = build()
    whole = model.tensors
    for name, tensor in whole.items():
        for damaged in ({}, {name: np.concatenate([tensor, tensor], axis=-1)}):
            model.tensors = {key: value for key, value in whole.items() if key != name} | damaged
            with pytest.raises(ModelError, match=f"tensor {name} (is missing|has shape)"):
                resolve_draft(model.save(tmp_path))


@pytest.mark.parametrize(
    "name", ["layers.0.self_attn.sinks", "layers.2.input_layernorm.weight", "layers.0.self_attn.q_proj.bias"]
)
def test_an_extra_tensor_is_refused_by_name(name, tmp_path):
    model = drafters.dflash2()
    model.tensors[name] = np.ones(256, np.float32)
    with pytest.raises(ModelError, match=f"tensor {name} is unknown"):
        resolve_draft(model.save(tmp_path))


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float64])
def test_a_weight_of_another_type_is_refused_by_name(dtype, tmp_path):
    model = drafters.dflash()
    model.tensors["fc.weight"] = model.tensors["fc.weight"].astype(dtype)
    with pytest.raises(ModelError, match=r"tensor fc\.weight .* type"):
        resolve_draft(model.save(tmp_path))


@pytest.mark.parametrize("offsets", [np.full(100, 201), np.full(100, -1), -np.arange(100)])
def test_an_id_map_must_give_distinct_tokens(offsets, tmp_path):
    model = drafters.dflash(draft_vocab=100)
    model.tensors["d2t"] = offsets
    with pytest.raises(ModelError, match="d2t must map to distinct token ids"):
        resolve_draft(model.save(tmp_path))


def test_lucebox_extras_are_refused_by_name(tmp_path):
    file = as_lucebox(drafters.dflash(), "dflash-draft")
    file.tensors["dflash.domino.start"] = np.ones(8, np.float32)
    with pytest.raises(ModelError, match=r"tensor dflash\.domino\.start is unknown"):
        converted(file, tmp_path)
    file.metadata["dflash-draft.dflash.domino.enabled"] = 1
    with pytest.raises(ModelError, match=r"dflash\.domino\.enabled is not supported"):
        converted(file, tmp_path)


def test_a_missing_shard_is_named(tmp_path):
    (dialects.sharded(drafters.dflash(), tmp_path) / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="model-00002-of-00003"):
        resolve_draft(tmp_path)


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch = pytest.importorskip("torch")
    folder = dialects.pickled(drafters.dflash(), tmp_path)
    torch.save({"fc.weight": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="cannot be read as weights"):
        resolve_draft(folder)
    assert not (tmp_path / "ran").exists()


def test_a_pickle_without_torch_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (drafters.arctic().save(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="pip install torch"):
        resolve_draft(tmp_path)


def test_the_format_version_is_written_and_a_newer_one_refused(tmp_path):
    assert converted(drafters.arctic(), tmp_path)[0]["pydflash.format_version"] == 1
    file = as_llama_cpp(drafters.dflash())
    file.metadata["pydflash.format_version"] = 2
    for use in (resolve_draft, lambda path: convert(path, tmp_path / "out.gguf")):
        with pytest.raises(ModelError, match=r"format_version is 2.*upgrade"):
            use(file.save(tmp_path / "newer.gguf"))
