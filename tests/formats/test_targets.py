"""Targets from Hugging Face folders, and the ways of naming a model."""

import json
import os

import numpy as np
import pytest
from gguf import TokenType

from pydflash import ModelError
from pydflash.formats import convert, describe, resolve_draft, resolve_target
from tests.formats import dialects
from tests.formats.dialects import assert_same_tensors, contents, target_folder, tokenizer_json
from tests.support import drafters, targets, tokenizer

pytestmark = pytest.mark.usefixtures("without_converter")


@pytest.fixture
def model():
    return targets.tiny(layers=1).as_checkpoint()


def converted(folder):
    return contents(convert(folder, folder / "out.gguf", type="f32"))


@pytest.mark.parametrize(("architecture", "tied"), [("llama", True), ("llama", False), ("qwen3", False)])
def test_a_folder_becomes_the_gguf_file_that_it_was_made_from(architecture, tied, tmp_path):
    target = targets.tiny(architecture, tied=tied)
    keys, tensors = contents(resolve_target(target_folder(target.as_checkpoint(), tmp_path)))
    assert_same_tensors(tensors, target.tensors)
    for key, value in target.metadata.items():
        if not key.endswith(("mask_token_id", "rope.dimension_count")):
            assert keys[key] == (np.float32(value) if type(value) is float else value), key


def test_heads_are_reordered_across_the_pieces_of_a_large_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("pydflash.formats.model._PIECE_ELEMENTS", 128 * 27)
    target = targets.tiny(layers=1)
    assert_same_tensors(converted(target_folder(target.as_checkpoint(), tmp_path))[1], target.tensors)


def test_llama3_rope_slows_only_the_low_frequencies(model, tmp_path):
    model.config["rope_scaling"] = {
        "rope_type": "llama3",
        "factor": 8.0,
        "original_max_position_embeddings": 256,
    }
    divisors = converted(target_folder(model, tmp_path))[1]["rope_freqs.weight"]
    wavelengths = 2 * np.pi * 10_000 ** (np.arange(32) / 32)
    assert (divisors[wavelengths < 256 / 4] == 1).all()
    assert (divisors[wavelengths > 256] == 8).all()
    assert (np.diff(divisors[(wavelengths > 256 / 4) & (wavelengths < 256)]) > 0).all()


def test_every_end_token_and_the_template_file_are_kept(model, tmp_path):
    folder = target_folder(model, tmp_path, eos_token={"content": "<|im_end|>"})
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokenizer.EOS, 7]}))
    (folder / "chat_template.jinja").write_bytes("{{ messages }}\r\n".encode("utf-16"))
    keys, _ = converted(folder)
    assert (keys["tokenizer.ggml.eos_token_id"], keys["tokenizer.ggml.eot_token_id"]) == (tokenizer.EOS, 7)
    assert keys["tokenizer.chat_template"] == "{{ messages }}\n"


def test_a_sentencepiece_vocabulary_is_scored_by_merge_rank(model, tmp_path):
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab", "▁ab"]
    spec = {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend"}, {"type": "Replace"}]},
        "post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {}}, {"Sequence": {}}]},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {token: i for i, token in enumerate(tokens)},
            "merges": ["a b", "▁ ab"],
        },
    }
    keys = {key.split(".")[-1]: v for key, v in converted(target_folder(model, tmp_path, spec))[0].items()}
    assert (keys["model"], keys["add_space_prefix"], keys["add_bos_token"]) == ("llama", True, True)
    assert keys["scores"][259] > keys["scores"][260] > keys["scores"][257]
    assert [keys["token_type"][i] for i in (0, 260, 261)] == [
        TokenType.BYTE,
        TokenType.NORMAL,
        TokenType.UNUSED,
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": {"type": "WordPiece"}}, "a WordPiece tokenizer is not supported"),
        ({"model": {"type": "BPE"}}, "malformed"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, r"pre-tokenizer \['Whitespace'\] is not supported"),
        ({"added_tokens": [{"id": 300, "content": "x"}]}, "token id 300, but vocab_size is 300"),
        ({"added_tokens": [{"id": 299, "content": 7, "special": True}]}, "content must be a string"),
        ({"added_tokens": [{"id": 299, "content": "a"}]}, "one token two ids"),
        ({"added_tokens": [{"id": 299, "content": "\ud800"}]}, "cannot be stored"),
    ],
)
def test_a_tokenizer_is_refused_by_name(change, message, model, tmp_path):
    with pytest.raises(ModelError, match=message):
        resolve_target(target_folder(model, tmp_path, tokenizer_json() | change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma3"}, "'gemma3' is not llama or qwen3"),
        ({"quantization_config": {"quant_method": "fp8"}}, "sets quantization_config; llama.cpp's converter"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"vocab_size": 299}, "has 300 rows, but vocab_size is 299"),
        ({"num_hidden_layers": 2}, "layers.1.input_layernorm.weight is missing"),
    ],
)
def test_a_config_is_refused_by_name(change, message, model, tmp_path):
    model.config |= change
    with pytest.raises(ModelError, match=message):
        resolve_target(target_folder(model, tmp_path))


def test_swapped_roles_are_explained(model, target_file, tmp_path):
    draft = drafters.dflash2()
    files = [dialects.as_llama_cpp(draft), dialects.as_lucebox(draft), draft, drafters.arctic()]
    for i, file in enumerate(files):
        with pytest.raises(ModelError, match="this is a drafter, not a target; name it with -md"):
            resolve_target(file.save(tmp_path / str(i)))


def test_a_language_model_may_be_a_drafter(model, target_file, tmp_path):
    assert resolve_draft(target_file) == target_file
    assert describe(resolve_draft(target_folder(model, tmp_path))).kind == "llama"


def test_a_tilde_spaces_and_other_scripts(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = targets.tiny(layers=1).save(tmp_path / "моя модель 模型.gguf")
    assert resolve_target("~/моя модель 模型.gguf") == path


def test_a_file_of_a_checkpoint_stands_for_its_folder(tmp_path):
    folder = drafters.dflash().save(tmp_path)
    assert len({resolve_draft(folder / name) for name in ("", "model.safetensors", "config.json")}) == 1


def test_a_folder_stands_for_its_one_gguf_model(tmp_path):
    first, *_ = dialects.save_split(targets.tiny(), tmp_path / "model.gguf")
    (tmp_path / "mmproj-f16.gguf").touch()
    assert resolve_target(tmp_path) == first
    (tmp_path / "other.gguf").touch()
    with pytest.raises(ModelError, match=f"several models; name one of {first.name}, other.gguf"):
        resolve_target(tmp_path)


@pytest.mark.parametrize("resolve", [resolve_target, resolve_draft])
def test_names_that_are_no_model(resolve, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ModelError, match="not a regular file"):
        resolve(tmp_path / "pipe")
    with pytest.raises(FileNotFoundError, match=r"absent\.gguf"):
        resolve(str(tmp_path / "absent.gguf"))
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        resolve(tmp_path)
    with pytest.raises(ValueError, match="empty"):
        resolve("")
    with pytest.raises(TypeError):
        resolve(3)
