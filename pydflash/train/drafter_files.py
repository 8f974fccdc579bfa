"""A drafter's weights to and from its files: GGUF, and the DFlash authors' folder."""

import json
from math import gcd
from pathlib import Path

import torch
from safetensors.torch import save

from pydflash import _native
from pydflash.errors import ModelError
from pydflash.formats import names, reader, writer
from pydflash.formats.config import Config, Keys
from pydflash.formats.dflash import build_dflash
from pydflash.formats.files import naming, written_whole
from pydflash.formats.header import read_header
from pydflash.formats.model import Model, Tensor
from pydflash.train.model import Shape, most_candidates
from pydflash.train.target import Target

Weights = dict[str, torch.Tensor]

_TRAINED_GROUPS = ("core", "qk_norm", "dflash", "conv", "selector")


def read_shape(path: Path, target: Target) -> Shape:
    """Of a drafter's GGUF file. It refuses one that does not fit the target, or that `Drafter` cannot run."""
    if problems := _native.dry_run(target.path, path, target.options(64, 1)).problems:
        raise ModelError(f"{path} does not fit the target: {b'; '.join(problems).decode(errors='replace')}")
    header, sizes = read_header(path), target.reader([], 64, dry_run=True)
    with naming(path):
        if header.architecture != "dflash" or "markov_w1.weight" in header.tensors:
            raise ModelError("training can only go on from a DFlash or DFlash2 drafter")
        keys = Config({key.removeprefix("dflash."): value for key, value in header.keys.items()})
        layers, hidden, heads = map(keys.integer, ("block_count", "embedding_length", "attention.head_count"))
        head_dim = keys.integer("attention.key_length", hidden // heads)
        if unknown := header.tensors.keys() - _checkpoint_names(layers).keys():
            raise ModelError(f"training does not support a drafter with the tensor {min(unknown)}")
        for key, supported in {
            "rope.dimension_count": head_dim,
            "rope.scaling.factor": 1,
            "rope.scaling.attn_factor": 1,
            "attention.scale": 0,
            "attention.value_scale": 1,
            "hidden_activation": "silu",
            "sample_from_anchor": False,
        }.items():
            if keys.values.get(key, supported) != supported:
                raise ModelError(
                    f"training does not support a drafter with dflash.{key} = {keys.values[key]}"
                )

        window = keys.integer("attention.sliding_window", 0, low=0)
        sliding = keys.values.get("attention.sliding_window_pattern", [True] * layers)
        causal = keys.values.get("pydflash.causal_layers", [keys.flag("attention.causal", False)] * layers)
        return Shape(
            hidden=hidden,
            vocab=sizes.vocab_size,
            target_layers=sizes.layers,
            feature_layers=keys.items("target_layers", int),
            heads=heads,
            kv_heads=keys.integer("attention.head_count_kv", heads),
            head_dim=head_dim,
            ffn_size=keys.integer("feed_forward_length"),
            block_size=keys.integer("block_size", 16),
            selector_rank=keys.values.get("selector_rank") or 64,
            top_k=keys.values.get("selector_top_k") or most_candidates(hidden),
            mask_token=keys.integer("tokenizer.ggml.mask_token_id", low=0),
            windows=[window if slides else 0 for slides in sliding],
            causal=list(map(bool, causal)),
            conv_taps=keys.values.get("conv_kernel_size") or 2,
            conv_group=keys.values.get("conv_group_size") or gcd(hidden, 16),
            rope_theta=keys.number("rope.freq_base", 10_000),
            norm_eps=keys.number("attention.layer_norm_rms_epsilon"),
            embedding_scale=keys.values.get("embedding_scale") or sizes.embedding_scale,
            output_multiplier=keys.values.get("logit_scale") or 1.0,
            soft_cap=keys.values.get("final_logit_softcapping", 0.0),
        )


def read_weights(path: Path, shape: Shape) -> Weights:
    """Those of a GGUF file, dequantised and under their checkpoint names."""
    renamed, tensors = _checkpoint_names(shape.layers), reader.read_model(path, "drafter").tensors
    return {renamed[name]: torch.from_numpy(tensor.read()) for name, tensor in tensors.items()}


def write_gguf(shape: Shape, weights: Weights, target: Target, path: Path, type: str, private: bool) -> None:
    config = Config(_config(shape, weights))
    tensors = {name: Tensor.of(value.numpy()) for name, value in weights.items()}
    _write(build_dflash(config | config.section("dflash_config"), tensors), target, path, type, private)


def copy_gguf(source: Path, target: Target, path: Path, private: bool) -> None:
    """The same weights to the bit, with the target's tokenizer."""
    _write(reader.read_model(source, "drafter"), target, path, None, private)


def write_folder(shape: Shape, weights: Weights, folder: Path, private: bool) -> None:
    folder.mkdir(exist_ok=True)
    with written_whole(folder / "model.safetensors", private=private) as file:
        file.write_bytes(save({name: value.bfloat16() for name, value in weights.items()}, {"format": "pt"}))
    with written_whole(folder / "config.json", private=private) as file:
        file.write_text(json.dumps(_config(shape, weights), indent=2) + "\n")


def _write(model: Model, target: Target, path: Path, type: str | None, private: bool) -> None:
    reader.add_tokenizer(model, target.path)
    writer.write_gguf(model, path, type, private=private)


def _checkpoint_names(layers: int) -> dict[str, str]:
    return {row.gguf: row.hf for row in names.rows(layers) if row.group in _TRAINED_GROUPS}


def _config(shape: Shape, weights: Weights) -> Keys:
    """The authors' config.json. Weights without a selector are those of a plain DFlash drafter."""
    dflash2 = "candidate_selector.hidden_projection.weight" in weights
    own: Keys = {
        "block_size": shape.block_size,
        "mask_token_id": shape.mask_token,
        "target_layer_ids": [layer - 1 for layer in shape.feature_layers],  # They name layers' outputs.
        "input_embedding_scale": shape.embedding_scale,
    }
    if dflash2:
        own |= {"conv_kernel_size": shape.conv_taps, "conv_group_size": shape.conv_group}
        own |= {"selector_rank": shape.selector_rank, "selector_top_k": shape.top_k}
    if shape.output_multiplier != 1:
        own["output_multiplier"] = shape.output_multiplier
    if shape.soft_cap:
        own["final_logit_softcapping"] = shape.soft_cap
    # Without is_causal, the sliding layers are causal and the others are not.
    causal = {"is_causal": shape.causal[0]} if len(set(shape.causal)) == 1 else {}
    return causal | {
        "architectures": ["DFlash2DraftModel" if dflash2 else "DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": shape.vocab,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.ffn_size,
        "hidden_act": "silu",
        "num_hidden_layers": shape.layers,
        "num_target_layers": shape.target_layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "attention_bias": False,
        "rms_norm_eps": shape.norm_eps,
        "rope_parameters": {"rope_type": "default", "rope_theta": shape.rope_theta},
        "layer_types": ["sliding_attention" if window else "full_attention" for window in shape.windows],
        "use_sliding_window": any(shape.windows),
        "sliding_window": max(shape.windows) or None,
        "tie_word_embeddings": False,
        "dflash_config": own,
    }
