"""Llama and Qwen3 targets, from a Hugging Face folder."""

from pathlib import Path

from pydflash.errors import ModelError
from pydflash.formats import names, transformer
from pydflash.formats.checkpoint import read_tensors
from pydflash.formats.config import Config
from pydflash.formats.converter import UnsupportedError
from pydflash.formats.model import Model
from pydflash.formats.tokenizer import read_tokenizer


def read_target(folder: Path, config: Config) -> Model:
    """Raises `UnsupportedError` for a checkpoint that is left to llama.cpp's converter."""
    architecture = config.text("model_type", "")
    if architecture not in ("llama", "qwen3"):
        raise UnsupportedError(f"model_type {architecture!r} is not llama or qwen3")
    for key in "quantization_config", "mlp_bias":
        if config.values.get(key):
            raise UnsupportedError(f"config.json sets {key}")
    for older in "tokenizer.model", "vocab.json":
        if (folder / older).exists() and not (folder / "tokenizer.json").exists():
            raise UnsupportedError(f"it has {older}, but no tokenizer.json")
    config.only("use_sliding_window", False)
    sizes = transformer.read_sizes(config)
    sizes["vocab"] = sizes["head_vocab"] = config.integer("vocab_size")
    model = transformer.start_model(architecture, config, sizes)

    groups = ["core", "embedding"]
    if not config.flag("tie_word_embeddings", False):
        groups.append("head")
    if architecture == "qwen3":
        config.only("attention_bias", False)
        groups.append("qk_norm")
    elif config.flag("attention_bias", False):
        groups += ["bias", "output_bias"]
    model.tensors |= names.rename(read_tensors(folder), sizes, groups, ["head"])
    for name in model.tensors.keys() & {"token_embd.weight", "output.weight"}:
        if (rows := model.tensors[name].shape[0]) != sizes["vocab"]:
            raise ModelError(f"tensor {name} has {rows} rows, but vocab_size is {sizes['vocab']}")

    if architecture == "llama":
        model.keys |= {"llama.vocab_size": sizes["vocab"], "llama.rope.dimension_count": sizes["head"]}
        for name, tensor in model.tensors.items():
            # llama.cpp's Llama rotates neighbouring pairs, where transformers rotates a head's two halves.
            if ".attn_q." in name or ".attn_k." in name:
                model.tensors[name] = tensor.transposed_heads(2, sizes["head"] // 2)
    model.keys |= read_tokenizer(folder, config)
    return model
