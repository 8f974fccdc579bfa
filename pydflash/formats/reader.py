"""Finds out what kind of model a file or folder holds, and reads it."""

import warnings
from pathlib import Path

from pydflash.errors import ModelError
from pydflash.formats import arctic, dflash, gguf_file, lucebox
from pydflash.formats.config import Config, read_json
from pydflash.formats.hub import Role
from pydflash.formats.model import Keys, Model, naming
from pydflash.formats.target import read_target
from pydflash.formats.tokenizer import read_tokenizer
from pydflash.formats.writer import FORMAT_VERSION


def read_model(source: Path, role: Role = "any") -> Model:
    with naming(source):
        return _read_folder(source, role) if source.is_dir() else _read_file(source)


def add_tokenizer(model: Model, target: Path) -> None:
    """Adds what llama.cpp needs from the target to load a drafter."""
    if model.architecture != "dflash":
        raise ValueError(f"target is only for DFlash and DSpark drafters, not for {model.architecture}")
    with naming(target):
        tokenizer, hidden, multi_axis_rope = _describe_target(target)
        width, vocab = model.keys.get("dflash.embedding_length"), len(tokenizer["tokenizer.ggml.tokens"])
        if hidden != width:
            raise ModelError(f"this target's hidden size is {hidden}, but the drafter's is {width}")
        if (expected := model.keys.get("pydflash.vocab_size", vocab)) != vocab:
            raise ModelError(f"this target has {vocab} tokens, but the drafter was made for {expected}")
    tokenizer.pop("tokenizer.ggml.mask_token_id", None)
    model.keys |= tokenizer
    if multi_axis_rope:  # llama.cpp then gives the drafter four positions a token; only time must count.
        pairs = Config(model.keys).integer("dflash.attention.key_length") // 2
        model.keys["dflash.rope.dimension_sections"] = [pairs, 0, 0, 0]
    if ours := [name for name in model.tensors if name.startswith("pydflash.")]:
        warnings.warn(f"llama.cpp will not load this drafter: it has no use for {ours[0]}", stacklevel=3)


def _read_folder(folder: Path, role: Role) -> Model:
    config = Config(read_json(folder / "config.json"))
    kind = config.text("model_type", "")
    if kind == "mlp_speculator" or dflash.is_dflash(config):
        if role == "target":
            raise ModelError("this is a drafter, not a target")
        return (arctic.read_arctic if kind == "mlp_speculator" else dflash.read_dflash)(folder, config)
    if role == "drafter":
        found = ", ".join(config.items("architectures", str, [])) or kind or "a model of no stated kind"
        raise ModelError(f"{found} is not a DFlash, DFlash2, DSpark or Arctic drafter")
    return read_target(folder, config)


def _read_file(path: Path) -> Model:
    architecture = gguf_file.read_architecture(path)
    if architecture in lucebox.ARCHITECTURES:
        return lucebox.read_lucebox(path)
    if architecture not in ("dflash", arctic.ARCHITECTURE):
        raise ModelError(
            f"architecture {architecture!r} is not a drafter's; a GGUF target needs no converting"
        )
    model = gguf_file.read_gguf(path)
    settings = Config(model.keys)
    settings.only("pydflash.format_version", FORMAT_VERSION)
    settings.only("split.count", 1)
    return model


def _describe_target(target: Path) -> tuple[Keys, int, bool]:
    """Its tokenizer keys, its hidden size, and whether its rope has several axes."""
    if target.is_dir():
        config = Config(read_json(target / "config.json"))
        config |= config.section("text_config")
        rope = config.section("rope_scaling") | config.section("rope_parameters")
        return read_tokenizer(target, config), config.integer("hidden_size"), "mrope_section" in rope
    config = Config(gguf_file.read_keys(target))
    config.items("tokenizer.ggml.tokens", str)
    prefix = config.text("general.architecture")
    tokenizer = {key: value for key, value in config.values.items() if key.startswith("tokenizer.")}
    hidden = config.integer(f"{prefix}.embedding_length")
    return tokenizer, hidden, f"{prefix}.rope.dimension_sections" in config
