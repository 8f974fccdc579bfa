"""The one table of transformer tensors: their names in each dialect, and their shapes."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from pydflash.errors import ModelError
from pydflash.formats.model import Tensor


class Row(NamedTuple):
    group: str
    """The feature that brings the tensor with it."""
    hf: str
    gguf: str
    shape: str
    """Named sizes, slowest axis first."""
    lucebox: str = ""
    """Given where it differs from llama.cpp's name."""


# fmt: off
_MODEL = [
    Row("core", "norm.weight", "output_norm.weight", "hidden"),
    Row("embedding", "embed_tokens.weight", "token_embd.weight", "vocab hidden"),
    Row("head", "lm_head.weight", "output.weight", "head_vocab hidden"),
    Row("d2t", "d2t", "d2t", "d2t"),
    Row("mask", "mask_embedding", "pydflash.mask_embd.weight", "hidden"),
    Row("dflash", "fc.weight", "fc.weight", "hidden features", "dflash.fc.weight"),
    Row("dflash", "hidden_norm.weight", "enc.output_norm.weight", "hidden", "dflash.hidden_norm.weight"),
    Row("selector", "candidate_selector.hidden_projection.weight", "selector_hidden.weight", "rank hidden",
        "dflash.selector.hproj.weight"),
    Row("selector", "candidate_selector.predecessor_codebook", "selector_predecessor.weight", "vocab rank",
        "dflash.selector.pred_cb"),
    Row("selector", "candidate_selector.successor_codebook", "selector_successor.weight", "vocab rank",
        "dflash.selector.succ_cb"),
    Row("markov", "markov_head.markov_w1.weight", "markov_w1.weight", "vocab markov",
        "dflash.dspark.markov.w1"),
    Row("markov", "markov_head.markov_w2.weight", "markov_w2.weight", "head_vocab markov",
        "dflash.dspark.markov.w2"),
    Row("gated", "markov_head.gate_proj.weight", "pydflash.markov_gate.weight", "markov gate_in"),
    Row("gated", "markov_head.gate_proj.bias", "pydflash.markov_gate.bias", "markov"),
    Row("rnn", "markov_head.joint_proj.weight", "pydflash.markov_joint.weight", "joint_out joint_in"),
    Row("rnn", "markov_head.joint_proj.bias", "pydflash.markov_joint.bias", "joint_out"),
    Row("confidence", "confidence_head.proj.weight", "conf_proj.weight", "one confidence_in",
        "dflash.dspark.confidence.weight"),
    Row("confidence", "confidence_head.proj.bias", "conf_proj.bias", "one", "dflash.dspark.confidence.bias"),
]
_LAYER = [
    Row("core", "input_layernorm.weight", "attn_norm.weight", "hidden"),
    Row("core", "self_attn.q_proj.weight", "attn_q.weight", "q hidden"),
    Row("core", "self_attn.k_proj.weight", "attn_k.weight", "kv hidden"),
    Row("core", "self_attn.v_proj.weight", "attn_v.weight", "kv hidden"),
    Row("core", "self_attn.o_proj.weight", "attn_output.weight", "hidden q"),
    Row("bias", "self_attn.q_proj.bias", "attn_q.bias", "q"),
    Row("bias", "self_attn.k_proj.bias", "attn_k.bias", "kv"),
    Row("bias", "self_attn.v_proj.bias", "attn_v.bias", "kv"),
    Row("output_bias", "self_attn.o_proj.bias", "attn_output.bias", "hidden"),
    Row("qk_norm", "self_attn.q_norm.weight", "attn_q_norm.weight", "head"),
    Row("qk_norm", "self_attn.k_norm.weight", "attn_k_norm.weight", "head"),
    Row("core", "post_attention_layernorm.weight", "ffn_norm.weight", "hidden"),
    Row("core", "mlp.gate_proj.weight", "ffn_gate.weight", "ffn hidden"),
    Row("core", "mlp.up_proj.weight", "ffn_up.weight", "ffn hidden"),
    Row("core", "mlp.down_proj.weight", "ffn_down.weight", "hidden ffn"),
    Row("conv", "attention_conv.base_kernel", "attn_conv_base", "two taps hidden", "attn_conv.base"),
    Row("conv", "attention_conv.kernel_projection.weight", "attn_conv_proj.weight", "deltas hidden",
        "attn_conv.proj.weight"),
    Row("conv", "mlp_conv.base_kernel", "ffn_conv_base", "two taps hidden", "ffn_conv.base"),
    Row("conv", "mlp_conv.kernel_projection.weight", "ffn_conv_proj.weight", "deltas hidden",
        "ffn_conv.proj.weight"),
]
# fmt: on


def rows(layers: int) -> Iterator[Row]:
    yield from _MODEL
    for i in range(layers):
        for row in _LAYER:
            lucebox = row.lucebox and f"blk.{i}.{row.lucebox}"
            yield Row(row.group, f"layers.{i}.{row.hf}", f"blk.{i}.{row.gguf}", row.shape, lucebox)


def rename(
    tensors: dict[str, Tensor], sizes: dict[str, int], required: Collection[str], optional: Collection[str]
) -> dict[str, Tensor]:
    """Gives checkpoint tensors their GGUF names. Each must be in one of the groups, with its shape."""
    left, renamed = dict(tensors), {}
    sizes = sizes | {"one": 1, "two": 2}
    for row in rows(sizes["layers"]):
        # Embedding tables are saved as modules by some trainers and as parameters by others.
        name = row.hf if row.hf in left or f"{row.hf}.weight" not in left else f"{row.hf}.weight"
        if row.group in required or (row.group in optional and name in left):
            axes = row.shape.split()
            shape = tuple(sizes[axis] for axis in axes)
            renamed[row.gguf] = take(left, name, shape, padded=axes[0].endswith("vocab"))
    refuse_rest(left)
    return renamed


def take(tensors: dict[str, Tensor], name: str, shape: tuple[int, ...], *, padded: bool = False) -> Tensor:
    """Removes and returns a tensor that must have this shape, or more rows if it may be `padded`."""
    if name not in tensors:
        raise ModelError(f"tensor {name} is missing")
    tensor = tensors.pop(name)
    if tensor.shape != shape and not (padded and tensor.shape[1:] == shape[1:] and tensor.shape > shape):
        raise ModelError(
            f"tensor {name} has shape {list(tensor.shape)}, but the config implies {list(shape)}"
        )
    if (tensor.type == Type.I64) != (name == "d2t"):
        raise ModelError(f"tensor {name} cannot have type {tensor.type.name}")
    return tensor


def refuse_rest(tensors: dict[str, Tensor]) -> None:
    if tensors:
        more = f" (and {len(tensors) - 1} more)" if len(tensors) > 1 else ""
        raise ModelError(f"tensor {min(tensors)}{more} is unknown, or the config has no place for it")
