"""The parts that the references have in common. Each keeps the precision of its input."""

import math

import numpy as np


def under(tensors, prefix):
    """The tensors whose names start with `prefix`, by the rest of their names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def linear(tensors, name, x):
    return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)


def rms_norm(x, weight, eps):
    return weight * x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def log_softmax(x):
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def scale_and_cap(logits, output_multiplier, soft_cap):
    logits = logits * output_multiplier
    return soft_cap * np.tanh(logits / soft_cap) if soft_cap else logits


def ranking(scores):
    """Indices from best to worst along the last axis. A tie goes to the lower index; NaN counts as -inf."""
    return np.argsort(-without_nan(scores), axis=-1, kind="stable")


def without_nan(scores):
    return np.where(np.isnan(scores), -np.inf, scores)


def rope(config, x, positions):
    """Turns element i of each head together with element i + head_dim / 2. x is [T, heads, head_dim].

    With a `partial_rotary_factor`, only the first part of a head is taken as one.
    """
    settings = config | (config.get("rope_scaling") or {}) | config.get("rope_parameters", {})
    x, unturned = np.split(x, [int(x.shape[-1] * settings.get("partial_rotary_factor", 1))], axis=-1)
    theta, half = settings["rope_theta"], x.shape[-1] // 2
    rates, gain = theta ** (-np.arange(half) / half), 1.0
    kind = settings.get("rope_type", settings.get("type", "default"))
    if kind == "linear":
        rates /= settings["factor"]
    elif kind == "yarn":
        # Pairs that turn often in the original context keep their rate; those that hardly turn are slowed.
        def pair_turning(times):
            return half * math.log(settings["original_max_position_embeddings"] / (math.tau * times), theta)

        first, last = pair_turning(settings.get("beta_fast", 32)), pair_turning(settings.get("beta_slow", 1))
        if settings.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * half - 1)
        slowed = np.clip((np.arange(half) - first) / max(last - first, 0.001), 0, 1)
        rates *= 1 - slowed + slowed / settings["factor"]
        gain = settings.get("attention_factor", 1 + 0.1 * math.log(settings["factor"]))
    elif kind != "default":
        raise ValueError(f"the reference has no {kind} rope")
    angles = positions[:, None, None] * rates
    cos, sin = (gain * np.cos(angles)).astype(x.dtype), (gain * np.sin(angles)).astype(x.dtype)
    low, high = x[..., :half], x[..., half:]
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, unturned], axis=-1)


def attention(config, layer, sequence, visible):
    """The last rows of `sequence` [T, H] attend to the rows that `visible` [queries, T] allows."""
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    positions, queries = np.arange(len(sequence)), slice(-len(visible), None)

    def heads(name, x):
        y = linear(layer, f"self_attn.{name}_proj", x).reshape(len(x), -1, head_dim)
        norm = layer.get(f"self_attn.{name}_norm.weight")
        return y if norm is None else rms_norm(y, norm, config["rms_norm_eps"])

    q = rope(config, heads("q", sequence[queries]), positions[queries])
    k = rope(config, heads("k", sequence), positions)
    v = heads("v", sequence) * config.get("dflash_config", {}).get("attention_value_scale", 1)
    # A sink is a key that has no value.
    sinks = layer.get("self_attn.attention_sink_bias", np.full(q.shape[1], -np.inf, q.dtype))
    group = q.shape[1] // k.shape[1]
    outputs = []
    for head in range(q.shape[1]):
        scores = q[:, head] @ k[:, head // group].T / math.sqrt(head_dim)
        scores = np.pad(np.where(visible, scores, -np.inf), [(0, 0), (0, 1)], constant_values=sinks[head])
        outputs.append(np.exp(log_softmax(scores))[:, :-1] @ v[:, head // group])
    return linear(layer, "self_attn.o_proj", np.concatenate(outputs, axis=-1))


def swiglu(layer, x):
    gate = linear(layer, "mlp.gate_proj", x)
    return linear(layer, "mlp.down_proj", gate * sigmoid(gate) * linear(layer, "mlp.up_proj", x))
