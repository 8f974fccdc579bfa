"""Whether a drafter fits a target, and the memory that the pair needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydflash import _native
from pydflash.errors import ModelError
from pydflash.formats.config import Config
from pydflash.formats.description import Description, describe
from pydflash.formats.files import naming
from pydflash.formats.resolve import DEFAULT_TARGET, StrPath, bundled_drafter, resolve_target

_TREE_ROWS = 65  # The anchor, and a generator's default max_tree_budget.
_PADDING_ROWS = 4096  # How far a drafter's tables may outrun the target's vocabulary.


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
    *,
    device: str = "auto",
) -> Fit:
    """Compare two models, named as for a `Generator`, without reading their weights."""
    for name, value, least in (("n_ctx", n_ctx, 0), ("n_parallel", n_parallel, 1)):
        if type(value) is not int:
            raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
        if value < least:
            raise ValueError(f"{name} must be at least {least}, not {value}")
    on_cpu = _native.find_device(device.split(",")[0]).name == "cpu"
    if draft is None and target in (None, DEFAULT_TARGET):
        draft = bundled_drafter()
    big = describe(DEFAULT_TARGET if target is None else target, "target")
    if big.format == "GGUF":
        resolve_target(big.path)
    small = None if draft is None or draft is False else describe(draft, "drafter")

    n_ctx = n_ctx or Config(big.settings).integer("context_length")
    with naming(big.path):
        cache = _target_cache(big, n_ctx, n_parallel, _depth(small) if small else 0, on_cpu)
    memory = {"target weights": big.weight_bytes, "target cache": cache}
    if small is None:
        return Fit(big, None, [], memory)
    with naming(small.path):
        memory["draft weights"] = small.weight_bytes
        memory["draft cache"] = n_parallel * _draft_cache(small, n_ctx, on_cpu)
        return Fit(big, small, list(_problems(big, small)), memory)


def _problems(target: Description, draft: Description) -> Iterator[str]:
    if draft.hidden_size != target.hidden_size:
        yield f"the drafter's hidden size is {draft.hidden_size}, but the target's is {target.hidden_size}"
    ours, theirs = draft.vocab_size, target.vocab_size
    slack = 0 if "pydflash.vocab_size" in draft.keys or draft.kind == "arctic" else _PADDING_ROWS
    if ours and theirs and not theirs <= ours <= theirs + slack:
        yield f"the drafter is for {ours} tokens, but the target has {theirs}"
    elif theirs and (mask := draft.keys.get("tokenizer.ggml.mask_token_id", 0)) >= theirs:
        yield f"the drafter's mask token is {mask}, but the target has {theirs} tokens"

    layers = draft.settings.get("target_layers", [target.layers])
    if (depth := draft.settings.get("target_block_count", target.layers)) != target.layers:
        yield f"the drafter is for a target of {depth} layers, but this one has {target.layers}"
    elif max(layers) > target.layers:
        yield f"the drafter reads layer {max(layers) - 1}, but the target has {target.layers} layers"
    elif target.format == "GGUF":
        try:
            _native.check_target(target.path, layers)
        except ModelError as error:
            yield str(error).removeprefix(f"{target.path}: ")


def _depth(draft: Description) -> int:
    """How many tokens it drafts in a round."""
    if draft.kind == "arctic":
        return Config(draft.settings).integer("n_predict")
    from_anchor = draft.settings.get("sample_from_anchor", draft.kind == "dspark")
    return Config(draft.settings).integer("block_size", 16) - (not from_anchor)


def _target_cache(target: Description, n_ctx: int, lanes: int, depth: int, on_cpu: bool) -> int:
    """Keys and values for the whole context, and for a recurrent layer a state for each drafted token."""
    keys = {key.removeprefix(f"{target.kind}."): value for key, value in target.keys.items()}

    def size(key: str, default: int = 0, layer: int = 0) -> int:
        value = keys.get(key)
        if isinstance(value, list):
            value = value[layer] if layer < len(value) else None
        return Config({key: value}).integer(key, default, low=0)

    cells = _padded((n_ctx + _TREE_ROWS) * lanes, 256)
    element = 4 if on_cpu and target.types.keys() == {"F32"} else 2
    inner, state, taps = size("ssm.inner_size"), size("ssm.state_size"), size("ssm.conv_kernel")
    state_size = inner * state + max(taps - 1, 0) * (inner + 2 * size("ssm.group_count") * state)
    total = 0
    for i in range(target.layers):
        recurrent = f"blk.{i}.ssm_conv1d.weight" in target.shapes
        if recurrent:
            total += 4 * lanes * (1 + depth) * state_size
        if not recurrent or f"blk.{i}.attn_output.weight" in target.shapes:
            heads = size("attention.head_count", layer=i)
            usual = target.hidden_size // max(heads, 1)
            width = size("attention.key_length", usual)
            if "attention.key_length_mla" not in keys:  # Latent attention stores no values.
                width += size("attention.value_length", usual)
            total += element * cells * size("attention.head_count_kv", heads, i) * width
    return total


def _draft_cache(draft: Description, n_ctx: int, on_cpu: bool) -> int:
    """One lane's. A ring that can wrap has a copy, which the prompt cache rewinds to."""
    if draft.kind == "arctic":
        return 0
    settings = draft.settings
    spare, window = settings.get("block_size", 16) + 1, settings.get("sliding_window") or n_ctx
    cells = 0
    for slides in draft.keys.get("dflash.attention.sliding_window_pattern", [True] * draft.layers):
        slots = _padded(spare + min(window if slides else n_ctx, n_ctx), 32 if on_cpu else 256)
        cells += slots * (2 if slots - spare < n_ctx else 1)
    element = 4 if on_cpu or draft.types.keys() <= {"F32", "I64"} else 2
    return 2 * element * cells * draft.shapes["blk.0.attn_k.weight"][0]


def _padded(count: int, multiple: int) -> int:
    return count + -count % multiple
