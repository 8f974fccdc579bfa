"""The bytes of a generator's caches, worked out from its models' keys."""

from pydflash.formats.config import Config
from pydflash.formats.description import Description

_TREE_ROWS = 65  # The anchor, and a generator's default max_tree_budget.


def target_cache(target: Description, draft: Description | None, n_ctx: int, lanes: int, on_cpu: bool) -> int:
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
            total += 4 * lanes * (1 + (_depth(draft) if draft else 0)) * state_size
        if not recurrent or f"blk.{i}.attn_output.weight" in target.shapes:
            heads = size("attention.head_count", layer=i)
            usual = target.hidden_size // max(heads, 1)
            width = size("attention.key_length", usual)
            if "attention.key_length_mla" not in keys:  # Latent attention stores no values.
                width += size("attention.value_length", usual)
            total += element * cells * size("attention.head_count_kv", heads, i) * width
    return total


def draft_cache(draft: Description, n_ctx: int, on_cpu: bool) -> int:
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


def _depth(draft: Description) -> int:
    """How many tokens it drafts in a round."""
    if draft.kind == "arctic":
        return Config(draft.settings).integer("n_predict")
    from_anchor = draft.settings.get("sample_from_anchor", draft.kind == "dspark")
    return Config(draft.settings).integer("block_size", 16) - (not from_anchor)


def _padded(count: int, multiple: int) -> int:
    return count + -count % multiple
