"""DeepSpec's DSpark backbone for Gemma 4, which is made of that model's global layers."""

import numpy as np

from tests.support.reference.layers import linear, log_softmax, rms_norm, under


def hidden_block(model, features, anchor):
    config, tensors = model.config, model.tensors
    width, rope = config["global_head_dim"], config["rope_parameters"]["full_attention"]

    def norm(x, weight=1):
        return rms_norm(x, weight, config["rms_norm_eps"])

    def rotated(x):
        """x is [T, heads, width], and ends with the block."""
        rates = rope["rope_theta"] ** (-np.arange(0, width, 2) / width)
        rates[int(rope["partial_rotary_factor"] * width // 2) :] = 0
        angles = np.arange(end - len(x), end)[:, None, None] * np.tile(rates, 2)
        low, high = np.split(x, 2, axis=-1)
        return x * np.cos(angles) + np.concatenate([-high, low], axis=-1) * np.sin(angles)

    context = norm(linear(tensors, "fc", np.asarray(features, np.float64)), tensors["hidden_norm.weight"])
    tokens = [anchor, *[config["mask_token_id"]] * (config["block_size"] - 1)]
    x = tensors["embed_tokens.weight"][tokens].astype(np.float64) * np.sqrt(config["hidden_size"])
    end = len(context) + len(x)
    for i in range(config["num_hidden_layers"]):
        layer = under(tensors, f"layers.{i}.")
        y = norm(x, layer["input_layernorm.weight"])
        q = linear(layer, "self_attn.q_proj", y).reshape(len(x), -1, width)
        k = linear(layer, "self_attn.k_proj", np.concatenate([context, y])).reshape(end, -1, width)
        k = np.repeat(k, q.shape[1] // k.shape[1], axis=1)
        queries = rotated(norm(q, layer["self_attn.q_norm.weight"]))
        keys = rotated(norm(k, layer["self_attn.k_norm.weight"]))
        shares = np.exp(log_softmax(np.einsum("qhw,khw->hqk", queries, keys)))
        mixed = np.einsum("hqk,khw->qhw", shares, norm(k)).reshape(len(x), -1)
        x = x + norm(linear(layer, "self_attn.o_proj", mixed), layer["post_attention_layernorm.weight"])

        y = norm(x, layer["pre_feedforward_layernorm.weight"])
        gate = linear(layer, "mlp.gate_proj", y)
        gelu = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
        y = linear(layer, "mlp.down_proj", gelu * linear(layer, "mlp.up_proj", y))
        x = (x + norm(y, layer["post_feedforward_layernorm.weight"])) * layer["layer_scalar"]
    return norm(x, tensors["norm.weight"])
