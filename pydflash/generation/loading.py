"""Loading a generator: the target's options, the choice of files, and the warnings about what was loaded."""

import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydflash import _native, formats
from pydflash.core.arguments import assign
from pydflash.core.hardware import warn_of_unused_gpu
from pydflash.errors import BadTypeError, DraftWarning, ModelError, warn
from pydflash.formats.cache import cache_dir
from pydflash.formats.pair import resolve_pair
from pydflash.formats.projector import projector_beside, resolve_projector, try_projector
from pydflash.formats.resolve import StrPath, resolve_adapter
from pydflash.generation.drafters import (
    DraftFunction,
    SpecTypes,
    TreeFunction,
    as_tree_function,
    own_mtp_loads,
    parse_spec_type,
    warn_of_unused_mtp,
)
from pydflash.generation.foreign_names import LOAD_HINTS, unknown_option
from pydflash.generation.images.sources import MediaAccess
from pydflash.generation.info import GeneratorInfo
from pydflash.generation.load_options import CacheOptions, LoadOptions, ModelOptions, PlacementOptions

_ROPE = ("rope_", "yarn_")

# The keywords that go into the native options as they are.
_AS_GIVEN = {
    *PlacementOptions.__optional_keys__,
    *CacheOptions.__optional_keys__,
    *ModelOptions.__optional_keys__,
    *("max_tree_budget", "mmproj_offload", "image_min_tokens", "image_max_tokens"),
} - {"n_gpu_layers", "lora"}


def target_options(
    target: StrPath | None,
    device: str,
    n_ctx: int | Literal["auto"] | None,
    n_parallel: int | Literal["auto"],
    given: LoadOptions,
) -> _native.TargetOptions:
    """Checks the keywords of `Generator`, before any model is downloaded."""
    if unknown := given.keys() - LoadOptions.__optional_keys__:
        known = {"device", "n_ctx", "n_parallel", *LoadOptions.__optional_keys__}
        raise unknown_option(min(unknown), known, LOAD_HINTS)
    if not isinstance(template := given.get("chat_template"), str | None):
        raise TypeError(f"chat_template must be a string, not {type(template).__name__}")
    options, n_gpu_layers = _native.TargetOptions(), given.get("n_gpu_layers")
    assign(
        options,
        device=device,
        n_ctx=None if n_ctx == "auto" else n_ctx,
        fit_context=n_ctx in ("auto", None),
        n_parallel=-1 if n_parallel == "auto" else n_parallel,
        n_gpu_layers=None if n_gpu_layers == "auto" else n_gpu_layers,
        fit_layers=n_gpu_layers in ("auto", None),
        max_draft=given.get("draft_max"),
    )
    options.set_check_folder(cache_dir() / "checked")
    if options.device != "auto":
        for name in options.device.split(","):
            _native.find_device(name)
    _assign_load_options(options, given, formats.DEFAULT_TARGET if target is None else target)
    return options


def _assign_load_options(native: _native.TargetOptions, options: Mapping[str, Any], target: StrPath) -> None:
    values = {name: value for name, value in options.items() if name in _AS_GIVEN}
    for adapter in options.get("lora") or ():
        match adapter:
            case (str() | os.PathLike() as path, int() | float() as scale):
                native.add_lora(resolve_adapter(path, target=target), scale)
            case _:
                raise BadTypeError(f"lora must be a list of (path, scale), not {options['lora']!r:.80}")
    assign(native.rope, **{name: value for name, value in values.items() if name.startswith(_ROPE)})
    assign(native, **{name: value for name, value in values.items() if not name.startswith(_ROPE)})


class Models(NamedTuple):
    """The files to load, and the other sources of drafts."""

    target: Path
    draft: Path | None
    function: TreeFunction | None
    spec_types: SpecTypes
    own_mtp: bool
    """Whether the MTP layer in the target's file drafts, if it fits in memory."""
    wants_drafter: bool


def choose_models(
    target: StrPath | None,
    draft: StrPath | DraftFunction | Literal[False] | None,
    spec_type: str | Sequence[str] | None,
) -> Models:
    """Downloads and converts them where that is needed."""
    usual = SpecTypes((), lookup=draft is not False and not callable(draft))
    kinds, lookup = types = usual if spec_type is None else parse_spec_type(spec_type)
    bundled = target in (None, formats.DEFAULT_TARGET) and spec_type is None
    none = spec_type is not None and not kinds and not lookup
    plain = none or draft is False or (draft is None and not bundled and not kinds)
    function = as_tree_function(draft) if callable(draft) and not plain else None
    target_file, draft_file = resolve_pair(target, False if plain or callable(draft) else draft, kinds)
    mtp = draft is None and draft_file is None and spec_type is None and own_mtp_loads(target_file)
    return Models(target_file, draft_file, function, types, mtp, wants_drafter=not plain)


def media_access(options: LoadOptions) -> MediaAccess:
    given: dict[str, Any] = {
        name: value for name, value in options.items() if name.startswith("media_") and value
    }
    return MediaAccess(**given)


def choose_projector(
    target: StrPath | None, target_file: Path, mmproj: StrPath | Literal[False] | None
) -> Path | None:
    """A projector that was not asked for must not keep a model from reading text."""
    if mmproj is False or (mmproj is None and target is None):
        return None
    if not isinstance(mmproj, str | os.PathLike | None):
        raise BadTypeError(f"mmproj must be a path, a hub name or False, not {type(mmproj).__name__}")
    try:
        file = projector_beside(target or "") if mmproj is None else resolve_projector(mmproj)
        if file:
            try_projector(target_file, file)
    except (ModelError, FileNotFoundError) as error:
        if mmproj is not None:
            raise
        warn(f"images cannot be read: {error}; mmproj=False (--no-mmproj) skips the projector", UserWarning)
        return None
    return file


def load(
    models: Models, options: _native.TargetOptions, given: LoadOptions
) -> tuple[_native.Generator, Path | None]:
    """The native generator, and the file that drafts. The caller must keep `models.function` alive."""
    engine = _native.Generator(
        models.target,
        options,
        models.draft or "",
        # The garbage collector cannot see a cycle through native code, so that gets a weak reference.
        models.function and weakref.proxy(models.function),
        bool(given.get("draft_screen")),
        given.get("sample_from_anchor"),
        models.spec_types.lookup,
        models.own_mtp,
    )
    if refusal := engine.info.mtp_refusal:
        warn_of_unused_mtp(os.fsdecode(refusal))
    return engine, models.target if models.own_mtp and not refusal else models.draft


def check_loaded(models: Models, device: str, given: LoadOptions, info: GeneratorInfo) -> None:
    """Refuses the wrong kind of drafter, and warns of whatever will not work as it was asked for."""
    spec_type = given.get("spec_type")
    if models.spec_types.kinds and info.draft_kind not in models.spec_types.kinds:
        raise ModelError(f"spec_type is {spec_type}, but the drafter is {info.draft_kind or 'missing'}")
    if models.wants_drafter and info.chain_refusal:
        warn(f"the drafter cannot be used: {info.chain_refusal}", DraftWarning)
    if info.n_ctx > info.n_ctx_train > 0:
        option = "n_ctx_per_slot (--kv-unified-per-slot)" if given.get("n_ctx_per_slot") else "n_ctx (-c)"
        warn(
            f"{option} is {info.n_ctx}, but the target was trained on {info.n_ctx_train} tokens; "
            "expect poor text past that length",
            UserWarning,
        )
    if given.get("n_gpu_layers") != 0:
        warn_of_unused_gpu(device, info.device)
