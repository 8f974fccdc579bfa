"""Tiny random Gemma models. Even layers have a sliding window."""

import numpy as np

from tests.support import targets
from tests.support.weights import RandomWeights

HIDDEN, HEAD, LAYERS = 128, 64, 4


def gemma3(window=24, architecture="gemma3"):
    model, random = targets.tiny(targets.CAPPED, window=window), RandomWeights(8)
    metadata = {key.replace("gemma2.", f"{architecture}."): value for key, value in model.metadata.items()}
    metadata = {key: value for key, value in metadata.items() if "softcapping" not in key}
    for layer in range(LAYERS):
        model.tensors[f"blk.{layer}.attn_q_norm.weight"] = 3 * random.norm(HEAD)
        model.tensors[f"blk.{layer}.attn_k_norm.weight"] = random.norm(HEAD)
    return targets.Target(architecture, metadata, model.tensors)


def gemma4(window=24, per_layer=0, shared_layers=0):
    """`per_layer` is the width of each layer's own embeddings. The last `shared_layers` have no cache."""
    model, random = gemma3(window, "gemma4"), RandomWeights(9)
    model.metadata |= {
        "gemma4.attention.sliding_window_pattern": [True, False] * (LAYERS // 2),
        "gemma4.attention.key_length_swa": HEAD,
        "gemma4.attention.value_length_swa": HEAD,
        "gemma4.attention.shared_kv_layers": shared_layers,
        "gemma4.embedding_length_per_layer_input": per_layer,
    }
    model.tensors["rope_freqs.weight"] = np.repeat(np.float32([1, 1e30]), HEAD // 4)
    for layer in range(LAYERS):
        model.tensors[f"blk.{layer}.attn_q_norm.weight"] /= HEAD**0.5  # Gemma 4 does not scale its scores.
        if per_layer:
            model.tensors[f"blk.{layer}.inp_gate.weight"] = random.linear(per_layer, HIDDEN)
            model.tensors[f"blk.{layer}.proj.weight"] = random.linear(HIDDEN, per_layer)
            model.tensors[f"blk.{layer}.post_norm.weight"] = random.norm(HIDDEN) / 2
    if per_layer:
        model.tensors["per_layer_token_embd.weight"] = random.linear(
            len(model.embedding), LAYERS * per_layer, 2
        )
        model.tensors["per_layer_model_proj.weight"] = random.linear(LAYERS * per_layer, HIDDEN)
        model.tensors["per_layer_proj_norm.weight"] = random.norm(per_layer)
    return model


def assistant(target, hidden=64, layers=2):
    """A drafter that reads the cache of a `gemma4` target, and has none of its own."""
    name, random = "gemma4-assistant", RandomWeights(10)
    metadata = {key.replace("gemma4.", f"{name}."): value for key, value in target.metadata.items()}
    metadata |= {
        f"{name}.embedding_length": hidden,
        f"{name}.embedding_length_out": HIDDEN,
        f"{name}.block_count": layers,
        f"{name}.nextn_predict_layers": layers,
        f"{name}.attention.sliding_window_pattern": [True] * (layers - 1) + [False],
    }
    tensors = {
        "token_embd.weight": target.embedding[:, :hidden].copy(),
        "output_norm.weight": random.norm(hidden),
        "rope_freqs.weight": target.tensors["rope_freqs.weight"],
        "nextn.pre_projection.weight": random.linear(hidden, 2 * HIDDEN),
        "nextn.post_projection.weight": random.linear(HIDDEN, hidden),
    }
    for layer in range(layers):
        norms = "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"
        own = {norm: random.norm(hidden) for norm in norms} | {
            "attn_q": random.linear(2 * HEAD, hidden),
            "attn_q_norm": 3 * random.norm(HEAD) / np.float32(HEAD**0.5),
            "attn_output": random.linear(hidden, 2 * HEAD),
            "ffn_gate": random.linear(256, hidden),
            "ffn_up": random.linear(256, hidden),
            "ffn_down": random.linear(hidden, 256),
            "layer_output_scale": np.float32([0.8]),
        }
        tensors |= {f"blk.{layer}.{part}.weight": tensor for part, tensor in own.items()}
    return targets.Target(name, metadata, tensors)
