"""Checkpoints, adapters and projectors that go through llama.cpp's converter, which is slow to start."""

import io
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import pydflash
from pydflash import ModelError, formats
from pydflash.formats import converter, repository
from tests.formats import dialects
from tests.formats.test_hub import ASK, hub, weights  # noqa: F401  `hub` is a fixture.
from tests.support import targets, tokenizer

PROMPT = [5, 280, 17, 42, 261, 99, 7, 150]
SIZES = {"vocab_size": tokenizer.VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 256}
INSTALL = r"run pip install '\.\[convert\]' in pydflash's source folder"

needs_extra = pytest.mark.skipif(
    not all(map(find_spec, converter.PACKAGES)), reason="needs the convert extra"
)
slow = pytest.mark.slow


def save_sentencepiece(folder):
    import sentencepiece

    model, words = io.BytesIO(), ["the and in is of to user them then than anthem"] * 8
    options = {"model_type": "bpe", "byte_fallback": True, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words), model_writer=model, vocab_size=tokenizer.VOCAB, **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": tokenizer.CHATML}))
    return folder


def random_model(family, folder, **settings):
    """A tiny model of transformers' own, which it has saved in `folder`."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, initializer_range=0.1, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():  # Biases start as zeros. Every weight must also fit in float16.
            weight.copy_((weight + 0.02 * torch.randn_like(weight)).half())
    model.save_pretrained(folder)
    save_sentencepiece(folder)
    return model


def assert_predicts_like(model, target, **options):
    import torch

    generator = pydflash.Generator(target, device="cpu", n_threads=1, n_ctx=64, **options)
    output = generator.generate(PROMPT, max_tokens=8, temperature=0, logprobs=1, ignore_eos=True)
    with torch.no_grad():
        rows = model(torch.tensor([PROMPT + output.tokens])).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)
    expected = rows[range(8), output.tokens]
    np.testing.assert_allclose([entry.logprob for entry in output.logprobs], expected, atol=0.01)


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    """A checkpoint that our small converter does not take."""
    model = targets.tiny(layers=1).as_checkpoint()
    model.config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    return dialects.target_folder(model, tmp_path / "checkpoint")


@slow
@needs_extra
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {}),
        ("mistral", {}),
        ("gemma2", {"query_pre_attn_scalar": 32}),
        ("llama", {"mlp_bias": True}),
    ],
)
def test_a_folder_predicts_as_in_transformers(family, settings, tmp_path):
    assert_predicts_like(random_model(family, tmp_path, **settings), tmp_path)


@needs_extra
def test_a_folder_is_converted_once_and_stays_private(folder, monkeypatch, private_cache):
    folder = save_sentencepiece(folder).rename(folder.with_name("my {модель}"))
    folder.chmod(0o700)
    tensors = dialects.contents(formats.resolve_target(folder))[1]
    expected = targets.tiny(layers=1).tensors
    assert tensors.keys() == expected.keys()
    for name in tensors:
        np.testing.assert_allclose(tensors[name], expected[name], rtol=1e-3, atol=1e-6)  # float16

    monkeypatch.setattr(converter, "PACKAGES", ("absent",))  # What is in the cache needs no converter.
    assert formats.resolve_target(folder).stat().st_mode & 0o077 == 0
    assert sorted(file.suffix for file in (private_cache / "models").iterdir()) == [".gguf", ".lock"]


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """The file that a checkpoint's code would make."""
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    return tmp_path / "it-ran"


def add_tokenizer_code(folder, marker):
    """For this architecture, the converter passes trust_remote_code=True."""
    change_json(folder / "config.json", model_type="own", architectures=["DreamModel"])
    code = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    change_json(folder / "tokenizer_config.json", **code)
    (folder / "own.py").write_text(f"open({str(marker)!r}, 'w').close()")


@needs_extra
def test_a_tokenizers_code_is_not_run(folder, marker, private_cache):
    add_tokenizer_code(folder, marker)
    with pytest.raises(ModelError, match="needs Python code from the checkpoint, which pydflash never runs"):
        formats.resolve_target(folder)
    assert not marker.exists()
    assert [file.suffix for file in (private_cache / "models").iterdir()] == [".lock"]


@slow
@needs_extra
def test_the_converter_alone_would_run_that_code(folder, marker):
    add_tokenizer_code(folder, marker)
    subprocess.run(
        [sys.executable, converter._SCRIPTS / "convert_hf_to_gguf.py", folder], capture_output=True
    )
    assert marker.exists()


@slow
@needs_extra
def test_code_that_is_not_needed_is_left_alone(tmp_path, marker, monkeypatch):
    model = random_model("qwen2", folder := tmp_path / "checkpoint")
    change_json(folder / "config.json", auto_map={"AutoConfig": "own.Own"})
    for name in "own", "gguf", "conversion", "torch":
        (folder / f"{name}.py").write_text(f"open({str(marker)!r}, 'w').close()")
    monkeypatch.chdir(folder)
    assert_predicts_like(model, ".")
    assert not marker.exists()


@slow
@needs_extra
@pytest.mark.parametrize("file", ["pytorch_model.bin", "adapter_model.bin"])
def test_a_pickles_code_is_not_run(file, folder, marker, monkeypatch):
    import torch

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Code()}, folder / file)
    if file.startswith("adapter"):
        save_adapter_config(folder, base_model_name_or_path=str(folder))
    with pytest.raises(ModelError, match=f"{pickle.UnpicklingError.__name__}: .*mkdir"):
        formats.convert(folder, folder / "out.gguf")
    assert not marker.exists()


@pytest.mark.usefixtures("without_converter")
def test_without_the_extra_the_error_names_its_command(folder, tmp_path):
    output = tmp_path / "out.gguf"
    for use in formats.resolve_target, formats.resolve_draft, formats.describe, formats.fit:
        with pytest.raises(ModelError, match=f"^{folder}: model_type 'mistral' is not .*{INSTALL}"):
            use(folder)
    with pytest.raises(ModelError, match=f"projector.*{INSTALL}"):
        formats.convert(folder, output, mmproj=True)
    with pytest.raises(ModelError, match=f"PEFT adapter.*{INSTALL}"):
        formats.convert(save_adapter_config(tmp_path / "adapter"), output, target=folder)


@needs_extra
def test_what_is_refused_before_the_converter_starts(folder, tmp_path):
    with pytest.raises(ValueError, match=r"but not q4_k; .* llama-quantize"):
        formats.convert(folder, tmp_path / "out.gguf", type="q4_k")
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ModelError, match=r"model\.safetensors is a Git LFS pointer"):
        formats.convert(folder, tmp_path / "out.gguf")
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no model\.safetensors"):
        formats.convert(folder, tmp_path / "out.gguf")
    assert list(tmp_path.iterdir()) == [folder]


@slow
@needs_extra
def test_a_failure_names_its_cause_and_keeps_the_old_output(folder, tmp_path):
    (output := tmp_path / "out.gguf").write_text("old")
    change_json(folder / "config.json", architectures=["UnheardOfForCausalLM"])
    with pytest.raises(ModelError, match="converter failed: Model UnheardOfForCausalLM is not supported"):
        formats.convert(folder, output)
    assert (output.read_text(), set(tmp_path.iterdir())) == ("old", {folder, output})


@slow
@needs_extra
def test_hub_names(hub, tmp_path):  # noqa: F811
    random_model("qwen2", folder := hub.repo("lab/qwen2"))
    (folder / "own.py").write_text("unused")
    change_json(shutil.copytree(folder, hub.root / "lab/other") / "config.json", architectures=["Other"])
    refused, info = hub.resolve(f"{ASK} -hf lab/other", "pydflash info -m lab/qwen2 -c 64")
    assert re.search("error: lab/other: .* converter failed: Model Other is not supported", refused)
    assert not weights(hub)

    (path,) = hub.resolve("target lab/qwen2")
    assert "own.py" not in hub.downloaded()
    assert f"{formats.describe(path).parameters:,}" in info
    assert formats.describe(path).keys["general.name"] == "qwen2"
    assert formats.fit(folder, n_ctx=64).memory == formats.fit(path, n_ctx=64).memory


def test_the_files_that_the_converter_reads_are_downloaded():
    needed = ["added_tokens.json", "preprocessor_config.json", "tokenizer.model", "config.json"]
    files = dict.fromkeys([*needed, "model.safetensors", "merges.txt", "vocab.json", "own.py"], 1)
    assert set(repository.checkpoint_files(files)) == files.keys() - {"own.py"}
    assert "vocab.json" not in repository.checkpoint_files(files | {"tokenizer.json": 1})


def save_adapter_config(folder, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 6} | settings)
    )
    if not (folder / "adapter_model.bin").exists():
        (folder / "adapter_model.safetensors").write_text("unread")
    return folder


def merge_random_adapter(model, folder, scale):
    """Saves an adapter's weights under PEFT's names, and adds them to the model."""
    import torch
    from safetensors.torch import save_file

    tensors = {}
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "k_proj", "down_proj")):
            a, b = 0.1 * torch.randn(4, module.in_features), 0.1 * torch.randn(module.out_features, 4)
            tensors |= {
                f"base_model.model.{name}.lora_A.weight": a,
                f"base_model.model.{name}.lora_B.weight": b,
            }
            module.weight.data += scale * b @ a
    save_file(tensors, folder / "adapter_model.safetensors")


@slow
@needs_extra
@pytest.mark.parametrize(("use_rslora", "scale"), [(False, 6 / 4), (True, 6 / 2)])
def test_an_adapter_predicts_as_the_merged_model(use_rslora, scale, tmp_path):
    model = random_model("llama", base := tmp_path / "base")
    adapter = save_adapter_config(
        tmp_path / "adapter", use_rslora=use_rslora, base_model_name_or_path="/gone"
    )
    merge_random_adapter(model, adapter, scale)
    assert_predicts_like(model, base, lora=[(adapter, 1)])


@slow
@needs_extra
def test_an_adapter_on_the_hub_needs_only_the_settings_of_its_base(hub):  # noqa: F811
    model = random_model("llama", base := hub.repo("lab/base"))
    change_json(base / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    merge_random_adapter(
        model, save_adapter_config(hub.repo("lab/lora"), base_model_name_or_path="lab/base"), 1
    )
    path, refused = hub.resolve("adapter lab/lora", "target lab/lora")
    assert "blk.1.attn_q.weight.lora_a" in dialects.types(path)
    assert hub.downloaded() == {"adapter_config.json", "adapter_model.safetensors", "config.json"}
    assert "name it with --lora or lora=, beside -m lab/base" in refused
    hub.requests.clear()
    assert (hub.resolve("adapter lab/lora"), hub.requests) == ([path], [])


@pytest.mark.parametrize(
    "settings",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"alpha_pattern": {"q_proj": 8}},
        {"rank_pattern": {"q_proj": 8}, "use_rslora": True},
        {"modules_to_save": ["input_layernorm"]},
        {"bias": "all"},
        {"init_lora_weights": "pissa_niter_4"},
        {"lora_alpha": 0},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_an_adapter_that_llama_cpp_would_get_wrong_is_refused(settings, folder, tmp_path):
    with pytest.raises(ModelError, match=next(iter(settings))):
        formats.resolve_adapter(save_adapter_config(tmp_path / "adapter", **settings), target=folder)


def test_an_adapter_in_the_wrong_place_is_explained(target_file, tmp_path):
    adapter = save_adapter_config(tmp_path, base_model_name_or_path="/gone")
    with pytest.raises(ModelError, match="name it with --lora or lora=, beside -m /gone"):
        formats.resolve_target(adapter)
    with pytest.raises(ModelError, match=r"'/gone' is neither a folder nor a hub name; .* --target BASE"):
        formats.resolve_adapter(adapter, target=target_file)
    merged = dialects.target_folder(targets.tiny(layers=1).as_checkpoint(), adapter)
    assert formats.describe(merged).kind == "llama"


@slow
@needs_extra
def test_a_projector(tmp_path):
    import transformers

    from pydflash.cli import main

    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=SIZES | {"model_type": "llama", "pad_token_id": 0},
        vision_config=vision | {"image_size": 32, "patch_size": 8},
    )
    model = transformers.Idefics3ForConditionalGeneration(config)
    model.save_pretrained(tmp_path)
    images = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": {"longest_edge": 32}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(images))
    assert main(["convert", str(tmp_path), "--mmproj", "--type", "f32", "-o", f"{tmp_path}/mmproj.gguf"]) == 0
    keys, tensors = dialects.contents(tmp_path / "mmproj.gguf")
    assert (keys["general.architecture"], keys["clip.projector_type"]) == ("clip", "idefics3")
    expected = model.model.connector.modality_projection.proj.weight.detach()
    np.testing.assert_array_equal(tensors["mm.model.fc.weight"], expected)
