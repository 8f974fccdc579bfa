"""Whether a drafter fits a target, and the memory that the pair needs."""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

from pydflash import _native
from pydflash.core.arguments import whole_number
from pydflash.formats.description import Description, describe
from pydflash.formats.resolve import DEFAULT_TARGET, StrPath, bundled_drafter, try_drafter
from pydflash.formats.skeleton import native_file


@dataclass(frozen=True)
class Fit:
    target: Description
    draft: Description | None
    problems: list[str]
    """Why the two do not fit; empty if they do."""
    memory: dict[str, int]
    """Bytes of "target weights", "target cache", "draft weights" and "draft cache", without scratch."""
    n_ctx: int
    kernels: str
    inexact_reason: str | None
    """These three are what a generator's `info` would hold."""

    @property
    def fits(self) -> bool:
        return not self.problems

    @property
    def total_bytes(self) -> int:
        return sum(self.memory.values())


def fit(
    target: StrPath | None = None,
    draft: StrPath | Literal[False] | None = None,
    n_ctx: int | Literal["auto"] = "auto",
    n_parallel: int = 1,
    *,
    device: str = "auto",
) -> Fit:
    """Compare two models, named as for a `Generator`, without reading their weights."""
    options = _native.TargetOptions()
    options.fit_context, options.fit_layers = n_ctx == "auto", True
    if n_ctx != "auto":
        options.n_ctx = whole_number(n_ctx, "n_ctx", low=0)
    options.n_parallel = whole_number(n_parallel, "n_parallel", low=1)
    options.device = device
    for name in device.split(","):
        _native.find_device(name)  # fails before any download
    if draft is None and target in (None, DEFAULT_TARGET):
        draft = bundled_drafter()
    target_model = describe(DEFAULT_TARGET if target is None else target, "target")
    draft_model = (
        None if draft is None or draft is False else describe(draft, "drafter", target=target_model.path)
    )

    with (
        native_file(target_model.path, "target") as target_file,
        native_file(draft_model.path, "drafter", target_model.path)
        if draft_model
        else nullcontext("") as draft_file,
    ):
        if draft_model and draft_model.format == "GGUF":
            try_drafter(target_file, draft_model.path)
        options = _native.fitted(target_file, draft_file, options)
        found = _native.dry_run(target_file, draft_file, options)
    memory = {"target weights": target_model.weight_bytes, "target cache": found.target_cache_bytes}
    if draft_model:
        memory |= {"draft weights": draft_model.weight_bytes, "draft cache": found.draft_cache_bytes}
    problems = list(map(os.fsdecode, found.problems))
    n_ctx = options.n_ctx or target_model.settings["context_length"]
    reason = found.inexact_reason or None
    return Fit(target_model, draft_model, problems, memory, n_ctx, found.kernels, reason)
