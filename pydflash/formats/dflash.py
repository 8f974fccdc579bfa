"""The DFlash backbone and its head, from z-lab's, DeepSpec's, speculators' or Muse's settings."""

import math
from pathlib import Path

import numpy as np

from pydflash.errors import ModelError
from pydflash.formats import checkpoint, names, transformer
from pydflash.formats.check import LIMITS
from pydflash.formats.config import Config, Keys
from pydflash.formats.kinds import BACKBONE_KINDS
from pydflash.formats.kinds.kind import calls_itself
from pydflash.formats.model import Model, Tensor

ANY_VOCABULARY = LIMITS["vocab_size"]
"""The `vocab_size` of a drafter that does not state one, and takes its target's."""

_SCALES = {
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "input_embedding_scale": "embedding_scale",
    "attention_value_scale": "attention.value_scale",
}
_SPECULATORS_DEFAULTS: dict[str, Keys] = {"dflash": {}}
_SPECULATORS_DEFAULTS |= {kind.name: kind.speculators_defaults for kind in BACKBONE_KINDS}
_MUSE_DEFAULTS = {"vocab_size": ANY_VOCABULARY, "is_causal": False}
_MUSE_NAMES = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}


def is_dflash(config: Config) -> bool:
    marks = ("dflash_config", "target_layer_ids", "transformer_layer_config", "aux_hidden_state_layer_ids")
    kinds = ["dflash", *(kind.name for kind in BACKBONE_KINDS)]
    return any(key in config for key in marks) or any(calls_itself(config, kind) for kind in kinds)


def read_dflash(folder: Path, config: Config) -> Model:
    config = config | config.section("transformer_layer_config") | config.section("dflash_config")
    if "transformer_layer_config" in config or "aux_hidden_state_layer_ids" in config:
        defaults = _SPECULATORS_DEFAULTS[config.choice("speculators_model_type", *_SPECULATORS_DEFAULTS)]
        config = Config({"block_size": 8, "sample_from_anchor": False} | defaults) | config
        config = _with_whole_rope(config)
    tensors = checkpoint.read_tensors(folder)
    if config.text("model_type", "") == "muse_glimmer_assistant":
        # Its window counts the tokens on each side of a query, where others count the query too.
        window = {"sliding_window": config.integer("sliding_window", 2048) + 1}
        config = Config(_MUSE_DEFAULTS) | config | Config(window)
        tensors = {_MUSE_NAMES.get(name, name): tensor for name, tensor in tensors.items()}
    if not config.flag("has_embed_tokens", True):
        tensors.pop("embed_tokens.weight", None)  # The config marks it as an untrained placeholder.
    if (file := folder / "mask_embedding.pt").is_file():
        mask = checkpoint.load_pickle(file)
        if mask.get("mask_token_id") != config.integer("mask_token_id", low=0):
            raise ModelError(f"{file.name} and config.json disagree on mask_token_id")
        tensors["mask_embedding"] = checkpoint.from_torch(f"{file.name}'s embedding", mask.get("embedding"))
    return build_dflash(config, tensors)


def _with_whole_rope(config: Config) -> Config:
    """speculators copies partial_rotary_factor from the target's config, but rotates whole heads."""
    whole = {"partial_rotary_factor": 1}
    sections = {key: config.section(key).values | whole for key in ("rope_scaling", "rope_parameters")}
    return config | Config(whole | sections)


def build_dflash(config: Config, tensors: dict[str, Tensor]) -> Model:
    """From flat settings, and tensors under their Hugging Face names."""
    gemma = calls_itself(config, "gemma") and config.text("model_type", "").startswith("gemma")
    if gemma:
        config, tensors = _from_gemma(config, tensors)
    sizes = transformer.read_sizes(config)
    config.only("target_hidden_size", sizes["hidden"])
    config.only("v_head_dim", sizes["head"])
    model = transformer.start_model("dflash", config, sizes)
    groups = ["core", "qk_norm", "dflash"]
    if config.flag("attention_bias", False):
        groups.append("bias")
    if config.flag("attention_sink_bias", False):
        groups.append("sinks")
    if gemma:
        groups.append("gemma")
        model.keys["dflash.attention.scale"] = 1.0

    layer_ids = _target_layers(config, sizes["layers"])
    sizes["features"] = len(layer_ids) * sizes["hidden"]
    model.keys |= {"dflash.block_size": config.integer("block_size", 16), "dflash.target_layers": layer_ids}
    for setting, key in _SCALES.items():
        # A soft cap of 0 is how some configs say that there is none.
        if setting in config and (setting, config.values[setting]) != ("final_logit_softcapping", 0):
            model.keys[f"dflash.{key}"] = config.number(setting)
    model.keys |= _attention(config, sizes["layers"])
    model.keys |= _vocabulary(config, tensors, sizes, groups)
    if config.flag("sample_from_anchor", False):
        model.keys["dflash.sample_from_anchor"] = True
    for kind in BACKBONE_KINDS:
        model.keys |= kind.add_head(config, tensors, sizes, groups)
    if "num_target_layers" in config:
        model.keys["pydflash.target_block_count"] = config.integer("num_target_layers")

    optional = ["embedding", "head", "mask", *(["output_bias"] if "bias" in groups else [])]
    model.tensors |= names.rename(tensors, sizes, groups, optional)
    if "d2t" in groups:
        model.tensors["d2t"] = _absolute_ids(model.tensors["d2t"], sizes["vocab"])
    if not config.flag("rope_is_neox_style", True):
        if "dflash.rope.dimension_count" in model.keys:
            raise ModelError(
                "partial_rotary_factor is not supported together with rope_is_neox_style = false"
            )
        for name, tensor in model.tensors.items():
            if ".attn_q" in name or ".attn_k" in name:
                model.tensors[name] = tensor.transposed_heads(sizes["head"] // 2, 2)
    return model


def _from_gemma(config: Config, tensors: dict[str, Tensor]) -> tuple[Config, dict[str, Tensor]]:
    """DeepSpec's drafter for Gemma 4 is made of that model's global layers. This gives it the usual names."""
    if not config.text("model_type").startswith("gemma4") or not config.flag("attention_k_eq_v", False):
        raise ModelError("of Gemma's layers, only Gemma 4's with attention_k_eq_v are supported")
    config.only("enable_moe_block", False)
    config.only("hidden_size_per_layer_input", 0)
    config.only(
        "layer_types", ["full_attention"] * config.integer("num_hidden_layers", high=LIMITS["block_count"])
    )
    usual_rope = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    settings = {
        "head_dim": config.integer("global_head_dim"),
        "num_key_value_heads": config.integer("num_global_key_value_heads"),
        "hidden_activation": config.choice("hidden_activation", "gelu_pytorch_tanh"),
        "rope_parameters": config.section("rope_parameters").section("full_attention").values or usual_rope,
        "input_embedding_scale": math.sqrt(config.integer("hidden_size")),
    }
    renamed = {
        name.replace("post_attention_layernorm", "post_self_attn_layernorm").replace(
            "pre_feedforward_layernorm", "post_attention_layernorm"
        ): tensor
        for name, tensor in tensors.items()
    }
    return config | Config(settings), renamed


def _target_layers(config: Config, layers: int) -> list[int]:
    """The target layers whose inputs are the features. z-lab's configs name outputs, so they are one less."""
    if (key := "target_layer_ids") in config:
        ids = [i + 1 for i in config.items(key, int)]
    elif (key := "aux_hidden_state_layer_ids") in config:
        ids = config.items(key, int)
    elif (key := "num_target_layers") in config:
        # The authors' default spreads one for each draft layer from the second to the third last.
        count = config.integer(key, high=LIMITS["block_count"])
        spread = [round(1 + i * (count - 4) / (layers - 1)) for i in range(layers)] if layers > 1 else []
        ids = [i + 1 for i in spread or [count // 2]]
    else:
        raise ModelError("the setting target_layer_ids is missing")
    last = config.integer("num_target_layers", LIMITS["block_count"])
    if not ids or not all(0 <= i <= last for i in ids):
        raise ModelError(f"{key} = {config.values[key]} does not name layers of a target with {last} layers")
    return ids


def _attention(config: Config, layers: int) -> Keys:
    windowed = config.flag("use_sliding_window", False)
    first = config.integer("max_window_layers", 28, low=0) if windowed else layers
    default = ["sliding_attention" if i >= first else "full_attention" for i in range(layers)]
    kinds = config.items("layer_types", str, default)
    if len(kinds) != layers or not set(kinds) <= {"sliding_attention", "full_attention"}:
        raise ModelError(f"layer_types must be {layers} of full_attention or sliding_attention, not {kinds}")
    everywhere = config.flag("use_swa", False)
    sliding = [everywhere or kind == "sliding_attention" for kind in kinds]

    if "is_causal" in config or "causal" in config:
        causal = [config.flag("is_causal" if "is_causal" in config else "causal")] * layers
    else:
        causal = [slides and not config.flag("sliding_window_non_causal", False) for slides in sliding]
    keys: Keys = {"pydflash.causal_layers": causal}
    if len(set(causal)) == 1:  # llama.cpp has one flag for all layers.
        keys["dflash.attention.causal"] = causal[0]
    if any(sliding) and (everywhere or config.flag("use_sliding_window", True)):
        window = config.integer("swa_window_size" if "swa_window_size" in config else "sliding_window")
        keys |= {
            "dflash.attention.sliding_window": window,
            "dflash.attention.sliding_window_pattern": sliding,
        }
    return keys


def _vocabulary(config: Config, tensors: dict[str, Tensor], sizes: dict[str, int], groups: list[str]) -> Keys:
    vocab = sizes["vocab"] = config.integer("vocab_size", high=LIMITS["vocab_size"])
    stored = math.prod(tensors["d2t"].shape) if "d2t" in tensors else vocab
    sizes["head_vocab"] = sizes["d2t"] = config.integer("draft_vocab_size", stored, high=vocab)
    if sizes["head_vocab"] < vocab or "d2t" in tensors:
        groups += ["d2t", "head"]
    mask = config.integer("mask_token_id", low=0, high=vocab - 1)
    stated = {} if vocab == ANY_VOCABULARY else {"pydflash.vocab_size": vocab}
    return stated | {"tokenizer.ggml.mask_token_id": mask}


def _absolute_ids(offsets: Tensor, vocab: int) -> Tensor:
    ids = offsets.read() + np.arange(offsets.shape[0])
    if ids.min() < 0 or ids.max() >= vocab or np.unique(ids).size != ids.size:
        raise ModelError(f"tensor d2t must map to distinct token ids below vocab_size {vocab}")
    return Tensor.of(ids)
