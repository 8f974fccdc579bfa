"""Random targets with the layers of popular models. Sizes that a `Shape` lacks are the published model's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np

from pydflash.bench.weights import RandomTensors
from pydflash.formats.model import Model, Tensor

Keys = dict[str, Any]
Layer = dict[str, Tensor]


@dataclass(frozen=True)
class Shape:
    """The sizes of a target and its DFlash2 drafter.

    With experts, `intermediate_size` is the width of all the experts that one token uses. The sizes of
    attention are the drafter's, and also the target's if that is a `qwen3` or a `qwen3moe`.
    """

    architecture: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    vocab_size: int
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128
    experts: int = 0
    experts_used: int = 0

    @property
    def expert_size(self) -> int:
        return self.intermediate_size // self.experts_used


def random_target(shape: Shape, weights: str, even_routing: bool = False) -> Model:
    """`weights` is a type, or the name of a mix of types. The head is Q6_K.

    Random attention adds much the same to every token, so they all choose much the same experts. With
    `even_routing` it does the same work but adds next to nothing, and each token chooses its own.
    """
    random = RandomTensors(weights)
    ends = _embeddings_and_head(random, shape)
    keys, layers = _FAMILIES[shape.architecture](random, shape)
    for layer in layers if even_routing else ():
        layer["attn_norm.weight"] = random.uniform(shape.hidden_size, low=1e-3, high=2e-3)
    return _model(shape, keys, ends, dict(enumerate(layers)))


def random_mtp_layer(shape: Shape) -> Model:
    """The MTP layer of a `deepseek2` target, as a file of its own."""
    random, hidden, number = RandomTensors(), shape.hidden_size, shape.num_hidden_layers
    layer = _glm_layer(random, shape, number) | _norms(
        random, hidden, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"
    )
    layer["nextn.eh_proj.weight"] = random.matrix(hidden, 2 * hidden)
    keys = _GLM_KEYS | {"block_count": number + 1, "nextn_predict_layers": 1}
    return _model(shape, keys, _embeddings_and_head(random, shape), {number: layer})


def _model(shape: Shape, own_keys: Keys, ends: Layer, layers: dict[int, Layer]) -> Model:
    keys = {
        "context_length": 262144,
        "embedding_length": shape.hidden_size,
        "block_count": shape.num_hidden_layers,
        "feed_forward_length": shape.intermediate_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    if shape.experts:
        keys |= {
            "expert_count": shape.experts,
            "expert_used_count": shape.experts_used,
            "expert_feed_forward_length": shape.expert_size,
        }
    named = {f"{shape.architecture}.{key}": value for key, value in (keys | own_keys).items()}
    tensors = {f"blk.{i}.{name}": tensor for i, layer in layers.items() for name, tensor in layer.items()}
    return Model(shape.architecture, named, ends | tensors)


def _embeddings_and_head(random: RandomTensors, shape: Shape) -> Layer:
    vocab, hidden = shape.vocab_size, shape.hidden_size
    if shape.architecture == "gemma4":  # Its embeddings are its head too.
        return {
            "token_embd.weight": random.matrix(vocab, hidden, kind="q6_k"),
            "output_norm.weight": random.uniform(hidden),
            "rope_freqs.weight": _gemma_rope_factors(),
        }
    return {
        "token_embd.weight": random.matrix(vocab, hidden),
        "output_norm.weight": random.uniform(hidden),
        "output.weight": random.matrix(vocab, hidden, kind="q6_k"),
    }


def _norms(random: RandomTensors, width: int, *names: str) -> Layer:
    return {f"{name}.weight": random.uniform(width) for name in names}


def _attention_keys(heads: int, kv_heads: int | list[int], width: int) -> Keys:
    return {
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": width,
        "attention.value_length": width,
    }


def _attention(
    random: RandomTensors, hidden: int, heads: int, kv_heads: int, width: int, gated: bool = False
) -> Layer:
    """Gated attention packs a gate beside each query."""
    return {
        "attn_q.weight": random.matrix((2 if gated else 1) * heads * width, hidden),
        "attn_k.weight": random.matrix(kv_heads * width, hidden),
        "attn_v.weight": random.matrix(kv_heads * width, hidden),
        "attn_output.weight": random.matrix(hidden, heads * width),
    }


def _mlp(
    random: RandomTensors, hidden: int, inner: int, suffix: str = "", *experts: int, gated: bool = True
) -> Layer:
    """`experts` is their number, if this is a stack of MLPs."""
    layer = {f"ffn_gate{suffix}.weight": random.matrix(*experts, inner, hidden)} if gated else {}
    return layer | {
        f"ffn_up{suffix}.weight": random.matrix(*experts, inner, hidden),
        f"ffn_down{suffix}.weight": random.matrix(*experts, hidden, inner),
    }


def _experts(random: RandomTensors, shape: Shape, gated: bool = True) -> Layer:
    router = {"ffn_gate_inp.weight": random.router(shape.experts, shape.hidden_size)}
    return router | _mlp(random, shape.hidden_size, shape.expert_size, "_exps", shape.experts, gated=gated)


def _router_bias(random: RandomTensors, shape: Shape) -> Layer:
    """It is small, so that it does not send all tokens to the same experts."""
    return {"exp_probs_b.bias": random.uniform(shape.experts, low=-0.01, high=0.01)}


def _qwen3(random: RandomTensors, shape: Shape) -> tuple[Keys, list[Layer]]:
    hidden, sizes = shape.hidden_size, (shape.num_attention_heads, shape.num_key_value_heads, shape.head_dim)
    layers = [
        (_experts(random, shape) if shape.experts else _mlp(random, hidden, shape.intermediate_size))
        | _norms(random, hidden, "attn_norm", "ffn_norm")
        | _attention(random, hidden, *sizes)
        | _norms(random, shape.head_dim, "attn_q_norm", "attn_k_norm")
        for _ in range(shape.num_hidden_layers)
    ]
    return _attention_keys(*sizes), layers


def _qwen35(random: RandomTensors, shape: Shape) -> tuple[Keys, list[Layer]]:
    """Qwen's 27B: three layers of the gated delta rule, then one of attention."""
    hidden, heads, kv_heads, width, interval = shape.hidden_size, 24, 4, 256, 4
    state, key_heads, value_heads, taps = 128, 16, 48, 4
    values, mixed = value_heads * state, (2 * key_heads + value_heads) * state

    def layer(number: int) -> Layer:
        mlp = _mlp(random, hidden, shape.intermediate_size)
        mlp |= _norms(random, hidden, "attn_norm", "post_attention_norm")
        if (number + 1) % interval == 0:
            attention = _attention(random, hidden, heads, kv_heads, width, gated=True)
            return mlp | attention | _norms(random, width, "attn_q_norm", "attn_k_norm")
        return mlp | {
            "attn_qkv.weight": random.matrix(mixed, hidden),
            "attn_gate.weight": random.matrix(values, hidden),
            "ssm_conv1d.weight": random.uniform(mixed, taps, low=-1),
            "ssm_dt.bias": random.uniform(value_heads, low=-0.2, high=0.2),
            "ssm_a": random.uniform(value_heads, low=-0.2, high=-0.02),
            "ssm_alpha.weight": random.matrix(value_heads, hidden),
            "ssm_beta.weight": random.matrix(value_heads, hidden),
            "ssm_norm.weight": random.uniform(state),
            "ssm_out.weight": random.matrix(hidden, values),
        }

    keys = _attention_keys(heads, kv_heads, width) | {
        "full_attention_interval": interval,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": taps,
        "ssm.state_size": state,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": values,
    }
    return keys, [layer(number) for number in range(shape.num_hidden_layers)]


def _gemma4(random: RandomTensors, shape: Shape) -> tuple[Keys, list[Layer]]:
    """Gemma 4 26B-A4B: five sliding layers, then a global one. Each has a dense MLP beside its experts."""
    hidden, heads, dense, sliding_width, global_width = shape.hidden_size, 16, 2112, 256, 512
    sliding = [(number + 1) % 6 != 0 for number in range(shape.num_hidden_layers)]
    kv_heads = [8 if slides else 2 for slides in sliding]

    def layer(number: int) -> Layer:
        width = sliding_width if sliding[number] else global_width
        tensors = _attention(random, hidden, heads, kv_heads[number], width) | _mlp(random, hidden, dense)
        if not sliding[number]:
            del tensors["attn_v.weight"]  # Its keys are its values too.
        tensors |= _norms(random, hidden, "attn_norm", "ffn_norm", "post_ffw_norm")
        tensors |= _norms(random, hidden, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        # Gemma does not scale its attention scores, so the keys' norm must. The router's input is likewise
        # divided by the root of its width, which its scale undoes.
        key_scale, root = 1 / math.sqrt(width), math.sqrt(hidden)
        return tensors | {
            "attn_q_norm.weight": random.uniform(width),
            "attn_k_norm.weight": random.uniform(width, low=key_scale / 2, high=key_scale),
            # Random attention gives all tokens much the same output, so more of it would route them alike.
            "post_attention_norm.weight": random.uniform(hidden, low=0.05, high=0.1),
            "layer_output_scale.weight": random.uniform(1, low=0.8),
            "ffn_gate_inp.weight": random.router(shape.experts, hidden),
            "ffn_gate_inp.scale": random.uniform(hidden, low=root / 2, high=root),
            "ffn_gate_up_exps.weight": random.matrix(shape.experts, 2 * shape.expert_size, hidden),
            "ffn_down_exps.weight": random.matrix(shape.experts, hidden, shape.expert_size),
            "ffn_down_exps.scale": random.uniform(shape.experts),
        }

    keys = _attention_keys(heads, kv_heads, global_width) | {
        "feed_forward_length": dense,
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": sliding,
        "attention.key_length_swa": sliding_width,
        "attention.value_length_swa": sliding_width,
        "rope.freq_base_swa": 1e4,
        "rope.dimension_count": global_width,
        "rope.dimension_count_swa": sliding_width,
    }
    return keys, [layer(number) for number in range(shape.num_hidden_layers)]


def _gemma_rope_factors() -> Tensor:
    """A global layer rotates only the first quarter of its 256 pairs."""
    return Tensor.of(np.where(np.arange(256) < 64, 1, 1e30).astype(np.float32))


_GLM_HEADS, _GLM_WIDTH, _GLM_ROTATED, _GLM_QUERY_RANK, _GLM_LATENT, _GLM_DENSE = 20, 256, 64, 768, 512, 10240
_GLM_KEYS: Keys = {
    "feed_forward_length": _GLM_DENSE,
    "leading_dense_block_count": 1,
    "attention.head_count": _GLM_HEADS,
    "attention.head_count_kv": 1,
    "attention.key_length": _GLM_LATENT + _GLM_ROTATED,
    "attention.value_length": _GLM_LATENT,
    "attention.key_length_mla": _GLM_WIDTH,
    "attention.value_length_mla": _GLM_WIDTH,
    "attention.q_lora_rank": _GLM_QUERY_RANK,
    "attention.kv_lora_rank": _GLM_LATENT,
    "rope.dimension_count": _GLM_ROTATED,
    "expert_shared_count": 1,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
    "expert_weights_norm": True,
    "expert_weights_scale": 1.8,
}


def _glm(random: RandomTensors, shape: Shape) -> tuple[Keys, list[Layer]]:
    """GLM-4.7-Flash: latent attention, with experts in all layers but the first."""
    return _GLM_KEYS, [_glm_layer(random, shape, number) for number in range(shape.num_hidden_layers)]


def _glm_layer(random: RandomTensors, shape: Shape, number: int) -> Layer:
    hidden = shape.hidden_size
    attention = _norms(random, hidden, "attn_norm", "ffn_norm") | {
        "attn_q_a.weight": random.matrix(_GLM_QUERY_RANK, hidden),
        "attn_q_a_norm.weight": random.uniform(_GLM_QUERY_RANK),
        "attn_q_b.weight": random.matrix(_GLM_HEADS * _GLM_WIDTH, _GLM_QUERY_RANK),
        "attn_kv_a_mqa.weight": random.matrix(_GLM_LATENT + _GLM_ROTATED, hidden),
        "attn_kv_a_norm.weight": random.uniform(_GLM_LATENT),
        "attn_k_b.weight": random.matrix(_GLM_HEADS, _GLM_LATENT, _GLM_WIDTH - _GLM_ROTATED),
        "attn_v_b.weight": random.matrix(_GLM_HEADS, _GLM_WIDTH, _GLM_LATENT),
        "attn_output.weight": random.matrix(hidden, _GLM_HEADS * _GLM_WIDTH),
    }
    if number == 0:
        return attention | _mlp(random, hidden, _GLM_DENSE)
    shared = _mlp(random, hidden, shape.expert_size, "_shexp")
    return attention | _experts(random, shape) | _router_bias(random, shape) | shared


def _nemotron_h(random: RandomTensors, shape: Shape) -> tuple[Keys, list[Layer]]:
    """Nemotron 3 Nano: each layer is only Mamba-2 (M), only experts (E) or only attention (*)."""
    kinds = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"[: shape.num_hidden_layers]
    hidden, heads, kv_heads, width, shared = shape.hidden_size, 32, 2, 128, 2 * shape.expert_size
    inner, mamba_heads, state, groups, taps = 4096, 64, 128, 8, 4
    mixed = inner + 2 * groups * state

    def mixer(kind: str) -> Layer:
        if kind == "*":
            return _attention(random, hidden, heads, kv_heads, width)
        if kind == "E":
            experts = _experts(random, shape, gated=False) | _router_bias(random, shape)
            return experts | _mlp(random, hidden, shared, "_shexp", gated=False)
        return {
            "ssm_in.weight": random.matrix(inner + mixed + mamba_heads, hidden),
            "ssm_conv1d.weight": random.uniform(mixed, taps, low=-1),
            "ssm_conv1d.bias": random.uniform(mixed, low=-0.1, high=0.1),
            "ssm_dt.bias": random.uniform(mamba_heads, low=-4, high=-2),
            "ssm_a": random.uniform(mamba_heads, 1, low=-16, high=-1),
            "ssm_d": random.uniform(mamba_heads, 1),
            "ssm_norm.weight": random.uniform(groups, inner // groups),
            "ssm_out.weight": random.matrix(hidden, inner),
        }

    keys = _attention_keys(heads, [kv_heads * (kind == "*") for kind in kinds], width) | {
        "feed_forward_length": [shape.expert_size * (kind == "E") for kind in kinds],
        "attention.layer_norm_epsilon": 1e-5,
        "expert_shared_count": 1,
        "expert_shared_feed_forward_length": shared,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
        "ssm.conv_kernel": taps,
        "ssm.state_size": state,
        "ssm.group_count": groups,
        "ssm.time_step_rank": mamba_heads,
        "ssm.inner_size": inner,
    }
    return keys, [_norms(random, hidden, "attn_norm") | mixer(kind) for kind in kinds]


_FAMILIES: dict[str, Callable[[RandomTensors, Shape], tuple[Keys, list[Layer]]]] = {
    "qwen3": _qwen3,
    "qwen3moe": _qwen3,
    "qwen35": _qwen35,
    "gemma4": _gemma4,
    "deepseek2": _glm,
    "nemotron_h_moe": _nemotron_h,
}
