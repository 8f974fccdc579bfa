"""The tensors of targets and of the DFlash backbone: their names in each dialect, and their shapes."""

from collections.abc import Collection, Iterator

from pydflash.formats.kinds import BACKBONE_KINDS
from pydflash.formats.kinds.kind import Row
from pydflash.formats.model import Tensor, refuse_rest, take

# fmt: off
_MODEL = [
    Row("core", "norm.weight", "output_norm.weight", "hidden"),
    Row("embedding", "embed_tokens.weight", "token_embd.weight", "vocab hidden"),
    Row("head", "lm_head.weight", "output.weight", "head_vocab hidden"),
    Row("d2t", "d2t", "d2t", "d2t"),
    Row("mask", "mask_embedding", "pydflash.mask_embd.weight", "hidden"),
    Row("dflash", "fc.weight", "fc.weight", "hidden features", "dflash.fc.weight"),
    Row("dflash", "hidden_norm.weight", "enc.output_norm.weight", "hidden", "dflash.hidden_norm.weight"),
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
    Row("sinks", "self_attn.attention_sink_bias", "attn_sinks.weight", "heads"),
    Row("gemma", "post_self_attn_layernorm.weight", "post_attention_norm.weight", "hidden"),
    Row("gemma", "post_feedforward_layernorm.weight", "post_ffw_norm.weight", "hidden"),
    Row("gemma", "layer_scalar", "layer_output_scale.weight", "one"),
    Row("core", "mlp.gate_proj.weight", "ffn_gate.weight", "ffn hidden"),
    Row("core", "mlp.up_proj.weight", "ffn_up.weight", "ffn hidden"),
    Row("core", "mlp.down_proj.weight", "ffn_down.weight", "hidden ffn"),
]
# fmt: on


def rows(layers: int) -> Iterator[Row]:
    """Every tensor that a model of this depth may have, those of the drafter kinds included."""
    yield from _MODEL + [row for kind in BACKBONE_KINDS for row in kind.tensors]
    layer = _LAYER + [row for kind in BACKBONE_KINDS for row in kind.layer_tensors]
    for i in range(layers):
        for row in layer:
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
        if "gemma" in required and "v_proj" in row.hf:
            continue  # Its values come from the keys' projection.
        if row.group in required or (row.group in optional and name in left):
            axes = row.shape.split()
            shape = tuple(sizes[axis] for axis in axes)
            renamed[row.gguf] = take(left, name, shape, padded=axes[0].endswith("vocab"))
    refuse_rest(left)
    return renamed
