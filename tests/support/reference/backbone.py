"""The DFlash network, with no cache: every call reads the whole context again."""

import numpy as np

from tests.support.reference.layers import attention, linear, rms_norm, swiglu, under


def hidden_block(model, features, embedding, anchor, block_size=None):
    """The hidden block [block_size, H], given the features [T, F] of the T tokens before `anchor`."""
    config, tensors, eps = model.config, model.tensors, model.config["rms_norm_eps"]
    context = linear(tensors, "fc", np.asarray(features, np.float64))
    context = rms_norm(context, tensors["hidden_norm.weight"], eps)

    masks = [model.setting("mask_token_id")] * ((block_size or model.setting("block_size")) - 1)
    x = tensors.get("embed_tokens.weight", embedding)[[anchor, *masks]].astype(np.float64)
    x[1:] = tensors.get("mask_embedding", x[1:])
    x *= model.setting("input_embedding_scale", 1.0)
    for i in range(config["num_hidden_layers"]):
        layer = under(tensors, f"layers.{i}.")
        visible = visibility(config, i, len(context), len(x))

        y = rms_norm(x, layer["input_layernorm.weight"], eps)
        before, after = convolutions(under(layer, "attention_conv."), y)
        x = x + after(attention(config, layer, np.concatenate([context, before(y)]), visible))

        y = rms_norm(x, layer["post_attention_layernorm.weight"], eps)
        before, after = convolutions(under(layer, "mlp_conv."), y)
        x = x + after(swiglu(layer, before(y)))
    return rms_norm(x, tensors["norm.weight"], eps)


def visibility(config, layer, committed, rows):
    """Which of the context's and the block's keys each row of the block sees, [rows, committed + rows]."""
    sliding = "layer_types" in config and config["layer_types"][layer] == "sliding_attention"
    distance = committed + np.arange(rows)[:, None] - np.arange(committed + rows)
    visible = np.ones(distance.shape, bool)
    if sliding:
        visible &= abs(distance) < config["sliding_window"]
    if config.get("is_causal", sliding):
        visible &= distance >= 0
    return visible


def convolutions(conv, normed):
    """DFlash2's filters for a sublayer's input and for its output. Without weights they do nothing."""
    if not conv:
        return np.asarray, np.asarray
    sides, taps, width = conv["base_kernel"].shape
    delta = linear(conv, "kernel_projection", normed).reshape(len(normed), sides, taps, -1)
    kernel = conv["base_kernel"] + np.repeat(delta, width // delta.shape[-1], axis=-1)

    def convolve(side, x):
        y = np.zeros_like(x)
        for t in range(len(x)):
            for tap in range(min(taps, t + 1)):
                y[t] += kernel[t, side, tap] * x[t - tap]
        return y

    return lambda x: convolve(0, x), lambda x: convolve(1, x)


def head_and_ids(model, target_head):
    """The head that a drafter uses, its own or the target's, and the target's id for each of its rows."""
    head = model.tensors.get("lm_head.weight", target_head)
    return head, np.arange(len(head)) + model.tensors.get("d2t", 0)
