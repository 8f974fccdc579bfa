"""A tiny model as each ecosystem saves it, written with no help from pydflash."""

import json
import re
from copy import deepcopy
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support import tokenizer
from tests.support.checkpoint import Checkpoint
from tests.support.drafters import SLIDING
from tests.support.targets import Target

# Hugging Face's name, llama.cpp's, and Lucebox's where it differs.
_NAMES = [
    ("fc.weight", "fc.weight", "dflash.fc.weight"),
    ("hidden_norm.weight", "enc.output_norm.weight", "dflash.hidden_norm.weight"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("candidate_selector.hidden_projection", "selector_hidden", "dflash.selector.hproj"),
    ("candidate_selector.predecessor_codebook", "selector_predecessor.weight", "dflash.selector.pred_cb"),
    ("candidate_selector.successor_codebook", "selector_successor.weight", "dflash.selector.succ_cb"),
    ("markov_head.markov_w1.weight", "markov_w1.weight", "dflash.dspark.markov.w1"),
    ("markov_head.markov_w2.weight", "markov_w2.weight", "dflash.dspark.markov.w2"),
    ("confidence_head.proj", "conf_proj", "dflash.dspark.confidence"),
    ("attention_conv.base_kernel", "attn_conv_base", "attn_conv.base"),
    ("attention_conv.kernel_projection", "attn_conv_proj", "attn_conv.proj"),
    ("mlp_conv.base_kernel", "ffn_conv_base", "ffn_conv.base"),
    ("mlp_conv.kernel_projection", "ffn_conv_proj", "ffn_conv.proj"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.o_proj", "attn_output"),
    *((f"self_attn.{x}_proj", f"attn_{x}") for x in "qkv"),
    *((f"self_attn.{x}_norm", f"attn_{x}_norm") for x in "qk"),
    *((f"mlp.{x}_proj", f"ffn_{x}") for x in ("gate", "up", "down")),
]
_DFLASH2 = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")


def contents(path):
    """A GGUF file's keys and its tensors' values, as the gguf package reads them."""
    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    tensors = {}
    for tensor in reader.tensors:
        is_ids = tensor.tensor_type == gguf.GGMLQuantizationType.I64
        values = tensor.data if is_ids else gguf.dequantize(tensor.data, tensor.tensor_type)
        tensors[tensor.name] = np.array(values).reshape(tensor.shape[::-1])
    return keys, tensors


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name, strict=True)


def _gguf(model, architecture, own_keys, column):
    config = model.config
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"],
        "attention.value_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.causal": config.get("is_causal"),
        "rope.freq_base": config["rope_parameters"]["rope_theta"],
        "logit_scale": model.setting("output_multiplier"),
        "final_logit_softcapping": model.setting("final_logit_softcapping"),
        "embedding_scale": model.setting("input_embedding_scale"),
    }
    if config["use_sliding_window"]:
        keys["attention.sliding_window"] = config["sliding_window"]
        keys["attention.sliding_window_pattern"] = [kind == SLIDING for kind in config["layer_types"]]
    if (rope := config["rope_parameters"])["rope_type"] != "default":
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = rope["rope_type"], rope["factor"]
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    tensors = {}
    for name, tensor in model.tensors.items():
        layer, rest = re.fullmatch(r"(layers\.\d+\.)?(.*)", name).groups("")
        row = next(row for row in _NAMES if rest.startswith(row[0]))
        tensors[layer.replace("layers", "blk") + rest.replace(row[0], row[column], 1)] = tensor
    keys = {f"{architecture}.{key}": value for key, value in (keys | own_keys).items() if value is not None}
    return Target(architecture, keys, tensors)


def as_llama_cpp(model):
    keys = {key: model.setting(key) for key in ("block_size", *_DFLASH2)}
    keys["target_layers"] = [i + 1 for i in model.setting("target_layer_ids")]
    if "markov_rank" in model.config:
        keys["sample_from_anchor"] = model.setting("sample_from_anchor", True)
        keys["has_confidence_head"] = model.setting("enable_confidence_head")
    file = _gguf(model, "dflash", keys, column=1)
    file.metadata["tokenizer.ggml.tokens"] = tokenizer.TOKENS
    file.metadata["tokenizer.ggml.mask_token_id"] = model.setting("mask_token_id")
    return file


def as_lucebox(model, architecture="qwen35-dflash-draft"):
    keys = {
        f"dflash.{key}": model.setting(key) for key in ("block_size", "mask_token_id", "target_layer_ids")
    }
    keys |= {f"dflash.dflash2.{key}": model.setting(key) for key in _DFLASH2}
    keys |= {"dflash.n_target_layers": len(model.setting("target_layer_ids"))}
    if "markov_rank" in model.config:
        keys |= {"dflash.dspark.enabled": 1, "dflash.dspark.markov_rank": model.config["markov_rank"]}
    return _gguf(model, architecture, keys | {"vocab_size": model.config["vocab_size"]}, column=-1)


def save_split(file, path, tensors_a_part=10):
    """Returns the parts, in order."""
    writer = gguf.GGUFWriter(path, file.architecture, split_max_tensors=tensors_a_part)
    for key, value in file.metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, tensor in file.tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob(f"{path.stem}-*-of-*.gguf"))


def flat(model, folder):
    """DeepSpec's layout, with the rope settings where older transformers kept them."""
    config = deepcopy(model.config)
    config |= config.pop("dflash_config", {})
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config["rope_scaling"]["type"] = config["rope_scaling"].pop("rope_type")
    tensors = {
        f"model.{name}".replace("_codebook", "_codebook.weight"): t for name, t in model.tensors.items()
    }
    return Checkpoint(config, tensors).save(folder)


def speculators(model, folder):
    inner = deepcopy(model.config)
    outer = inner.pop("dflash_config", {})
    ours = ("markov", "confidence", "block_size", "mask_token", "target_layer_ids", "sample_from_anchor")
    outer |= {key: inner.pop(key) for key in list(inner) if any(word in key for word in ours)}
    kind = re.search("dflash2|dflash|dspark", inner.pop("architectures")[0].lower())[0]
    if kind == "dspark":
        outer.setdefault("sample_from_anchor", True)
    outer |= {
        "speculators_model_type": kind,
        "aux_hidden_state_layer_ids": [i + 1 for i in outer.pop("target_layer_ids")],
        "transformer_layer_config": inner,
    }
    return Checkpoint(outer, model.tensors | {"t2d": np.ones(inner["vocab_size"], bool)}).save(folder)


def sharded(model, folder):
    (model.save(folder) / "model.safetensors").unlink()
    files = {name: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, name in enumerate(model.tensors)}
    for file in set(files.values()):
        save_file({name: model.tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def pickled(model, folder):
    torch = pytest.importorskip("torch")
    (model.save(folder) / "model.safetensors").unlink()
    torch.save({name: torch.from_numpy(t) for name, t in model.tensors.items()}, folder / "pytorch_model.bin")
    return folder


def from_windows(model, folder):
    folder = model.save(Path(folder, "мои модели 模型"))
    (folder / "config.json").write_bytes(
        json.dumps(model.config, indent=2).replace("\n", "\r\n").encode("utf-16")
    )
    return folder


DIALECTS = {
    "z-lab": Checkpoint.save,
    "flat": flat,
    "speculators": speculators,
    "sharded": sharded,
    "pickled": pickled,
    "from Windows": from_windows,
    "llama.cpp": lambda model, path: as_llama_cpp(model).save(path),
    "llama.cpp, split": lambda model, path: save_split(as_llama_cpp(model), path.with_suffix(".gguf"))[0],
    "Lucebox": lambda model, path: as_lucebox(model).save(path),
}


def tokenizer_json():
    first = tokenizer.VOCAB - len(tokenizer.CONTROL_TOKENS)
    return {
        "added_tokens": [
            {"id": i, "content": token, "special": True}
            for i, token in enumerate(tokenizer.CONTROL_TOKENS, first)
        ],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(tokenizer.TOKENS[:first])},
            "merges": [merge.split() for merge in tokenizer.MERGES],
        },
    }


def target_folder(model, folder, spec=None, **settings):
    """A target's checkpoint, with the tiny tokenizer unless `spec` is another tokenizer.json."""
    folder = model.save(folder)
    usual = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": tokenizer.CHATML}
    (folder / "tokenizer.json").write_text(json.dumps(spec or tokenizer_json()))
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return folder
