"""DSpark: the backbone, a Markov head, and optionally a confidence head."""

import math

from pydflash.formats.config import Config, Keys
from pydflash.formats.kinds.kind import BackboneKind, Row, calls_itself
from pydflash.formats.model import Tensor

# fmt: off
_TENSORS = [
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
# fmt: on


def _add_head(config: Config, tensors: dict[str, Tensor], sizes: dict[str, int], groups: list[str]) -> Keys:
    w1 = tensors.get("markov_head.markov_w1.weight")
    rank = config.integer("markov_rank", math.prod(w1.shape[1:]) if w1 else 0, low=0)
    if not rank and not calls_itself(config, "dspark"):
        return {}
    confidence = config.flag("enable_confidence_head", "confidence_head.proj.weight" in tensors)
    keys: Keys = {
        "dflash.sample_from_anchor": config.flag("sample_from_anchor", True),
        "dflash.has_confidence_head": confidence,
    }
    hidden = sizes["hidden"]
    if rank:
        head_type = config.choice("markov_head_type", "vanilla", "gated", "rnn")
        keys["pydflash.markov_head_type"] = head_type
        sizes.update(markov=rank, gate_in=hidden + rank, joint_in=hidden + 2 * rank, joint_out=3 * rank)
        groups += ["markov", head_type]
    if confidence:
        sizes["confidence_in"] = hidden + (rank if config.flag("confidence_head_with_markov", True) else 0)
        groups.append("confidence")
    return keys


KIND = BackboneKind(
    name="dspark",
    add_head=_add_head,
    tensors=_TENSORS,
    lucebox_settings={
        "dflash.dspark.markov_rank": "markov_rank",
        "dflash.dspark.markov_type": "markov_head_type",
    },
    shown_settings={
        "markov_head": "pydflash.markov_head_type",
        "confidence_head": "dflash.has_confidence_head",
    },
)
