"""The settings that targets and DFlash drafters share: layer sizes and rope."""

import math

import numpy as np

from pydflash.errors import ModelError
from pydflash.formats.check import LIMITS
from pydflash.formats.config import Config, Keys
from pydflash.formats.model import Array, Model, Tensor


def read_sizes(config: Config) -> dict[str, int]:
    """The sizes that the table of tensors refers to."""
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = config.integer("num_key_value_heads", heads)
    head = config.integer("head_dim", hidden // heads, high=LIMITS["attention.key_length"])
    if heads % kv_heads:
        raise ModelError(f"num_attention_heads {heads} is not a multiple of num_key_value_heads {kv_heads}")
    if head % 2:
        raise ModelError(f"head_dim must be even for rope, not {head}")
    return {
        "layers": config.integer("num_hidden_layers", high=LIMITS["block_count"]),
        "hidden": hidden,
        "ffn": config.integer("intermediate_size"),
        "head": head,
        "heads": heads,
        "q": heads * head,
        "kv": kv_heads * head,
    }


def start_model(architecture: str, config: Config, sizes: dict[str, int]) -> Model:
    drafter = architecture == "dflash"
    activations = ("silu", "gelu_pytorch_tanh") if drafter else ("silu",)
    gelu = {config.choice(key, *activations) for key in ("hidden_act", "hidden_activation")} != {"silu"}
    config.only("mlp_bias", False)
    if "quantization_config" in config:
        raise ModelError("quantization_config is not supported: use unquantised weights or a GGUF file")
    context = config.integer("max_position_embeddings", 32768)
    rope = config | config.section("rope_scaling") | config.section("rope_parameters")
    if not drafter:
        rope.only("partial_rotary_factor", 1)
    fraction = rope.number("partial_rotary_factor", 1)
    rotated = int(sizes["head"] * fraction)
    if fraction > 1 or not rotated or rotated % 2:
        raise ModelError(
            f"partial_rotary_factor = {fraction} leaves no even part of a head of {sizes['head']}"
        )
    for kind in ("full_attention", "sliding_attention"):
        if kind in rope:
            raise ModelError(f"rope_parameters.{kind}: a rope for each kind of layer is not supported")
    theta = rope.number("rope_theta", 10000.0)
    keys: Keys = {
        "block_count": sizes["layers"],
        "context_length": context,
        "embedding_length": sizes["hidden"],
        "feed_forward_length": sizes["ffn"],
        "attention.head_count": sizes["q"] // sizes["head"],
        "attention.head_count_kv": sizes["kv"] // sizes["head"],
        "attention.key_length": sizes["head"],
        "attention.value_length": sizes["head"],
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
        "rope.freq_base": theta,
    }
    model = Model(architecture, {}, {})
    if gelu:
        keys["hidden_activation"] = "gelu_pytorch_tanh"
    scalings = ("default", "linear", "yarn", "llama3", *(["proportional"] if drafter else []))
    scaling = rope.choice("rope_type" if "rope_type" in rope else "type", *scalings)
    if scaling == "proportional":
        # The pairs and their frequencies are those of a whole head, but only the first few turn.
        turning = np.arange(sizes["head"] // 2) < rotated // 2
        divisors = np.where(turning, rope.number("factor", 1), 1e30).astype(np.float32)
        model.tensors["rope_freqs.weight"] = Tensor.of(divisors)
    elif fraction < 1:
        keys["rope.dimension_count"] = rotated
    if scaling == "yarn":
        rope.only("extrapolation_factor", 1)
    if scaling == "llama3":
        model.tensors["rope_freqs.weight"] = Tensor.of(_llama3_divisors(rope, theta, rotated))
    elif scaling == "yarn" and drafter and not rope.flag("truncate", True):
        # ggml's YaRN always rounds the ends of its ramp, so this one is given as a table of divisors.
        model.tensors["rope_freqs.weight"] = Tensor.of(_yarn_divisors(rope, theta, rotated, context))
        keys["rope.scaling.attn_factor"] = _yarn_multiplier(rope, rope.number("factor"))
    elif scaling == "linear":
        keys |= {"rope.scaling.type": scaling, "rope.scaling.factor": rope.number("factor")}
    elif scaling == "yarn":
        rope.only("truncate", True)
        factor, original = rope.number("factor"), rope.integer("original_max_position_embeddings", context)
        keys |= {"rope.scaling.type": scaling, "rope.scaling.factor": factor}
        keys["rope.scaling.original_context_length"] = original
        keys |= {
            f"rope.scaling.yarn_{key}": rope.number(key) for key in ("beta_fast", "beta_slow") if key in rope
        }
        multiplier, usual = _yarn_multiplier(rope, factor), _yarn_mscale(factor, 1.0)
        if not math.isclose(multiplier, usual, rel_tol=1e-6):
            keys["rope.scaling.attn_factor"] = multiplier / usual  # ggml applies the usual one itself.
    model.keys |= {f"{architecture}.{key}": value for key, value in keys.items()}
    return model


def _yarn_mscale(factor: float, weight: float) -> float:
    return 0.1 * weight * math.log(max(factor, 1.0)) + 1.0


def _yarn_multiplier(rope: Config, factor: float) -> float:
    """What transformers multiplies cos and sin by."""
    if "attention_factor" in rope:
        return rope.number("attention_factor")
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        return _yarn_mscale(factor, rope.number("mscale")) / _yarn_mscale(
            factor, rope.number("mscale_all_dim")
        )
    return _yarn_mscale(factor, 1.0)


def _yarn_divisors(rope: Config, theta: float, head: int, context: int) -> Array:
    """1 for pairs that turn `beta_fast` times in the original context, ramping to `factor` at `beta_slow`."""
    if theta <= 1:
        raise ModelError(f"rope_theta must be above 1 for YaRN, not {theta}")
    original = rope.integer("original_max_position_embeddings", context)
    first, last = (
        head / 2 * math.log(original / (math.tau * turns), theta)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    first, last = max(first, 0), min(last, head - 1)
    slowed = np.clip((np.arange(head // 2) - first) / max(last - first, 0.001), 0, 1)
    return np.asarray(1 / (1 - slowed + slowed / rope.number("factor")), np.float32)


def _llama3_divisors(rope: Config, theta: float, head: int) -> Array:
    """Divisors of the frequencies: `factor` for slow ones, 1 for fast ones, and a blend between."""
    low, high = rope.number("low_freq_factor", 1.0), rope.number("high_freq_factor", 4.0)
    if high <= low:
        raise ModelError(f"high_freq_factor {high} must be above low_freq_factor {low}")
    frequencies = theta ** (-np.arange(0, head, 2) / head)
    turns = rope.integer("original_max_position_embeddings", 8192) * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / rope.number("factor", 8.0)), np.float32)
