"""Random targets and DFlash2 drafters at users' sizes.

A target has a Q6_K head. Its other matrices have one type, or a published mix. A drafter's are Q4_K.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from random import Random
from typing import Any

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

from pydflash.bench.weights import random_rows
from pydflash.formats import names, transformer, writer
from pydflash.formats.config import Config
from pydflash.formats.dflash import build_dflash
from pydflash.formats.model import Array, Model, Tensor, row_runs

_DRAFT_LAYERS, _RANK, _TAPS, _GROUP = 5, 256, 2, 16
_POOL_BLOCKS = 1 << 16


@dataclass(frozen=True)
class Shape:
    """The sizes are those of Qwen's models. A drafter's attention is always that of a dense target."""

    architecture: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    vocab_size: int
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128


SHAPES = {
    "8b": Shape("qwen3", 4096, 12288, 36, 151936),
    "27b": Shape("qwen35", 5120, 17408, 64, 248320),
    "30b-a3b": Shape("qwen3moe", 2048, 6144, 48, 151936, num_key_value_heads=4),
}
_EXPERTS, _EXPERTS_USED = 128, 8
_HYBRID_HEADS, _HYBRID_KV_HEADS, _HYBRID_HEAD_DIM, _ATTENTION_INTERVAL = 24, 4, 256, 4
_STATE, _STATE_KEY_HEADS, _STATE_HEADS, _STATE_TAPS = 128, 16, 48, 4

# How many matrices have each type in unsloth's files of Qwen3.8-27B. The small Q8_0 ones are left out.
# fmt: off
MIXES = {
    "ud-q4_k_xl": {"q5_k": 191, "iq4_xs": 70, "q4_k": 69, "q6_k": 56, "iq4_nl": 6, "q3_k": 3, "iq3_s": 1},
    "ud-q2_k_xl": {
        "iq3_xxs": 112, "iq2_s": 67, "iq3_s": 57, "iq2_xxs": 48, "iq2_xs": 34, "q4_k": 21, "iq1_s": 20,
        "iq4_xs": 19, "q2_k": 16, "q6_k": 6, "q3_k": 5, "q5_k": 2, "iq1_m": 1,
    },
}
# fmt: on


def write_pair(folder: Path, shape: Shape) -> tuple[Path, Path]:
    target, draft = folder / "target.gguf", folder / "draft.gguf"
    write_target(target, shape)
    write_drafter(draft, shape)
    return target, draft


def write_target(path: Path, shape: Shape, weights: str = "q4_k") -> None:
    """`weights` is a type, or one of `MIXES`."""
    _write(_target(shape, weights), shape, path)


def write_drafter(path: Path, shape: Shape) -> None:
    _write(_drafter(shape), shape, path)


def _write(model: Model, shape: Shape, path: Path) -> None:
    """Unlike `write_gguf`, this neither copies the weights nor waits for the disk."""
    model.keys |= _tokenizer(shape.vocab_size)
    partial = path.with_suffix(".partial")
    sizes = [
        tensor.nbytes + -tensor.nbytes % gguf.GGUF_DEFAULT_ALIGNMENT for tensor in model.tensors.values()
    ]
    try:
        writer.write_skeleton(model, partial)
        offset = partial.stat().st_size - sum(sizes)
        with open(partial, "r+b") as file:
            for tensor, size in zip(model.tensors.values(), sizes, strict=True):
                file.seek(offset)
                file.writelines(np.ascontiguousarray(piece).data for piece in tensor.pieces())
                offset += size
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@lru_cache(maxsize=64)
def _pool(width: int, kind: str) -> Array:
    """Runs of 256 weights that are scaled for rows of this width."""
    rng = np.random.default_rng(width)
    blocks = np.asarray(random_rows(rng, 1024, 256, kind, 1 / math.sqrt(width)).data)
    return blocks.take(rng.integers(len(blocks), size=_POOL_BLOCKS), axis=0)


class _Random:
    def __init__(self, weights: str = "q4_k") -> None:
        self.rng, self._mix, self._picker = (
            np.random.default_rng(0),
            MIXES.get(weights, {weights: 1}),
            Random(0),
        )

    def matrix(self, *shape: int, kind: str | None = None) -> Tensor:
        chosen = kind or self._picker.choices(list(self._mix), list(self._mix.values()))[0]

        def pieces() -> Iterator[Array]:
            for rows in row_runs(shape):
                blocks = (rows.stop - rows.start) * math.prod(shape[1:]) // 256
                first = self.rng.integers(_POOL_BLOCKS - blocks)
                yield _pool(shape[-1], chosen)[first : first + blocks]

        return Tensor(shape, gguf.GGMLQuantizationType[chosen.upper()], pieces)

    def uniform(self, *shape: int, low: float = 0.5, high: float = 1) -> Tensor:
        return Tensor.of(self.rng.uniform(low, high, shape).astype(np.float32))


def _target(shape: Shape, weights: str) -> Model:
    random, hidden, hybrid = _Random(weights), shape.hidden_size, shape.architecture == "qwen35"
    heads, kv_heads, width = shape.num_attention_heads, shape.num_key_value_heads, shape.head_dim
    if hybrid:
        heads, kv_heads, width = _HYBRID_HEADS, _HYBRID_KV_HEADS, _HYBRID_HEAD_DIM
    keys: dict[str, Any] = {
        "context_length": 262144,
        "embedding_length": hidden,
        "block_count": shape.num_hidden_layers,
        "feed_forward_length": shape.intermediate_size,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": width,
        "attention.value_length": width,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    if hybrid:
        keys |= {
            "full_attention_interval": _ATTENTION_INTERVAL,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": _STATE_TAPS,
            "ssm.state_size": _STATE,
            "ssm.group_count": _STATE_KEY_HEADS,
            "ssm.time_step_rank": _STATE_HEADS,
            "ssm.inner_size": _STATE_HEADS * _STATE,
        }
    if shape.architecture == "qwen3moe":
        keys |= {
            "expert_count": _EXPERTS,
            "expert_used_count": _EXPERTS_USED,
            "expert_feed_forward_length": shape.intermediate_size // _EXPERTS_USED,
        }

    tensors = {
        "token_embd.weight": random.matrix(shape.vocab_size, hidden),
        "output_norm.weight": random.uniform(hidden),
        "output.weight": random.matrix(shape.vocab_size, hidden, kind="q6_k"),
    }
    for i in range(shape.num_hidden_layers):
        layer = _mlp(random, shape) | {
            "attn_norm.weight": random.uniform(hidden),
            "post_attention_norm.weight" if hybrid else "ffn_norm.weight": random.uniform(hidden),
        }
        if hybrid and (i + 1) % _ATTENTION_INTERVAL:
            layer |= _recurrent(random, hidden)
        else:
            layer |= {
                # A hybrid packs a gate beside each query.
                "attn_q.weight": random.matrix((2 if hybrid else 1) * heads * width, hidden),
                "attn_k.weight": random.matrix(kv_heads * width, hidden),
                "attn_v.weight": random.matrix(kv_heads * width, hidden),
                "attn_output.weight": random.matrix(hidden, heads * width),
                "attn_q_norm.weight": random.uniform(width),
                "attn_k_norm.weight": random.uniform(width),
            }
        tensors |= {f"blk.{i}.{name}": tensor for name, tensor in layer.items()}
    return Model(shape.architecture, {f"{shape.architecture}.{k}": v for k, v in keys.items()}, tensors)


def _mlp(random: _Random, shape: Shape) -> dict[str, Tensor]:
    hidden, inner = shape.hidden_size, shape.intermediate_size
    if shape.architecture != "qwen3moe":
        return {
            "ffn_gate.weight": random.matrix(inner, hidden),
            "ffn_up.weight": random.matrix(inner, hidden),
            "ffn_down.weight": random.matrix(hidden, inner),
        }
    inner, reach = inner // _EXPERTS_USED, math.sqrt(3 / hidden)
    return {
        "ffn_gate_inp.weight": random.uniform(_EXPERTS, hidden, low=-reach, high=reach),
        "ffn_gate_exps.weight": random.matrix(_EXPERTS, inner, hidden),
        "ffn_up_exps.weight": random.matrix(_EXPERTS, inner, hidden),
        "ffn_down_exps.weight": random.matrix(_EXPERTS, hidden, inner),
    }


def _recurrent(random: _Random, hidden: int) -> dict[str, Tensor]:
    values, mixed = _STATE_HEADS * _STATE, (2 * _STATE_KEY_HEADS + _STATE_HEADS) * _STATE
    return {
        "attn_qkv.weight": random.matrix(mixed, hidden),
        "attn_gate.weight": random.matrix(values, hidden),
        "ssm_conv1d.weight": random.uniform(mixed, _STATE_TAPS, low=-1),
        "ssm_dt.bias": random.uniform(_STATE_HEADS, low=-0.2, high=0.2),
        "ssm_a": random.uniform(_STATE_HEADS, low=-0.2, high=-0.02),
        "ssm_alpha.weight": random.matrix(_STATE_HEADS, hidden),
        "ssm_beta.weight": random.matrix(_STATE_HEADS, hidden),
        "ssm_norm.weight": random.uniform(_STATE),
        "ssm_out.weight": random.matrix(hidden, values),
    }


def _drafter(shape: Shape) -> Model:
    hidden, vocab = shape.hidden_size, shape.vocab_size
    config = Config(
        vars(shape)
        | {
            "rope_theta": 1e6,
            "num_hidden_layers": _DRAFT_LAYERS,
            "target_layer_ids": np.linspace(
                1, shape.num_hidden_layers - 3, _DRAFT_LAYERS, dtype=int
            ).tolist(),
            "block_size": 8,
            "mask_token_id": vocab - 2,
            "is_causal": False,
            "layer_types": ["sliding_attention"] * _DRAFT_LAYERS,
            "sliding_window": 2048,
            "conv_kernel_size": _TAPS,
            "conv_group_size": _GROUP,
            "selector_rank": _RANK,
            "selector_top_k": 16,
        }
    )
    sizes = transformer.read_sizes(config) | {
        "vocab": vocab,
        "features": _DRAFT_LAYERS * hidden,
        "rank": _RANK,
    }
    sizes |= {"two": 2, "taps": _TAPS, "deltas": 2 * _TAPS * hidden // _GROUP}
    random, tensors = _Random(), {}
    for row in names.rows(_DRAFT_LAYERS):
        if row.group in ("core", "qk_norm", "dflash", "conv", "selector"):
            axes = [sizes[axis] for axis in row.shape.split()]
            tensors[row.hf] = random.matrix(*axes) if len(axes) == 2 else random.uniform(*axes)
    return build_dflash(config, tensors)


def _tokenizer(vocab: int) -> Mapping[str, Any]:
    """Bytes, the one merge that llama.cpp insists on, fillers, and the end token."""
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [
            *bytes_to_unicode().values(),
            "th",
            *(f"<{i}>" for i in range(257, vocab - 1)),
            "<|im_end|>",
        ],
        "token_type": [int(gguf.TokenType.NORMAL)] * (vocab - 1) + [int(gguf.TokenType.CONTROL)],
        "merges": ["t h"],
        "bos_token_id": vocab - 1,
        "eos_token_id": vocab - 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
