"""Drafters in Lucebox's dialect of GGUF, restated as the checkpoints that they were made from."""

import math
from dataclasses import replace

from pydflash.errors import ModelError
from pydflash.formats import names
from pydflash.formats.check import LIMITS
from pydflash.formats.config import Config, Keys
from pydflash.formats.dflash import ANY_VOCABULARY, build_dflash
from pydflash.formats.kinds import BACKBONE_KINDS
from pydflash.formats.model import Model, Tensor, refuse_rest

_SETTINGS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "vocab_size": "vocab_size",
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
    "attention.sliding_window": "sliding_window",
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "dflash.block_size": "block_size",
    "dflash.mask_token_id": "mask_token_id",
    "dflash.target_layer_ids": "target_layer_ids",
    "dflash.target.block_count": "num_target_layers",
}
_SETTINGS |= {key: name for kind in BACKBONE_KINDS for key, name in kind.lucebox_settings.items()}

# Keys that only repeat what other keys or the tensors' shapes say, or that tell where the file came from.
_REDUNDANT = (
    "attention.value_length",
    "attention.sliding_window_pattern",
    "dflash.n_target_",
    "dflash.target.repository",
    "dflash.dspark.enabled",
    "dflash.dspark.vocab_size",
    "dflash.dspark.confidence",
    "source.",
    "tie_word_embeddings",
)
_HEAD_TABLES = ("candidate_selector.successor_codebook", "markov_head.markov_w1.weight")
_GEMMA = "gemma4-dflash-draft"
_OLDER_NAMES = {"dflash_fc.": "dflash.fc.", "dflash_hidden_norm.": "dflash.hidden_norm."}


def from_lucebox(file: Model, target_depth: int | None) -> Model:
    """`target_depth` is needed if the file names no feature layers."""
    prefix = f"{file.architecture}."
    keys = {key.removeprefix(prefix): value for key, value in file.keys.items() if key.startswith(prefix)}
    given = Config(keys)
    given.only("rope.dimension_count", keys.get("attention.key_length"))
    keys.pop("rope.dimension_count", None)
    for key in keys.keys() - _SETTINGS.keys():
        if not key.startswith(_REDUNDANT):
            raise ModelError(f"the key {prefix}{key} is not supported")
    layers, hidden = (
        given.integer("block_count", high=LIMITS["block_count"]),
        given.integer("embedding_length"),
    )
    tensors = _checkpoint_names(file.tensors, layers)

    settings = {_SETTINGS[key]: value for key, value in keys.items() if key in _SETTINGS}
    if settings.get("rope_type") == "none":
        settings["rope_type"] = "default"
    if "target_layer_ids" not in settings:
        depth = given.integer("dflash.target.block_count", target_depth or 0, low=0)
        settings |= {"target_layer_ids": _spread_layers(tensors, hidden, depth), "num_target_layers": depth}
    # Lucebox's code for Gemma scales the embeddings, and gives the last layer full attention.
    if is_gemma := file.architecture == _GEMMA:
        settings.setdefault("input_embedding_scale", math.sqrt(hidden))
    if given.integer("attention.sliding_window", 0, low=0):
        pattern = given.items(
            "attention.sliding_window_pattern", bool, [True] * (layers - 1) + [not is_gemma]
        )
        settings["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    return build_dflash(Config(_implied(tensors, hidden) | settings), tensors)


def _spread_layers(tensors: dict[str, Tensor], hidden: int, depth: int) -> list[int]:
    """The layers that Lucebox reads where a file names none: from layer 1 on, in equal whole steps."""
    if not depth:
        raise ModelError(
            "the file has no dflash.target_layer_ids, so they depend on the target: "
            "name the target too, or write them in with `pydflash convert --target`"
        )
    count = tensors["fc.weight"].shape[-1] // hidden if "fc.weight" in tensors else 1
    step = (depth - 2) // max(count - 1, 1)
    if count > 1 and step < 1:
        raise ModelError(f"the drafter reads {count} layers, which a target of {depth} layers cannot give")
    return [1 + k * step for k in range(max(count, 1))]


def _checkpoint_names(tensors: dict[str, Tensor], layers: int) -> dict[str, Tensor]:
    table = {row.lucebox or row.gguf: row.hf for row in names.rows(layers) if row.group != "d2t"}
    renamed, unknown = {}, {}
    for name, tensor in tensors.items():
        key = name.replace("post_attention_norm", "ffn_norm")
        for old, new in _OLDER_NAMES.items():
            key = key.replace(old, new)
        if key == "dflash.dspark.confidence.weight" and len(tensor.shape) == 1:
            tensor = replace(tensor, shape=(1, *tensor.shape))
        if key in table and table[key] not in renamed:
            renamed[table[key]] = tensor
        else:
            unknown[name] = tensor
    refuse_rest(unknown)
    return renamed


def _implied(tensors: dict[str, Tensor], hidden: int) -> Keys:
    """The settings that such a file leaves to its tensors."""
    heads = [tensors[name] for name in _HEAD_TABLES if name in tensors]
    tables = heads + [tensors[name] for name in ("embed_tokens.weight", "lm_head.weight") if name in tensors]
    confidence = tensors.get("confidence_head.proj.weight")
    return {
        "vocab_size": tables[0].shape[0] if tables else ANY_VOCABULARY,
        "attention_bias": "layers.0.self_attn.q_proj.bias" in tensors,
        "confidence_head_with_markov": confidence is None or confidence.shape[-1] != hidden,
        # Published DFlash2 drafters, like ours, see their whole block; plain ones follow the authors' rule.
        "sliding_window_non_causal": bool(heads),
    }
