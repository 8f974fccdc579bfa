"""Finds out what kind of model a file or folder holds, and reads it."""

import math
import warnings
from pathlib import Path
from typing import NamedTuple

from pydflash.errors import ModelError
from pydflash.formats import adapter, converter, dflash
from pydflash.formats.check import (
    DRAFTERS,
    LUCEBOX,
    Role,
    check_role,
    checked_header,
    leaves_layers_open,
    refuse_other_drafters,
    target_depth,
)
from pydflash.formats.config import Config, Keys, read_json
from pydflash.formats.files import naming
from pydflash.formats.gguf_file import from_header
from pydflash.formats.kinds import STANDALONE_KINDS
from pydflash.formats.kinds.kind import labels
from pydflash.formats.lucebox import from_lucebox
from pydflash.formats.model import Model
from pydflash.formats.target import read_target
from pydflash.formats.tokenizer import read_tokenizer


class _Target(NamedTuple):
    """What llama.cpp needs a drafter's file to say of its target."""

    tokenizer: Keys
    hidden: int
    multi_axis_rope: bool
    family: str


def read_model(source: Path, role: Role, target: Path | None = None) -> Model:
    """`target` is read only for a drafter that leaves its feature layers to the target's depth."""
    if source.is_dir():
        with naming(source):
            return _read_folder(source, role)
    header = checked_header(source, role, vocabulary=True)
    with naming(source):
        if header.architecture not in DRAFTERS:
            raise ModelError("a GGUF target needs no converting; llama-quantize changes its type")
        model = from_header(header)
    depth = target_depth(target) if target and leaves_layers_open(header) else None
    with naming(source):
        return from_lucebox(model, depth) if model.architecture in LUCEBOX else model


def read_if_supported(source: Path, role: Role, target: Path | None = None) -> Model | None:
    """Like `read_model`, but None for a checkpoint that is left to llama.cpp's converter."""
    try:
        return read_model(source, role, target)
    except converter.UnsupportedError as error:
        converter.require(source, error)
        return None


def add_tokenizer(model: Model, target: Path) -> None:
    """Adds what llama.cpp needs from the target to load a drafter."""
    if model.architecture != "dflash":
        raise ValueError(f"target is only for DFlash and DSpark drafters, not for {model.architecture}")
    tokenizer, hidden, multi_axis_rope, family = (_folder_target if target.is_dir() else _gguf_target)(target)
    width, vocab = model.keys.get("dflash.embedding_length"), len(tokenizer["tokenizer.ggml.tokens"])
    if hidden != width:
        raise ModelError(f"{target} has a hidden size of {hidden}, but the drafter's is {width}")
    if (expected := model.keys.get("pydflash.vocab_size", vocab)) != vocab:
        raise ModelError(f"{target} has {vocab} tokens, but the drafter was made for {expected}")
    tokenizer.pop("tokenizer.ggml.mask_token_id", None)
    model.keys |= tokenizer
    if family.startswith("gemma") and "token_embd.weight" not in model.tensors:
        model.keys.setdefault("dflash.embedding_scale", math.sqrt(hidden))  # as Gemma scales its own
    if multi_axis_rope:  # llama.cpp then gives the drafter four positions a token; only time must count.
        pairs = Config(model.keys).integer("dflash.attention.key_length") // 2
        model.keys["dflash.rope.dimension_sections"] = [pairs, 0, 0, 0]
    if unusable := [name for name in model.tensors if name.startswith("pydflash.") or _attention_bias(name)]:
        warnings.warn(f"llama.cpp cannot run this drafter: it has no use for {unusable[0]}", stacklevel=3)
    elif len(set(model.keys.get("pydflash.causal_layers", []))) > 1:
        warnings.warn("llama.cpp will run this drafter's causal layers as non-causal ones", stacklevel=3)


def _attention_bias(name: str) -> bool:
    return ".attn_" in name and name.endswith(".bias")


def _read_folder(folder: Path, role: Role) -> Model:
    if adapter.is_adapter(folder):
        base = adapter.base_name(folder) or "BASE"
        raise ModelError(f"this is a LoRA adapter; name it with --lora or lora=, beside -m {base}")
    config = Config(read_json(folder / "config.json"))
    refuse_other_drafters(*labels(config), config.section("dflash_config").text("projector_type", ""))
    read_drafter = next((kind.read for kind in STANDALONE_KINDS if kind.matches(config)), None)
    if read_drafter is None and dflash.is_dflash(config):
        read_drafter = dflash.read_dflash
    check_role(role, read_drafter is not None)
    return (read_drafter or read_target)(folder, config)


def _folder_target(folder: Path) -> _Target:
    with naming(folder):
        config = Config(read_json(folder / "config.json"))
        config |= config.section("text_config")
        rope = config.section("rope_scaling") | config.section("rope_parameters")
        hidden, family = config.integer("hidden_size"), config.text("model_type", "")
        try:
            return _Target(read_tokenizer(folder, config), hidden, "mrope_section" in rope, family)
        except converter.UnsupportedError as error:
            raise ModelError(f"{error}; give --target this model's GGUF file") from None


def _gguf_target(path: Path) -> _Target:
    header = checked_header(path, "tokenizer", vocabulary=True)
    with naming(path):
        config = Config(header.keys)
        config.items("tokenizer.ggml.tokens", str)
        tokenizer = {key: value for key, value in header.keys.items() if key.startswith("tokenizer.")}
        hidden = config.integer(f"{header.architecture}.embedding_length")
        multi_axis_rope = f"{header.architecture}.rope.dimension_sections" in config
        return _Target(tokenizer, hidden, multi_axis_rope, header.architecture)
