"""DFlash2: the backbone with dynamic convolutions, and a selector that scores pairs of candidates."""

from pydflash.errors import ModelError
from pydflash.formats.config import Config, Keys
from pydflash.formats.kinds.kind import BackboneKind, Row, calls_itself
from pydflash.formats.model import Tensor

_SETTINGS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")

# fmt: off
_TENSORS = [
    Row("selector", "candidate_selector.hidden_projection.weight", "selector_hidden.weight", "rank hidden",
        "dflash.selector.hproj.weight"),
    Row("selector", "candidate_selector.predecessor_codebook", "selector_predecessor.weight", "vocab rank",
        "dflash.selector.pred_cb"),
    Row("selector", "candidate_selector.successor_codebook", "selector_successor.weight", "vocab rank",
        "dflash.selector.succ_cb"),
]
_LAYER_TENSORS = [
    Row("conv", "attention_conv.base_kernel", "attn_conv_base", "two taps hidden", "attn_conv.base"),
    Row("conv", "attention_conv.kernel_projection.weight", "attn_conv_proj.weight", "deltas hidden",
        "attn_conv.proj.weight"),
    Row("conv", "mlp_conv.base_kernel", "ffn_conv_base", "two taps hidden", "ffn_conv.base"),
    Row("conv", "mlp_conv.kernel_projection.weight", "ffn_conv_proj.weight", "deltas hidden",
        "ffn_conv.proj.weight"),
]
# fmt: on


def _add_head(config: Config, tensors: dict[str, Tensor], sizes: dict[str, int], groups: list[str]) -> Keys:
    if not any(name in config for name in _SETTINGS) and not calls_itself(config, "dflash2"):
        return {}
    settings = {name: config.integer(name) for name in _SETTINGS}
    hidden, taps, group = sizes["hidden"], settings["conv_kernel_size"], settings["conv_group_size"]
    if hidden % group:
        raise ModelError(f"hidden_size {hidden} is not a multiple of conv_group_size {group}")
    sizes |= {"taps": taps, "deltas": 2 * taps * (hidden // group), "rank": settings["selector_rank"]}
    groups += ["conv", "selector"]
    return {f"dflash.{name}": value for name, value in settings.items()}


KIND = BackboneKind(
    name="dflash2",
    add_head=_add_head,
    tensors=_TENSORS,
    layer_tensors=_LAYER_TENSORS,
    speculators_defaults={
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
        "sliding_window_non_causal": True,
    },
    lucebox_settings={f"dflash.dflash2.{name}": name for name in _SETTINGS},
    shown_settings={"selector_rank": "dflash.selector_rank", "selector_top_k": "dflash.selector_top_k"},
)
