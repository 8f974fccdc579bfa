"""Checks a GGUF model's role and sizes before anything loads it."""

import re
import reprlib
from pathlib import Path
from typing import Literal

from pydflash import _native
from pydflash.errors import ModelError
from pydflash.formats.config import MAX_INTEGER, Config, read_json
from pydflash.formats.files import naming
from pydflash.formats.header import Header, read_header

Role = Literal["target", "drafter", "tokenizer", "any"]

FORMAT_VERSION = 1
LUCEBOX = ("qwen35-dflash-draft", "dflash-draft", "gemma4-dflash-draft")
DRAFTERS = {*LUCEBOX, *(kind.architecture for kind in _native.drafter_kinds() if kind.architecture)}
ASSISTANT = "gemma4-assistant"
"""A drafter that llama.cpp loads, and that has only layers for multi-token prediction."""

_OTHER_DRAFTERS = {"eagle3": "EAGLE-3", "lilicorr": "LiLiCorr"}
"""Kinds that pydflash does not run, by the word that marks their files."""

LIMITS = {
    "block_count": 512,
    "context_length": 1 << 30,
    "embedding_length": 1 << 17,
    "feed_forward_length": 1 << 20,
    "attention.head_count": 1 << 10,
    "attention.head_count_kv": 1 << 10,
    "attention.key_length": 1 << 12,
    "attention.value_length": 1 << 12,
    "expert_count": 1 << 14,
    "vocab_size": 1 << 22,
}
_FLOAT32_ONLY = re.compile(r"(norm\.weight|\.bias|\.ssm_[ad]|\.ssm_conv1d\.weight|^rope_f\w+\.weight)$")


def checked_header(path: Path, role: Role, *, vocabulary: bool = False) -> Header:
    with naming(path):
        header = read_header(path)
        refuse_other_drafters(header.architecture, *(key for key in header.keys if key.startswith("dflash.")))
        check_role(role, header.architecture in (*DRAFTERS, ASSISTANT))
        version = Config(header.keys).integer("pydflash.format_version", FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise ModelError(
                f"pydflash.format_version is {version}, and this pydflash reads {FORMAT_VERSION}: upgrade it"
            )
        for name in LIMITS:
            _size(header, name)
        if header.architecture not in DRAFTERS:
            _check_computable(header)
        if not header.tensors and role != "tokenizer":
            raise ModelError("the file has no tensors")
        # The vocabulary is slow to read, so it is read only from a file that has passed the checks.
        return read_header(path, vocabulary=True) if vocabulary else header


def leaves_layers_open(header: Header) -> bool:
    """Some of Lucebox's drafters name no feature layers. They are then spread over the target's depth."""
    return (
        header.architecture in LUCEBOX and f"{header.architecture}.dflash.target_layer_ids" not in header.keys
    )


def target_depth(target: Path) -> int:
    """The layers of a GGUF file or a folder."""
    if target.is_dir():
        with naming(target):
            config = Config(read_json(target / "config.json"))
            return (config | config.section("text_config")).integer("num_hidden_layers")
    header = checked_header(target, "tokenizer")
    with naming(target):
        return layers_run(header.architecture, Config(header.keys))


def layers_run(architecture: str, config: Config) -> int:
    """llama.cpp does not run a model's layers for multi-token prediction."""
    unused = (
        0 if architecture == ASSISTANT else config.integer(f"{architecture}.nextn_predict_layers", 0, low=0)
    )
    return config.integer(f"{architecture}.block_count", low=unused + 1) - unused


def _size(header: Header, name: str, default: int = 0) -> int:
    """One of the architecture's sizes, checked against its limit."""
    value = header.keys.get(key := f"{header.architecture}.{name}")
    largest = max(value, default=0) if isinstance(value, list) else value  # A list has a size for each layer.
    return Config({key: largest}).integer(key, default, low=0, high=LIMITS.get(name, MAX_INTEGER))


def _check_computable(target: Header) -> None:
    """Refuses settings that pass a probe load, but make ggml abort or hang once it computes."""
    prefix, config = f"{target.architecture}.", Config(target.keys)
    for name, tensor in target.tensors.items():
        if tensor.type != "F32" and _FLOAT32_ONLY.search(name):
            raise ModelError(f"tensor {name} must be F32, not {tensor.type}")
    for key, value in target.keys.items():
        if key.startswith(prefix) and key.endswith("epsilon") and value != 0:
            config.number(key)

    if target.keys.get(f"{prefix}rope.scaling.finetuned") is False:
        return  # That is how Granite's and Nemotron's hybrids say that they have no rope.
    usual = _size(target, "embedding_length") // max(_size(target, "attention.head_count"), 1)
    head = _size(target, "attention.key_length", usual)
    least = 0 if f"{prefix}attention.kv_lora_rank" in config else 2  # Latent attention may rotate nothing.
    for end in ("", "_swa"):
        width, key = _size(target, f"attention.key_length{end}", head), f"{prefix}rope.dimension_count{end}"
        if key in config and config.integer(key, low=least, high=width or MAX_INTEGER) % 2:
            raise ModelError(f"{key} must be even, not {target.keys[key]}")
    sections = target.keys.get(key := f"{prefix}rope.dimension_sections")
    if not isinstance(sections, list) or not any(sections):
        return  # llama.cpp saves zeros for every model. The probe load refuses them where they would be used.
    if not any(sections[:3]) or min(sections) < 0 or sum(sections) > head:
        raise ModelError(f"{key} = {reprlib.repr(sections)} does not divide up a head of {head}")


def refuse_other_drafters(*labels: str) -> None:
    for mark, name in _OTHER_DRAFTERS.items():
        if any(mark in label.lower() for label in labels):
            raise ModelError(f"{name} drafters are not supported; pydflash runs {_kind_names()}")


def _kind_names() -> str:
    return ", ".join(sorted(kind.name for kind in _native.drafter_kinds()))


def check_role(role: Role, is_drafter: bool) -> None:
    """Any language model may also be a drafter."""
    if is_drafter and role in ("target", "tokenizer"):
        raise ModelError("this is a drafter, not a target; name it with -md or draft=")
