"""A target and its drafter: which files they are, whether they fit, and the memory that they need."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydflash import _native
from pydflash.core.arguments import whole_number
from pydflash.errors import ModelError
from pydflash.formats import hub
from pydflash.formats.description import Description, describe_path
from pydflash.formats.repository import gguf_groups, listing
from pydflash.formats.resolve import (
    DEFAULT_TARGET,
    TARGET_CHOICES,
    StrPath,
    bundled_drafter,
    drafter_choices,
    has_mtp_layer,
    locate,
    on_hub,
    resolve_draft,
    resolve_target,
    sidecar_choices,
    try_drafter,
)
from pydflash.formats.skeleton import native_file, without_weights


@dataclass(frozen=True)
class Fit:
    target: Description
    draft: Description | None
    problems: list[str]
    """Why the two do not fit; empty if they do."""
    memory: dict[str, int]
    """Bytes of "target weights", "target cache", "draft weights", "draft cache" and the passes' "scratch"."""
    n_ctx: int
    kernels: str
    inexact_reason: str | None
    """These three are what a generator's `info` would hold, the first as `n_ctx_pool`."""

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
    with hub.showing_previews():
        target_path = without_weights(DEFAULT_TARGET if target is None else target, "target")
        draft_path = None if draft is None or draft is False else without_weights(draft, "drafter")
        return _compare(target_path, draft_path, options, own_mtp=draft is None)


def resolve_pair(
    target: StrPath | None, draft: StrPath | Literal[False] | None, kinds: Sequence[str]
) -> tuple[Path, Path | None]:
    """The GGUF files of a target and of its drafter, which have passed their probe loads.

    A `draft` of None is the one of `kinds` that comes with the target, and False is none.
    """
    target = DEFAULT_TARGET if target is None else target
    if draft is None and "mtp" in kinds:
        with hub.showing_previews(), native_file(without_weights(target, "target"), "target") as file:
            has_own_layer = has_mtp_layer(file)
        if has_own_layer:
            target_file = resolve_target(target)
            try_drafter(target_file, target_file)
            return target_file, target_file
    if draft is None:
        draft = _drafter_of(target, kinds)
    if draft is False:
        return resolve_target(target), None
    _check_before_download(target, draft, kinds)
    draft_file, target_file = resolve_draft(draft, target=target, kinds=kinds), resolve_target(target)
    try_drafter(target_file, draft_file)
    return target_file, draft_file


def _drafter_of(target: StrPath, kinds: Sequence[str]) -> StrPath:
    """The bundled drafter, a sidecar of the target's repository, or the one MTP layer in its folder."""
    is_mtp = "mtp" in kinds
    if target == DEFAULT_TARGET and not is_mtp:
        return bundled_drafter()
    if found := on_hub(target, TARGET_CHOICES):
        tag = str(target).partition(":")[2]
        if sidecar := hub.find_sidecar(found, sidecar_choices(kinds), tag):
            return sidecar.name
    elif is_mtp:
        folder = locate(target, "target").parent
        if len(layers := gguf_groups(listing(folder))["mtp"]) == 1:
            return folder / layers[0]
    if is_mtp:
        raise ModelError(f"{target} has no MTP layer; name the file that holds it with -md or draft=")
    raise ModelError(f"the drafter is missing: {target} comes with no {kinds[0]} drafter; name one with -md")


def _check_before_download(target: StrPath, draft: StrPath, kinds: Sequence[str]) -> None:
    """Compares the two by their headers if either is still on the hub. The default pair is known to fit."""
    if (target, draft) == (DEFAULT_TARGET, bundled_drafter()):
        return
    choices = drafter_choices(kinds)
    found = [on_hub(draft, choices), on_hub(target, TARGET_CHOICES)]
    if not (absent := [model for model in found if model and not model.downloaded]):
        return
    if any(model.is_pickle for model in absent):
        return  # It has no header to compare.
    options = _native.TargetOptions()
    options.device, options.n_ctx = "cpu", 256
    with hub.showing_previews():
        draft_path = without_weights(draft, "drafter", choices)
        pair = _compare(without_weights(target, "target"), draft_path, options)
    trained = {kind.name for kind in _native.drafter_kinds() if kind.architecture}
    kind = pair.draft.kind if pair.draft and pair.draft.kind in trained else "a language model"
    if kinds and kind not in kinds and trained.intersection([kind, *kinds]):
        raise ModelError(f"spec_type asks for {' or '.join(kinds)}, but the drafter is {kind}")
    if pair.problems:
        raise ModelError(f"the drafter does not fit the target: {'; '.join(pair.problems)}")


def _compare(target: Path, draft: Path | None, options: _native.TargetOptions, own_mtp: bool = False) -> Fit:
    target_model = describe_path(target, "target")
    draft_model = describe_path(draft, "drafter", target) if draft else None
    with (
        native_file(target, "target") as target_file,
        native_file(draft, "drafter", target) if draft else nullcontext("") as draft_file,
    ):
        if draft and draft_model and draft_model.format == "GGUF":
            try_drafter(target_file, draft)
        if own_mtp and _drafts_with_own_mtp(target_file, options):
            draft_file = target_file
        options = _native.fitted(target_file, draft_file, options)
        found = _native.dry_run(target_file, draft_file, options)
    memory = {"target weights": target_model.weight_bytes, "target cache": found.target_cache_bytes}
    if draft_model:
        memory |= {"draft weights": draft_model.weight_bytes, "draft cache": found.draft_cache_bytes}
    elif draft_file:  # The weights of its own MTP layer are among the target's.
        memory["draft cache"] = found.draft_cache_bytes
    memory["scratch"] = found.scratch_bytes
    problems = list(map(os.fsdecode, found.problems))
    reason = found.inexact_reason or None
    return Fit(target_model, draft_model, problems, memory, found.n_ctx_pool, found.kernels, reason)


def _drafts_with_own_mtp(target: Path, options: _native.TargetOptions) -> bool:
    if not has_mtp_layer(target):
        return False
    try:
        try_drafter(target, target)
    except ModelError:
        return False
    return _native.drafts_with_own_mtp(target, options)
