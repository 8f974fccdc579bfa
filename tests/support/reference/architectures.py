"""The tiny targets in float64, from their GGUF tensors: dense, sliding-window, MoE and hybrid."""

import numpy as np

from tests.support.reference.layers import (
    linear,
    log_softmax,
    ranking,
    rms_norm,
    rope,
    scale_and_cap,
    sigmoid,
    under,
)
from tests.support.targets import CAPPED, HYBRID, POSITION_TABLE, SINKS, SLIDING

EPS = 1e-6


def logits(target, tokens):
    """After each of the tokens, [T, vocabulary]."""
    kind, settings, tensors = parts(target)
    head = tensors.get("output.weight", tensors["token_embd.weight"])
    cap = settings.get("final_logit_softcapping", 30 if kind == SLIDING else None)
    return scale_and_cap(final_hidden(target, tokens) @ head.T, 1, cap)


def mtp_logits(target, text, guesses):
    """What a target's MTP layer expects after a text and then its own guesses."""
    kind, settings, tensors = parts(target)
    layer = under(tensors, f"blk.{settings['block_count'] - 1}.")
    # Each token comes with the hidden state of the one before.
    states = np.pad(final_hidden(target, text), [(1, 0), (0, 0)])[:-1]
    for count in range(len(guesses) + 1):
        embeddings = tensors["token_embd.weight"][[*text, *guesses[:count]]]
        both = np.c_[norm(layer, "nextn.enorm", embeddings), norm(layer, "nextn.hnorm", states)]
        x = linear(layer, "nextn.eh_proj", both)
        x = x + attention(kind, settings, layer, norm(layer, "attn_norm", x), None)
        x = x + feed_forward(kind, settings, layer, x)
        states = np.r_[states, norm(layer, "nextn.shared_head_norm", x)[-1:]]
    return tensors["output.weight"] @ states[-1]


def parts(target):
    tensors = {name: target.floats(name).astype(np.float64) for name in target.tensors}
    return target.architecture, under(target.metadata, f"{target.architecture}."), tensors


def final_hidden(target, tokens):
    kind, settings, tensors = parts(target)
    x = tensors["token_embd.weight"][tokens]
    if kind == CAPPED:
        x = x * np.sqrt(x.shape[1])
    elif kind == SLIDING:
        x = rms_norm(x, 1, EPS)
    elif kind == POSITION_TABLE:
        x = x + tensors["position_embd.weight"][: len(x)]

    for i in range(settings["block_count"] - settings.get("nextn_predict_layers", 0)):
        layer = under(tensors, f"blk.{i}.")
        normed = norm(layer, "attn_norm", x)
        window = settings.get("attention.sliding_window") if i % 2 == 0 else None
        mixed = (
            delta_rule(settings, layer, normed)
            if "ssm_a" in layer
            else attention(kind, settings, layer, normed, window)
        )
        if kind in (SLIDING, CAPPED):
            eps = 1e-8 if kind == SLIDING else EPS
            x = x + rms_norm(mixed, layer["post_attention_norm.weight"], eps)
            x = x + rms_norm(mlp(kind, layer, norm(layer, "ffn_norm", x)), layer["post_ffw_norm.weight"], eps)
        else:
            x = x + mixed
            x = x + feed_forward(kind, settings, layer, x)
    return norm(tensors, "output_norm", x)


def feed_forward(kind, settings, layer, x):
    normed = norm(layer, "post_attention_norm" if kind in (HYBRID, SINKS) else "ffn_norm", x)
    return experts(kind, settings, layer, normed) if "expert_count" in settings else mlp(kind, layer, normed)


def norm(tensors, name, x):
    """A layer norm if it has a bias, and else an RMS norm."""
    if f"{name}.bias" not in tensors:
        return rms_norm(x, tensors[f"{name}.weight"], EPS)
    return rms_norm(x - x.mean(-1, keepdims=True), tensors[f"{name}.weight"], EPS) + tensors[f"{name}.bias"]


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def attention(kind, settings, layer, x, window):
    width, heads = settings["attention.key_length"], settings["attention.head_count"]
    if "attn_qkv.weight" in layer:
        q, kv = np.split(linear(layer, "attn_qkv", x), [heads * width], axis=-1)
        k, v = np.split(kv, 2, axis=-1)
    else:
        q, k, v = (linear(layer, f"attn_{part}", x) for part in "qkv")
    gate = sigmoid(linear(layer, "attn_gate", x)) if kind == SLIDING else 1
    if kind == HYBRID:
        q, gate = np.split(q.reshape(len(x), heads, -1), 2, axis=-1)
        gate = sigmoid(gate).reshape(len(x), -1)
    q, k, v = (part.reshape(len(x), -1, width) for part in (q, k, v))
    if "attn_q_norm.weight" in layer:
        q, k = norm(layer, "attn_q_norm", q), norm(layer, "attn_k_norm", k)

    positions = np.arange(len(x))
    if kind != POSITION_TABLE and (kind != SLIDING or window):
        # Where neighbours turn together, sorting them into halves leaves the scores as they are.
        order = np.r_[0:width:2, 1:width:2] if kind in ("llama", SLIDING) else slice(None)
        turned = (
            rope({"rope_theta": settings["rope.freq_base"]}, part[..., order], positions) for part in (q, k)
        )
        # M-RoPE deals the pairs out to three sections. Those that are left over do not turn.
        pairs, sections = (
            np.arange(width) % (width // 2),
            settings.get("rope.dimension_sections", [width] * 3),
        )
        still = pairs // 3 >= np.take(sections, pairs % 3)
        q, k = (np.where(still, old, new) for old, new in zip((q, k), turned, strict=True))

    ages = positions[:, None] - positions
    visible = (ages >= 0) & (ages < (window or len(x)))
    sinks, outputs = layer.get("attn_sinks.weight", np.full(heads, -np.inf)), []
    for head in range(heads):
        shared = head // (heads // k.shape[1])
        scores = scale_and_cap(
            q[:, head] @ k[:, shared].T, width**-0.5, settings.get("attn_logit_softcapping")
        )
        scores = np.c_[np.where(visible, scores, -np.inf), np.full(len(x), sinks[head])]
        outputs.append(np.exp(log_softmax(scores))[:, :-1] @ v[:, shared])
    return linear(layer, "attn_output", np.concatenate(outputs, axis=-1) * gate)


def delta_rule(settings, layer, x):
    width, heads = settings["ssm.state_size"], settings["ssm.time_step_rank"]
    key_heads, taps = settings["ssm.group_count"], settings["ssm.conv_kernel"]
    inputs = np.pad(linear(layer, "attn_qkv", x), [(taps - 1, 0), (0, 0)])
    mixed = silu(sum(inputs[i : i + len(x)] * layer["ssm_conv1d.weight"][:, i] for i in range(taps)))
    q, k, v = np.split(mixed.reshape(len(x), -1, width), [key_heads, 2 * key_heads], axis=1)
    q, k = (part / np.sqrt((part * part).sum(-1, keepdims=True) + EPS) for part in (q, k))
    q, k = (part[:, np.arange(heads) % key_heads] for part in (q, k))
    beta = sigmoid(linear(layer, "ssm_beta", x))
    decay = np.exp(layer["ssm_a"] * np.logaddexp(0, linear(layer, "ssm_alpha", x) + layer["ssm_dt.bias"]))

    state, outputs = np.zeros((heads, width, width)), []  # values by keys
    for t in range(len(x)):
        state = state * decay[t, :, None, None]
        surprise = v[t] - np.einsum("hvk,hk->hv", state, k[t])
        state = state + np.einsum("h,hv,hk->hvk", beta[t], surprise, k[t])
        outputs.append(np.einsum("hvk,hk->hv", state, q[t]) / np.sqrt(width))
    normed = norm(layer, "ssm_norm", np.array(outputs)).reshape(len(x), -1)
    return linear(layer, "ssm_out", normed * silu(linear(layer, "attn_gate", x)))


def mlp(kind, layer, x):
    up = linear(layer, "ffn_up", x)
    if kind == POSITION_TABLE:
        return linear(layer, "ffn_down", gelu(up))
    gate = linear(layer, "ffn_gate", x)
    if kind == SINKS:
        gate = np.minimum(gate, 7)
        return linear(layer, "ffn_down", gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1))
    return linear(layer, "ffn_down", (gelu if kind == CAPPED else silu)(gate) * up)


def experts(kind, settings, layer, x):
    scores = linear(layer, "ffn_gate_inp", x)
    chosen = np.argsort(ranking(scores), axis=-1) < settings["expert_used_count"]
    shares = np.exp(log_softmax(np.where(chosen, scores, -np.inf)))
    total = 0
    for i in range(settings["expert_count"]):
        expert = {name.replace("_exps", ""): tensor[i] for name, tensor in layer.items() if "_exps" in name}
        total = total + shares[:, i, None] * mlp(kind, expert, x)
    return total
