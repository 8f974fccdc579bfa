"""The description of a loaded generator."""

import pathlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from pydflash import _native


@dataclass(frozen=True)
class GeneratorInfo:
    target: pathlib.Path
    draft: pathlib.Path | None
    has_chat_template: bool
    """If not, a chat is rendered as ChatML."""
    device: str
    device_description: str
    vocab_size: int
    n_ctx: int
    """The most tokens of one request: its prompt and its reply."""
    n_parallel: int
    max_tree_budget: int
    draft_kind: str | None
    """One of dflash, dflash2, dspark, arctic, simple, mtp, assistant and function; None without a drafter."""
    draft_path: str | None
    """How the drafter's head runs: "fused" on pydflash's kernels, or "ggml" on ggml's ops."""
    draft_max: int
    sample_from_anchor: bool
    """The block's layout: whether its first row drafts too."""
    draft_weight_bytes: int
    draft_cache_bytes: int
    screen_bytes: int
    chain_refusal: str | None
    """The reason why this target cannot verify drafts; None if it can."""
    tree_refusal: str | None
    """The reason why this target verifies only chains; None if it verifies trees too."""
    kernels: str
    """The kernels of the target's pass: "cuda", a CPU's instruction set, or the "ggml" fallback."""
    draft_kernels: str | None
    """The kernels of the drafter's layers, named as in `kernels`; None if it has no layers."""
    exact: bool
    """Whether a token's logits are the same bits in every mode and batch."""
    inexact_reason: str | None
    recurrent_bytes: int
    """All slots' recurrent states, and what is kept to update them."""
    draft_sources: tuple[str, ...]
    """The drafter's kind, and "lookup" if drafts also come from the text itself."""
    lookup_max: int
    """The deepest that the lookup can draft."""
    n_gpu_layers: int
    """As it was given or fitted. -1 is all."""
    override_tensor: Sequence[tuple[str, str]]
    """The tensors that are placed apart from their layers, as given or fitted."""
    n_ctx_train: int = 0
    """The context that the target was trained on, times any stretch by `rope_freq_scale`."""
    mmproj: pathlib.Path | None = None
    """The projector. Without one, images are refused."""
    n_ctx_pool: int = 0
    """The tokens in the pool of KV cache that all slots share."""
    host_expert_bytes: int = 0
    expert_cache_bytes: int = 0
    """The experts that lie in host memory, and their cache on the GPU. Both are 0 on the ggml fallback."""


@dataclass(frozen=True)
class CacheUsage:
    """The state of the pool after the last step."""

    used_tokens: int = 0
    """The tokens of running requests and of idle slots. A prefix that several share counts once."""
    waiting_requests: int = 0
    """The requests that have a slot, but no room to go on."""
    preemptions: int = 0
    """How often a request has had to give its cache up to an older one."""


def describe(
    native: _native.GeneratorInfo,
    target: pathlib.Path,
    draft: pathlib.Path | None,
    has_chat_template: bool,
    mmproj: pathlib.Path | None,
) -> GeneratorInfo:
    values: dict[str, Any] = {
        "target": target,
        "draft": draft,
        "mmproj": mmproj,
        "has_chat_template": has_chat_template,
        "draft_sources": tuple(native.draft_sources),
        "override_tensor": tuple(native.override_tensor),
    }
    for name in {field.name for field in fields(GeneratorInfo)} - values.keys():
        value = getattr(native, name)
        values[name] = None if value == "" else value
    return GeneratorInfo(**values)
