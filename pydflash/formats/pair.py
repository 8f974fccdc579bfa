"""Whether a drafter fits a target, and the memory that the pair needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydflash.formats.config import Config
from pydflash.formats.description import Description, describe
from pydflash.formats.files import naming
from pydflash.formats.resolve import DEFAULT_TARGET, StrPath, bundled_drafter

_CELL_PADDING = 256


@dataclass(frozen=True)
class Fit:
    target: Description
    draft: Description | None
    problems: list[str]
    """Why the two do not fit; empty if they do."""
    memory: dict[str, int]
    """Bytes of "target weights", "target cache", "draft weights" and "draft cache", without scratch."""

    @property
    def fits(self) -> bool:
        return not self.problems

    @property
    def total_bytes(self) -> int:
        return sum(self.memory.values())


def fit(
    target: StrPath | None = None,
    draft: StrPath | Literal[False] | None = None,
    n_ctx: int = 4096,
    n_parallel: int = 1,
) -> Fit:
    """Compare two models, named as for a `Generator`, without loading them."""
    for name, value in (("n_ctx", n_ctx), ("n_parallel", n_parallel)):
        if type(value) is not int:
            raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
        if value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
    if draft is None and target in (None, DEFAULT_TARGET):
        draft = bundled_drafter()
    big = describe(DEFAULT_TARGET if target is None else target, "target")
    with naming(big.path):
        memory = {"target weights": big.weight_bytes, "target cache": _target_cache(big, n_ctx, n_parallel)}
    if draft is None or draft is False:
        return Fit(big, None, [], memory)
    small = describe(draft, "drafter")
    with naming(small.path):
        memory |= {
            "draft weights": small.weight_bytes,
            "draft cache": n_parallel * _draft_cache(small, n_ctx),
        }
        return Fit(big, small, list(_problems(big, small)), memory)


def _problems(target: Description, draft: Description) -> Iterator[str]:
    config = Config(draft.keys)
    if draft.hidden_size != target.hidden_size:
        yield f"the drafter's hidden size is {draft.hidden_size}, but the target's is {target.hidden_size}"
    if draft.vocab_size is not None and draft.vocab_size != target.vocab_size:
        yield f"the drafter is for {draft.vocab_size} tokens, but the target has {target.vocab_size}"
    if (deepest := max(config.items("dflash.target_layers", int, []), default=0)) > target.layers:
        yield f"the drafter reads layer {deepest - 1}, but the target has {target.layers} layers"


def _target_cache(target: Description, n_ctx: int, lanes: int) -> int:
    """Keys and values in float16 for the whole context, and one float32 state a lane for recurrent layers."""
    config = Config({key.removeprefix(f"{target.kind}."): value for key, value in target.keys.items()})

    def size(key: str, default: int = 0, layer: int = 0) -> int:
        value = config.values.get(key)
        if isinstance(value, list):
            value = value[layer] if layer < len(value) else None
        return Config({key: value}).integer(key, default, low=0)

    cells = -(-n_ctx * lanes // _CELL_PADDING) * _CELL_PADDING
    inner, state = size("ssm.inner_size"), size("ssm.state_size")
    taps = max(size("ssm.conv_kernel") - 1, 0)
    total = 0
    for i in range(target.layers - size("nextn_predict_layers")):
        recurrent = f"blk.{i}.ssm_conv1d.weight" in target.shapes
        if recurrent:
            total += 4 * lanes * (taps * (inner + 2 * size("ssm.group_count") * state) + inner * state)
        if not recurrent or f"blk.{i}.attn_output.weight" in target.shapes:
            heads = size("attention.head_count", layer=i)
            usual = target.hidden_size // max(heads, 1)
            width = size("attention.key_length", usual)
            if "attention.key_length_mla" not in config:  # Latent attention stores no values.
                width += size("attention.value_length", usual)
            total += 2 * cells * size("attention.head_count_kv", heads, i) * width
    return total


def _draft_cache(draft: Description, n_ctx: int) -> int:
    if draft.kind == "arctic":
        return 0
    config = Config(draft.keys)
    window = config.integer("dflash.attention.sliding_window", 0, low=0) or n_ctx
    pattern = config.items("dflash.attention.sliding_window_pattern", bool, [True] * draft.layers)
    cells = sum(min(window, n_ctx) if slides else n_ctx for slides in pattern)
    width = config.integer("dflash.attention.head_count_kv") * config.integer("dflash.attention.key_length")
    return 2 * 4 * cells * width
